"""What belongs to the app as a whole: start-up, shutdown and the health route."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from asyncpool import ConfigError, Pool, PoolGroup
from asyncpool.base.connector import Conn
from asyncpool.base.parsing import parse_period
from asyncpool.integrations.aiohttp import middleware
from asyncpool.integrations.aiohttp.streaming import drop_stalled_clients
from asyncpool.integrations.responses import SEND_TIMEOUT, HealthCheck

#: Where `setup` keeps the pool, unless it is given another key.
POOL: web.AppKey[Pool[Any]] = web.AppKey("pool", Pool)
#: The same, for a group.
GROUP = web.AppKey("group", PoolGroup)


def setup(
    app: web.Application,
    pool: Pool[Conn] | PoolGroup,
    *,
    key: web.AppKey[Pool[Conn]] | web.AppKey[PoolGroup] | None = None,
    health_path: str | None = None,
    send_timeout: float | None = SEND_TIMEOUT,
) -> None:
    """Open and close a pool or a group with `app`, keep it in `app[key]`, and serve requests.

    A pool with nothing to lend gives 503. `health_path` adds a route that answers 200 while the
    pool works, even if it is busy, and 503 otherwise. A client that stops reading a stream for
    `send_timeout` is dropped if the handler holds a connection.
    """
    if not isinstance(pool, Pool | PoolGroup):
        raise ConfigError(f"expected a pool from create_pool(); got a {type(pool).__name__}")
    place: web.AppKey[Any] = key or (POOL if isinstance(pool, Pool) else GROUP)
    if place in app:
        raise ConfigError("this app already has a pool under that key; pass key=web.AppKey(...)")
    app[place] = pool

    async def run(app: web.Application) -> AsyncIterator[None]:
        middleware.guard_handlers(app)
        await pool.open()
        yield
        if not app.on_cleanup.frozen:  # start-up has failed, so `on_cleanup` will not run
            await pool.close()

    app.cleanup_ctx.insert(0, run)  # the app's own contexts may use the pool
    _close_last(app, pool)
    middleware.install(app)
    if (seconds := parse_period("send_timeout", send_timeout)) is not None:
        drop_stalled_clients(app, pool, seconds)
    if health_path is not None:
        check = HealthCheck(pool)

        async def health(request: web.Request) -> web.Response:
            status, body, headers = await check.answer()
            return web.json_response(body, status=status, headers=headers)

        app.router.add_get(health_path, health)


def _close_last(app: web.Application, pool: Pool[Any] | PoolGroup) -> None:
    """Close `pool` after all of `on_cleanup`, which is where sub-apps clean up."""
    freeze_router = app.router.freeze

    # The router is frozen just before the signals, so this is when their lists are complete.
    def freeze() -> None:
        freeze_router()
        receivers = [*app.on_cleanup]

        async def clean_up(app: web.Application) -> None:
            try:
                for receiver in receivers:
                    await receiver(app)
            finally:
                await pool.close()

        app.on_cleanup[:] = [clean_up]

    app.router.freeze = freeze  # type: ignore[method-assign]
