"""What asyncpg's own pool can do with its connections, for `asyncpool.compat`."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg

from asyncpool.drivers.asyncpg.connect import ConnectionFactory
from asyncpool.drivers.asyncpg.connector import AsyncpgConnector

_NO_ADDRESS = "postgresql://"

Connect = Callable[..., Awaitable[Any]]


class RetargetableConnector(AsyncpgConnector):
    """Its DSN can be left out, or changed later. `connect` is called as asyncpg.Pool calls it."""

    def __init__(self, dsn: object, connect: Connect | None) -> None:
        super().__init__(_NO_ADDRESS)
        self._user_connect = connect
        self.retarget(dsn)
        self.pool_options = self._factory.pool_options

    def retarget(self, dsn: object) -> None:
        """Make new connections to `dsn`."""
        if self._user_connect is None:
            self._factory = ConnectionFactory(dsn or _NO_ADDRESS)
        else:
            # The DSN is then that function's to read, and need not be a URL.
            self._factory = ConnectionFactory(
                _NO_ADDRESS, connect=functools.partial(_call, self._user_connect, dsn)
            )


async def _call(connect: Connect, dsn: object, /, *, timeout: None, **keywords: Any) -> Any:
    conn = await connect(dsn, **keywords)
    if not isinstance(conn, expected := keywords["connection_class"]):
        if isinstance(conn, asyncpg.Connection):
            conn.terminate()
        raise asyncpg.InterfaceError(
            f"connect must return a {expected.__name__}, not a {type(conn).__name__}"
        )
    return conn


def queries_run(conn: Any) -> int:
    """The count that asyncpg compares with `max_queries`."""
    return 0 if conn._protocol is None else int(conn._protocol.queries_count)
