"""The pool's options: their defaults, and the checks that each must pass."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, TypeAlias, TypedDict

from asyncpool.base.errors import ConfigError
from asyncpool.base.parsing import (
    Parser,
    closest_name,
    count_parser,
    normalize_name,
    or_none,
    parse_connect_args,
    parse_hook,
    parse_mapping,
    parse_period,
    parse_replicas,
    parse_reset,
    parse_seconds,
    parse_switch,
    parse_text,
)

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
    stall_timeout: Seconds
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
    replicas: object


def _option(default: object, parse: Parser, aliases: str = "", *, shown: bool = True) -> Any:
    """Declare an option. `aliases` are other pools' names for it, which errors translate."""
    return field(default=default, repr=shown, metadata={"parse": parse, "aliases": aliases.split()})


_limit = count_parser(0, optional=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """Checked options. Times are in seconds, and None means no limit."""

    name: str = _option("", parse_text, "poolName")
    max_size: int = _option(
        10,
        count_parser(1),
        "pool_size max_overflow maximumPoolSize poolMaximumActiveConnections connection_limit "
        "pool_max_conns",
    )
    min_idle: int = _option(10, count_parser(0), "min_size minimumIdle pool_min_conns")
    min_total: int = _option(0, count_parser(0))
    max_idle: int | None = _option(None, _limit, "poolMaximumIdleConnections")
    max_waiters: int | None = _option(None, _limit, "max_waiting")
    max_uses: int | None = _option(None, count_parser(1, optional=True), "max_queries")
    bad_connection_tolerance: int | None = _option(
        3, _limit, "poolMaximumLocalBadConnectionTolerance"
    )
    acquire_timeout: float | None = _option(
        30, parse_seconds, "pool_timeout connectionTimeout poolTimeToWait"
    )
    connect_timeout: float | None = _option(10, parse_period)
    validate_after: float | None = _option(
        0.5, parse_seconds, "pool_pre_ping aliveBypassWindow poolPingConnectionsNotUsedFor"
    )
    validation_timeout: float | None = _option(1, parse_period)
    stall_timeout: float | None = _option(15, parse_period)
    idle_timeout: float | None = _option(600, parse_period, "max_inactive_connection_lifetime")
    max_lifetime: float | None = _option(1800, parse_period, "pool_recycle")
    keepalive: float | None = _option(120, parse_period, "keepaliveTime")
    leak_threshold: float | None = _option(60, parse_period, "leakDetectionThreshold")
    max_checkout_time: float | None = _option(None, parse_period, "poolMaximumCheckoutTime")
    open_timeout: float | None = _option(0, parse_seconds, "initializationFailTimeout")
    close_timeout: float | None = _option(10, parse_seconds)
    ping_query: str | None = _option(None, or_none(parse_text), "connectionTestQuery poolPingQuery")
    reset: Literal["session", "transaction"] | Hook = _option("session", parse_reset)
    settings: Mapping[str, Any] | None = _option(
        None, or_none(parse_mapping), "server_settings", shown=False
    )
    init: Hook | None = _option(None, or_none(parse_hook), "connectionInitSql")
    setup: Hook | None = _option(None, or_none(parse_hook))
    connect_args: ConnectArgs | None = _option(None, or_none(parse_connect_args), shown=False)
    pgbouncer: bool = _option(False, parse_switch)
    pipelining: bool = _option(True, parse_switch)
    replicas: tuple[object, ...] = _option((), parse_replicas, shown=False)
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

    def needs_new_connections(self, before: Config) -> bool:
        """Tell whether connections made under `before` differ from those made now."""
        return any(getattr(self, name) != getattr(before, name) for name in _CONNECTION_OPTIONS)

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
    return normalize_name(name) in _SPELLINGS


def check_option(name: str, value: object) -> Any:
    """Return the value of one option in its plain form, or raise `ConfigError`."""
    if name in _OPTIONS:
        return _OPTIONS[name]["parse"](name, value)
    closest = closest_name(name, _SPELLINGS, cutoff=0) or "name"
    raise ConfigError(f"unknown option {name!r}; did you mean {_SPELLINGS[closest]!r}?")


_pool_numbers = itertools.count(1)
_OPTIONS = {each.name: each.metadata for each in dataclasses.fields(Config) if each.metadata}
_SPELLINGS = {
    normalize_name(spelling): name
    for name, option in _OPTIONS.items()
    for spelling in (name, *option["aliases"])
}
_CONNECTION_OPTIONS = ("connect_args", "settings", "init", "reset", "pipelining")
_ORDERED = (
    ("min_idle", "max_size"),
    ("min_idle", "max_idle"),
    ("min_total", "max_size"),
    ("min_total", "max_idle"),
)
