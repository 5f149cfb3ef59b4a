"""Making a pool from a URL, a connector or the environment."""

from __future__ import annotations

import os
from typing import Any, Unpack, overload

from asyncpool.base.config import Options, check_option
from asyncpool.base.connector import Conn, Connector
from asyncpool.base.errors import ConfigError
from asyncpool.drivers import connector_for
from asyncpool.pool import Pool

_PREFIX = "ASYNCPOOL_"


@overload
def create_pool(target: Connector[Conn], /, **options: Unpack[Options]) -> Pool[Conn]: ...
@overload
def create_pool(target: object, /, **options: Unpack[Options]) -> Pool[Any]: ...
def create_pool(target: object, /, **options: Unpack[Options]) -> Pool[Any]:
    """Make a pool for a database URL or a `Connector`. This does no I/O and needs no loop.

    Open it with `await pool.open()`, `await pool` or `async with pool`.
    """
    return Pool(target if isinstance(target, Connector) else connector_for(target), **options)


def from_env(variable: str = "DATABASE_URL", /, **options: Unpack[Options]) -> Pool[Any]:
    """Make a pool from `DATABASE_URL`, with options from variables like `ASYNCPOOL_MAX_SIZE`.

    The variables override `options`, so that an operator can change what the code chose.
    """
    url = os.environ.get(variable, "")
    if not _unquoted(url):
        raise ConfigError(f"the environment variable {variable} is not set, or is empty")
    overrides: Any = {}
    for name, value in os.environ.items():
        if name.startswith(_PREFIX) and name != variable and (text := _unquoted(value)):
            option = name.removeprefix(_PREFIX).lower()
            try:
                overrides[option] = check_option(option, text)
            except ConfigError as error:
                raise ConfigError(f"the environment variable {name}: {error}") from None
    return create_pool(url, **{**options, **overrides})


def _unquoted(value: str) -> str:
    text = value.strip()
    return text[1:-1].strip() if text[:1] in ("'", '"') and text.endswith(text[0]) else text
