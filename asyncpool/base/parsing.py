"""Reading what people type, for options and URL parameters alike."""

import configparser
import difflib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from datetime import timedelta
from types import MappingProxyType
from typing import Any, TypeAlias

from asyncpool.base.errors import ConfigError

#: Takes an option's name and value, and returns the plain form or raises `ConfigError`.
Parser: TypeAlias = Callable[[str, object], object]

BOOLEANS = configparser.ConfigParser.BOOLEAN_STATES
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|min|m|h)?")
# A comma alone may be between the hosts of one URL.
_BETWEEN_URLS = re.compile(r"""[\s,;]+(?=['"]?(?:jdbc:)?[a-z][\w+.-]*://)""", re.I)
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


def parse_bool(value: object) -> bool | None:
    """Read true, yes, on or 1, or an opposite, in any case. Anything else gives None."""
    return BOOLEANS.get(str(value).strip().lower())


def normalize_name(name: str) -> str:
    """Make `max_size`, `max-size` and `maxSize` the same name."""
    return re.sub(r"[_-]", "", name).lower()


def closest_name(name: str, known: Iterable[str], cutoff: float = 0.75) -> str | None:
    """Find the known name that `name` may be a misspelling of."""
    spellings = {normalize_name(other): other for other in known}
    matches = difflib.get_close_matches(normalize_name(name), spellings, n=1, cutoff=cutoff)
    return spellings[matches[0]] if matches else None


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


def parse_period(name: str, value: object) -> float | None:
    seconds = parse_seconds(name, value)
    if seconds == 0:
        raise ConfigError(f"{name} must be more than zero; None turns it off")
    return seconds


def parse_max_lag(value: object, readonly: object = True) -> float:
    """Read a staleness, where None accepts any."""
    seconds = parse_seconds("max_lag", value)
    if seconds != 0 and not readonly:
        raise ConfigError("max_lag needs readonly=True, as only such a transaction uses a replica")
    return math.inf if seconds is None else seconds


def count_parser(least: int, *, optional: bool = False) -> Callable[[str, object], int | None]:
    def parse(name: str, value: object) -> int | None:
        if optional and _is_off(value):
            return None
        if isinstance(value, str) and value.strip().isdecimal():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise ConfigError(f"{name} must be a whole number of {least} or more; got {value!r}")
        return value

    return parse


def parse_switch(name: str, value: object) -> bool:
    switch = parse_bool(value)
    if switch is None:
        raise ConfigError(f"{name} must be true or false; got {value!r}")
    return switch


def parse_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ConfigError(f"{name} must be a string that is not empty; got {value!r}")
    return value.strip()


def parse_hook(name: str, value: object) -> object:
    if not callable(value):
        raise ConfigError(f"{name} must be an async function; got a {type(value).__name__}")
    return value


def parse_reset(name: str, value: object) -> object:
    mode = value.strip().lower() if isinstance(value, str) else value
    if mode not in ("session", "transaction") and not callable(mode):
        raise ConfigError(
            f'{name} must be "session", "transaction" or an async function; got {value!r}'
        )
    return mode


def parse_mapping(name: str, value: object) -> Mapping[str, Any]:
    # The value may hold a password, so the message gives only its type.
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ConfigError(f"{name} must map names to values; got a {type(value).__name__}")
    return MappingProxyType(dict(value))


def parse_connect_args(name: str, value: object) -> object:
    return value if callable(value) else parse_mapping(name, value)


def parse_replicas(name: str, value: object) -> tuple[object, ...]:
    """Read one URL or connector, several, or text that lists URLs. No error quotes any of it."""
    if _is_off(value):
        return ()
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError:
            raise ConfigError(f"{name} must be URLs with commas between, or a JSON list") from None
    targets: list[object] = []
    is_url = hasattr(value, "_fields")  # a URL object may be a named tuple
    items = value if isinstance(value, list | tuple | Set | Iterator) and not is_url else [value]
    for item in items:
        if isinstance(item, str):
            targets += filter(None, _BETWEEN_URLS.split(item.strip().strip(",").strip()))
        else:
            targets.append(item)
    return tuple(targets)


def or_none(parse: Parser) -> Parser:
    return lambda name, value: None if value is None else parse(name, value)


def _is_off(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "off"))
