"""Seeing a cancel request through."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING

from asyncpool.drivers.asyncpg import private

if TYPE_CHECKING:
    from asyncpool.drivers.asyncpg.session import Session

_FIRST_PAUSE = 0.05


async def finish_cancel(session: Session, sent: asyncio.Future[None], is_read: bool) -> None:
    """Bound the wait for a cancel, which asyncpg would keep up for ever on a silent network."""
    try:
        async with asyncio.timeout(session.cancel_timeout):
            if is_read:
                await _repeat_until_ended(session, sent)
            else:
                await private.wait_for_cancellation(session.protocol)
    except Exception:
        session.abort()


async def _repeat_until_ended(session: Session, sent: asyncio.Future[None]) -> None:
    """The server ignores a request that comes before a read, or between two of a batch.

    Only a read's is repeated. A borrower could start its next statement under the repeat.
    """
    ended = asyncio.create_task(private.wait_for_cancellation(session.protocol))
    try:
        await asyncio.wait([sent, ended], return_when=asyncio.FIRST_COMPLETED)
        pause = _FIRST_PAUSE
        while not (await asyncio.wait([ended], timeout=pause))[0]:
            with contextlib.suppress(ConnectionResetError):  # as some servers end the request
                await private.request_cancel(session.conn)
            pause *= 2
        ended.result()
    finally:
        ended.cancel()
