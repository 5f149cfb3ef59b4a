"""`connection` and `transaction`."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from sys import _getframe
from typing import Any, TypedDict, Unpack, overload

from aiohttp import web

from asyncpool import ConfigError, Pool
from asyncpool.base.config import Seconds
from asyncpool.base.connector import Conn
from asyncpool.integrations.aiohttp.application import POOL
from asyncpool.integrations.aiohttp.middleware import LEASES
from asyncpool.integrations.request_lease import Mode


@overload
async def connection(request: web.Request) -> Any: ...
@overload
async def connection(request: web.Request, key: web.AppKey[Pool[Conn]] | Pool[Conn]) -> Conn: ...
async def connection(request: web.Request, key: web.AppKey[Pool[Any]] | Pool[Any] = POOL) -> Any:
    """The request's connection, released before the response starts.

    `key` is the one that was given to `setup`, or a pool itself, such as `group[tenant]`.
    """
    return await _borrow(request, key, None)


class _Options(TypedDict, total=False):
    readonly: bool
    isolation: str | None
    settings: Mapping[str, Any] | None
    max_lag: Seconds


@overload
async def transaction(request: web.Request, **options: Unpack[_Options]) -> Any: ...
@overload
async def transaction(
    request: web.Request, key: web.AppKey[Pool[Conn]] | Pool[Conn], **options: Unpack[_Options]
) -> Conn: ...
async def transaction(
    request: web.Request,
    key: web.AppKey[Pool[Any]] | Pool[Any] = POOL,
    *,
    readonly: bool = False,
    isolation: str | None = None,
    settings: Mapping[str, Any] | None = None,
    max_lag: Seconds = 0,
) -> Any:
    """The request's connection, from now on in a transaction.

    It commits before a response with a status below 400 starts, and otherwise rolls back.
    """
    return await _borrow(request, key, Mode.of(readonly, isolation, settings, max_lag))


def _borrow(
    request: web.Request, key: web.AppKey[Pool[Conn]] | Pool[Conn], mode: Mode | None
) -> Awaitable[Conn]:
    try:
        leases = request[LEASES]
        # `config_dict` is slower.
        pool = key if isinstance(key, Pool) else request.app.get(key) or request.config_dict[key]
    except KeyError:
        raise ConfigError(
            f"there is no pool under {key!r}: call setup(app, pool), with that key. With "
            "setup(app, group), pass the request's pool, as in transaction(request, group[tenant])"
        ) from None
    if not isinstance(pool, Pool):
        raise ConfigError("choose one of the group's pools: transaction(request, group[tenant])")
    return leases.get(pool, mode, _getframe(2))  # the user's line, for `Pool.holders`
