"""Every undocumented name of aiosqlite that the driver uses."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any

import aiosqlite
from aiosqlite.context import Result, contextmanager

from asyncpool.drivers.aiosqlite.runner import Runner

__all__ = ["BaseConnection", "Result", "contextmanager"]


class BaseConnection(aiosqlite.Connection):
    """aiosqlite's connection, whose methods run on the pool's thread. Its own is never started."""

    def __init__(self, runner: Runner, iter_chunk_size: int) -> None:
        super().__init__(lambda: runner.raw, iter_chunk_size)
        self._runner = runner
        self._connection = runner.raw
        self._tx = runner.worker.jobs  # SQLAlchemy's adapter queues jobs here itself

    async def _execute(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return await self._runner.run(partial(fn, *args, **kwargs), polls=False)

    def _mark_closed(self) -> None:
        self._connection = None


def _check_names() -> None:
    unopened = aiosqlite.Connection(partial(sqlite3.connect, ":memory:"), 1)
    for name in ("_connection", "_execute", "_tx"):
        if not hasattr(unopened, name):
            raise ImportError(
                f"asyncpool does not support aiosqlite {aiosqlite.__version__}, "
                f"whose Connection has no {name}"
            )


_check_names()
