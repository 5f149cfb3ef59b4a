"""Asking the server to cancel a statement, without ever blocking the process.

Before version 17, libpq can only do that in a blocking call, and psycopg's C code holds the GIL
around it. On a silent network that would stop every thread, so it is called through ctypes.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg import pq


async def request_cancel(conn: psycopg.AsyncConnection[Any]) -> None:
    """Return once the server has taken the request. The caller sets the deadline."""
    if conn.closed or psycopg.capabilities.has_cancel_safe():
        await conn.cancel_safe()
        return
    loop, cancel, is_done = (
        asyncio.get_running_loop(),
        _blocking_cancel(conn.pgconn),
        asyncio.Event(),
    )

    def run() -> None:
        with contextlib.suppress(psycopg.OperationalError):  # the statement then outlasts the wait
            cancel()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(is_done.set)

    # Not in an executor, whose threads the program waits for when it exits.
    threading.Thread(target=run, name="asyncpool cancel", daemon=True).start()
    await is_done.wait()


def _blocking_cancel(pgconn: Any) -> Callable[[], None]:
    try:
        # Looking in psycopg's extension module finds the libpq that it is linked with.
        libpq = ctypes.CDLL(sys.modules[pq.PGconn.__module__].__file__)
        libpq.PQgetCancel.restype = ctypes.c_void_p
    except (OSError, AttributeError):  # psycopg in pure Python, which uses ctypes itself
        return pgconn.get_cancel().cancel  # type: ignore[no-any-return]
    request = ctypes.c_void_p(libpq.PQgetCancel(ctypes.c_void_p(pgconn.pgconn_ptr)))

    def cancel() -> None:
        libpq.PQcancel(request, ctypes.create_string_buffer(256), 256)
        libpq.PQfreeCancel(request)

    return cancel
