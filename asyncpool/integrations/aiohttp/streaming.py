"""The send timeout, for a handler that streams while it holds a connection."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from aiohttp import web

from asyncpool import Pool, PoolGroup

_logger = logging.getLogger("asyncpool")
_CHECKS_PER_TIMEOUT = 10
_SENT_AFTER_HANDLER = (web.Response, web.FileResponse)


def drop_stalled_clients(app: web.Application, pool: Pool[Any] | PoolGroup, timeout: float) -> None:
    """Close the socket of a client that stops reading, so that the handler's `write` raises."""

    async def watch_stream(request: web.Request, response: web.StreamResponse) -> None:
        if not isinstance(response, _SENT_AFTER_HANDLER) and (handler := asyncio.current_task()):
            watcher = asyncio.create_task(_watch(request, handler.get_name(), pool, timeout))
            handler.add_done_callback(lambda _: watcher.cancel())

    app.on_response_prepare.append(watch_stream)


async def _watch(
    request: web.Request, task: str, pool: Pool[Any] | PoolGroup, timeout: float
) -> None:
    before, stalled_checks = None, 0
    while (transport := request.transport) is not None:
        unsent = transport.get_write_buffer_size()
        now = unsent, request.writer.output_size
        stalled_checks = stalled_checks + 1 if unsent and now == before else 0
        if stalled_checks >= _CHECKS_PER_TIMEOUT and any(h.task == task for h in pool.holders()):
            _logger.warning("dropped a client that read nothing for %gs (send_timeout)", timeout)
            transport.abort()
            return
        before = now
        await asyncio.sleep(timeout / _CHECKS_PER_TIMEOUT)
