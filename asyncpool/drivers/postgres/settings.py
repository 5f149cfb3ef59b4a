"""The `settings` of a pool or a transaction, as SQL."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from asyncpool.base.config import Config
from asyncpool.base.errors import ConfigError
from asyncpool.drivers.postgres.quoting import literal

# PgBouncer carries these from one server connection to the next, if they are set at start-up.
_PGBOUNCER_SETTINGS = ("application_name", "datestyle", "timezone", "standard_conforming_strings")
_NOT_ONE_VALUE = (bytes, list, tuple, set, dict)


def settings_statement(settings: Mapping[str, Any], *, is_local: bool = False) -> str:
    """Applies `settings` to the session, or until the transaction ends."""
    calls = set_config_calls(in_settable_order(setting_texts(settings)), is_local=is_local)
    return f"SELECT {', '.join(calls)}"


def local_settings(settings: Mapping[str, Any], placeholder: str = "${}") -> tuple[str, list[str]]:
    """A statement and its parameters that apply `settings` until the transaction ends."""
    values: list[str] = []
    for pair in in_settable_order(setting_texts(settings)).items():
        values += pair
    return _set_locally(len(values), placeholder), values


@functools.lru_cache(maxsize=64)
def _set_locally(parameters: int, placeholder: str) -> str:
    calls = (
        f"pg_catalog.set_config({placeholder.format(at)}, {placeholder.format(at + 1)}, true)"
        for at in range(1, parameters, 2)
    )
    return f"SELECT WHERE ARRAY[{', '.join(calls)}] IS NULL"  # in order, and with no row to send


def setting_texts(settings: Mapping[str, Any]) -> dict[str, str]:
    texts = {}
    for name, value in settings.items():
        if value is None or isinstance(value, _NOT_ONE_VALUE):
            raise ConfigError(f"setting {name!r} needs one value, not a {type(value).__name__}")
        if isinstance(value, bool):
            value = "on" if value else "off"
        elif isinstance(value, timedelta):
            value = f"{value / timedelta(milliseconds=1):f}ms"
        texts[name.lower()] = str(value)
    return texts


def check_options(config: Config) -> None:
    """Refuse what cannot work, above all what cannot hold behind PgBouncer."""
    names = setting_texts(config.settings or {})
    if not config.pgbouncer:
        return
    why = "with pgbouncer=True, each transaction may run in a different server session"
    if config.reset != "transaction":
        raise ConfigError(f'reset must be "transaction": {why}')
    for name in names:
        if name not in _PGBOUNCER_SETTINGS:
            raise ConfigError(
                f"settings cannot hold {name!r}: {why}. Use pool.transaction(settings=...), "
                "or ALTER ROLE ... SET"
            )


def set_config_calls(settings: Mapping[str, str], *, is_local: bool = False) -> list[str]:
    return [
        f"pg_catalog.set_config({literal(name)}, {literal(value)}, {str(is_local).lower()})"
        for name, value in settings.items()
    ]


def in_settable_order(settings: dict[str, str], role: str | None = None) -> dict[str, str]:
    """Identities go last, as the one taken on may lack the right to make the other settings."""
    if role is not None:
        settings.pop("role", None)
        if role != "none":
            settings["role"] = role
    for name in ("session_authorization", "role"):
        if name in settings:
            settings[name] = settings.pop(name)
    return settings
