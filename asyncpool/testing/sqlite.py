"""`rollback` on SQLite: the test works on a copy, where commits, locks and errors are real."""

from __future__ import annotations

import sqlite3
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any, cast

from asyncpool import Config, Connector, Pool, PoolError
from asyncpool.drivers.aiosqlite import AiosqliteConnector


@asynccontextmanager
async def isolated_connector(pool: Pool[Any]) -> AsyncIterator[tuple[Connector[Any], Config]]:
    """Give the pool's connector again, pointed at a temporary copy of its database."""
    with tempfile.TemporaryDirectory(prefix="asyncpool-test-") as folder:
        path = Path(folder, "copy.db")
        async with pool.acquire(label="rollback()") as conn:
            conn.row_factory, row_factory = None, conn.row_factory
            attached = await conn.execute_fetchall(
                "SELECT count(*) FROM pragma_database_list "
                "WHERE name NOT IN ('main', 'temp') AND file <> ''"
            )
            conn.row_factory = row_factory
            if attached[0][0]:
                raise PoolError("rollback() cannot undo writes to a database that is attached")
            with closing(sqlite3.connect(path, check_same_thread=False)) as target:
                await conn.backup(target)

        yield cast(AiosqliteConnector, pool.connector).for_copy(path), pool.config
