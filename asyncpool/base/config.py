"""The pool's options: their defaults, and the checks that each must pass."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import itertools
import math
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, TypedDict

from asyncpool.base.errors import ConfigError

Seconds: TypeAlias = float | timedelta | str | None
Hook: TypeAlias = Callable[[Any], Awaitable[object]]
Arguments: TypeAlias = Mapping[str, Any]
ConnectArgs: TypeAlias = Arguments | Callable[[], Arguments | Awaitable[Arguments]]

#: The default of a `timeout` argument, as None would mean no limit.
POOL_DEFAULT: Any = object()


class Options(TypedDict, total=False):
    """The keywords of `create_pool`, for type checkers. docs/options.md explains each."""

    name: str
    max_size: int | str
    min_idle: int | str
    min_total: int | str
    max_idle: int | str | None
    max_waiters: int | str | None
    max_uses: int | str | None
    bad_connection_tolerance: int | str | None
    acquire_timeout: Seconds
    connect_timeout: Seconds
    validate_after: Seconds
    validation_timeout: Seconds
    idle_timeout: Seconds
    max_lifetime: Seconds
    keepalive: Seconds
    leak_threshold: Seconds
    max_checkout_time: Seconds
    open_timeout: Seconds
    close_timeout: Seconds
    ping_query: str | None
    reset: Literal["session", "transaction"] | Hook
    settings: Mapping[str, Any] | None
    init: Hook | None
    setup: Hook | None
    connect_args: ConnectArgs | None
    pgbouncer: bool | str
    pipelining: bool | str


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """Checked options. Times are in seconds, and None means no limit."""

    name: str
    max_size: int = 10
    min_idle: int = 10
    min_total: int = 0
    max_idle: int | None = None
    max_waiters: int | None = None
    max_uses: int | None = None
    bad_connection_tolerance: int | None = 3
    acquire_timeout: float | None = 30
    connect_timeout: float | None = 10
    validate_after: float | None = 0.5
    validation_timeout: float | None = 1
    idle_timeout: float | None = 600
    max_lifetime: float | None = 1800
    keepalive: float | None = 120
    leak_threshold: float | None = 60
    max_checkout_time: float | None = None
    open_timeout: float | None = 0
    close_timeout: float | None = 10
    ping_query: str | None = None
    reset: Literal["session", "transaction"] | Hook = "session"
    settings: Mapping[str, Any] | None = field(default=None, repr=False)
    init: Hook | None = None
    setup: Hook | None = None
    connect_args: ConnectArgs | None = field(default=None, repr=False)
    pgbouncer: bool = False
    pipelining: bool = True
    # What the user chose, so that derived defaults follow a later change.
    _given: Mapping[str, Any] = field(repr=False, compare=False)

    @property
    def cleanup_timeout(self) -> float:
        """Deadline for settling, rolling back and resetting a returned connection."""
        return 2 * (self.validation_timeout or 5)

    async def connect_arguments(self) -> Arguments:
        """Get the driver's keywords for one connect."""
        source = self.connect_args or {}
        arguments = source() if callable(source) else source
        if inspect.isawaitable(arguments):
            arguments = await arguments
        if not isinstance(arguments, Mapping):
            raise ConfigError(f"connect_args must give a mapping, not {type(arguments).__name__}")
        return arguments

    def changed(self, options: Mapping[str, Any]) -> Config:
        """Return this configuration with `options` laid over it."""
        return build_config({**self._given, **options})


def build_config(options: Mapping[str, Any]) -> Config:
    """Check `options` and fill in the defaults, or raise `ConfigError`."""
    given = {name: check_option(name, value) for name, value in options.items()}
    if "name" not in given:
        given["name"] = f"pool-{next(_pool_numbers)}"
    config = Config(**given, _given=given)

    if "min_idle" not in given:
        spares = config.max_size if config.max_idle is None else config.max_idle
        config = dataclasses.replace(config, min_idle=min(spares, config.max_size))
    if config.pgbouncer and "reset" not in given:
        config = dataclasses.replace(config, reset="transaction")
    for smaller, larger in _ORDERED:
        low, high = getattr(config, smaller), getattr(config, larger)
        if low is not None and high is not None and low > high:
            raise ConfigError(f"{smaller} ({low}) cannot be more than {larger} ({high})")
    return config


def is_pool_option(name: str) -> bool:
    """Tell whether `name` is one of ours, or another pool's word for one of ours."""
    return _squashed(name) in _SPELLINGS


def parse_seconds(name: str, value: object) -> float | None:
    """Read a time of zero or more: a number, a timedelta, or text such as "500ms"."""
    if _is_off(value):
        return None
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str) and (match := _DURATION.fullmatch(value.strip().lower())):
        value = float(match[1]) * _UNITS[match[2] or "s"]
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ConfigError(f"{name} must be zero or more seconds, or None; got {value!r}")
    return None if math.isinf(value) else float(value)


def _period(name: str, value: object) -> float | None:
    seconds = parse_seconds(name, value)
    if seconds == 0:
        raise ConfigError(f"{name} must be more than zero; None turns it off")
    return seconds


def _count(least: int, *, optional: bool = False) -> Callable[[str, object], int | None]:
    def parse(name: str, value: object) -> int | None:
        if optional and _is_off(value):
            return None
        if isinstance(value, str) and value.strip().isdecimal():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise ConfigError(f"{name} must be a whole number of {least} or more; got {value!r}")
        return value

    return parse


def _switch(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _SWITCHES:
        raise ConfigError(f"{name} must be true or false; got {value!r}")
    return _SWITCHES[word]


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ConfigError(f"{name} must be a string that is not empty; got {value!r}")
    return value.strip()


def _hook(name: str, value: object) -> object:
    if not callable(value):
        raise ConfigError(f"{name} must be an async function; got a {type(value).__name__}")
    return value


def _reset(name: str, value: object) -> object:
    mode = value.strip().lower() if isinstance(value, str) else value
    if mode not in ("session", "transaction") and not callable(mode):
        raise ConfigError(
            f'{name} must be "session", "transaction" or an async function; got {value!r}'
        )
    return mode


def _mapping(name: str, value: object) -> Mapping[str, Any]:
    # The value may hold a password, so the message gives only its type.
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ConfigError(f"{name} must map names to values; got a {type(value).__name__}")
    return MappingProxyType(dict(value))


def _connect_args(name: str, value: object) -> object:
    return value if callable(value) else _mapping(name, value)


def _or_none(parse: Callable[[str, object], object]) -> Callable[[str, object], object]:
    return lambda name, value: None if value is None else parse(name, value)


def _is_off(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "off"))


def check_option(name: str, value: object) -> Any:
    """Return the value of one option in its plain form, or raise `ConfigError`."""
    if name in _PARSERS:
        return _PARSERS[name](name, value)
    [nearest] = difflib.get_close_matches(_squashed(name), _SPELLINGS, n=1, cutoff=0)
    raise ConfigError(f"unknown option {name!r}; did you mean {_SPELLINGS[nearest]!r}?")


def _squashed(name: str) -> str:
    return re.sub(r"[_-]", "", name).lower()


_pool_numbers = itertools.count(1)
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|min|m|h)?")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_ORDERED = (
    ("min_idle", "max_size"),
    ("min_idle", "max_idle"),
    ("min_total", "max_size"),
    ("min_total", "max_idle"),
)

_PARSERS: dict[str, Callable[[str, object], object]] = {
    "name": _text,
    "max_size": _count(1),
    "min_idle": _count(0),
    "min_total": _count(0),
    "max_idle": _count(0, optional=True),
    "max_waiters": _count(0, optional=True),
    "max_uses": _count(1, optional=True),
    "bad_connection_tolerance": _count(0, optional=True),
    "acquire_timeout": parse_seconds,
    "connect_timeout": _period,
    "validate_after": parse_seconds,
    "validation_timeout": _period,
    "idle_timeout": _period,
    "max_lifetime": _period,
    "keepalive": _period,
    "leak_threshold": _period,
    "max_checkout_time": _period,
    "open_timeout": parse_seconds,
    "close_timeout": parse_seconds,
    "ping_query": _or_none(_text),
    "reset": _reset,
    "settings": _or_none(_mapping),
    "init": _or_none(_hook),
    "setup": _or_none(_hook),
    "connect_args": _or_none(_connect_args),
    "pgbouncer": _switch,
    "pipelining": _switch,
}

# What HikariCP, MyBatis, SQLAlchemy, asyncpg, psycopg_pool and Prisma call the same things.
_FOREIGN_NAMES = {
    "max_size": "pool_size max_overflow maximumPoolSize poolMaximumActiveConnections "
    "connection_limit pool_max_conns",
    "min_idle": "min_size minimumIdle pool_min_conns",
    "max_idle": "poolMaximumIdleConnections",
    "max_waiters": "max_waiting",
    "max_uses": "max_queries",
    "bad_connection_tolerance": "poolMaximumLocalBadConnectionTolerance",
    "acquire_timeout": "pool_timeout connectionTimeout poolTimeToWait",
    "validate_after": "pool_pre_ping aliveBypassWindow poolPingConnectionsNotUsedFor",
    "idle_timeout": "max_inactive_connection_lifetime",
    "max_lifetime": "pool_recycle",
    "keepalive": "keepaliveTime",
    "leak_threshold": "leakDetectionThreshold",
    "max_checkout_time": "poolMaximumCheckoutTime",
    "open_timeout": "initializationFailTimeout",
    "ping_query": "connectionTestQuery poolPingQuery",
    "init": "connectionInitSql",
    "settings": "server_settings",
    "name": "poolName",
}
_SPELLINGS = {
    _squashed(spelling): name
    for name in _PARSERS
    for spelling in (name, *_FOREIGN_NAMES.get(name, "").split())
}
