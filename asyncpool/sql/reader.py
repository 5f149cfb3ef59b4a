"""What `Pool.reader` returns."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Mapping
from sys import _getframe
from types import FrameType
from typing import Any, Protocol

from asyncpool.base.batch import FetchMethod
from asyncpool.base.clock import NEVER

# The first repeat is at once. Each later pause is a random part of a limit that doubles.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.01, 0.5


class Read:
    """One call of a reader."""

    __slots__ = (
        *("method", "sql", "args", "settings", "max_lag"),
        *("caller", "deadline", "losses", "batches"),
    )

    method: FetchMethod
    sql: str
    args: tuple[Any, ...]
    settings: Mapping[str, Any] | None
    max_lag: float
    caller: FrameType
    deadline: float | None  # for getting a connection; the first source that is tried sets it
    losses: int  # how many attempts have raised `ReadLost`
    batches: int  # how many it has been in, with no answer

    def time_left(self, now: float) -> float | None:
        """What remains of the acquire timeout, or None if there is no limit."""
        assert self.deadline is not None
        return None if self.deadline == NEVER else max(self.deadline - now, 0)


class ReadLost(Exception):
    """An attempt failed through no fault of its statement. `error` is raised if time runs out."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class ReadSource(Protocol):
    """Where reads go: to one pool's connections, or to a choice among several pools."""

    def now(self) -> float:
        """The time on the clock of `Read.deadline`."""

    def attempt(self, read: Read) -> Awaitable[Any]:
        """Run `read` once. The result must be awaited at once."""


class HasReads(Protocol):
    """A pool. Its source is replaced each time it is opened again."""

    _read_source: ReadSource


class Reader:
    """Runs single read-only statements, which the pool may repeat, or send to a replica."""

    __slots__ = ("_pool", "_settings", "_max_lag")

    def __init__(self, pool: HasReads, settings: Mapping[str, Any] | None, max_lag: float) -> None:
        self._pool = pool
        self._settings = settings
        self._max_lag = max_lag

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        """Return all rows."""
        rows: list[Any] = await self._run("fetch", sql, args)
        return rows

    async def fetchrow(self, sql: str, *args: Any) -> Any:
        """Return the first row, or None."""
        return await self._run("fetchrow", sql, args)

    async def fetchval(self, sql: str, *args: Any) -> Any:
        """Return the first column of the first row, or None."""
        return await self._run("fetchval", sql, args)

    async def _run(self, method: FetchMethod, sql: str, args: tuple[Any, ...]) -> Any:
        read = Read()
        read.method = method
        read.sql = sql
        read.args = args
        read.settings = self._settings
        read.max_lag = self._max_lag
        read.deadline = None
        read.losses = read.batches = 0
        # Run as a task of its own, a method has no caller but the loop, or none at all.
        frame = _getframe(1)
        read.caller = frame.f_back or frame
        while True:
            source = self._pool._read_source
            try:
                return await source.attempt(read)
            except ReadLost as lost:
                error = lost.error
            limit = min(_FIRST_BACKOFF * 2 ** min(read.losses, 10), _LONGEST_BACKOFF)
            pause = random.uniform(0, limit) if read.losses else 0
            if read.time_left(source.now() + pause) == 0:
                raise error
            read.losses += 1
            await asyncio.sleep(pause)
