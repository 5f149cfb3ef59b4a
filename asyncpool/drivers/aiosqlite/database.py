"""The database that a pool's connections share: where it is, and who waits for its lock."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from asyncpool.drivers.urls import SqliteUrl

_MOST_REMEMBERED = 2048


class Database:
    """One pool's view of its database."""

    def __init__(self, url: SqliteUrl) -> None:
        self._url = url
        parameters = dict(url.uri_parameters)
        #: Whether the URL names a database in memory that others in this process may open too.
        self.is_shared_memory = url.memory_name is not None and (
            parameters.get("cache") == "shared" or parameters.get("vfs") == "memdb"
        )
        #: Whether a temporary file stands in for memory, where SQLite has no WAL: each writer
        #: would lock the readers out.
        self.is_scratch = url.in_memory and not self.is_shared_memory
        if not self.is_shared_memory:
            parameters.pop("cache", None)  # a shared cache only adds table locks
        self._parameters = {} if self.is_scratch else parameters
        self.path = url.path or url.memory_name or ":memory:"
        self._let_go: weakref.finalize[Any, Any] | None = None
        self._owner = 0  # the process that `_let_go` belongs to

        #: The longest that one of the pool's connections waits for the others' writes.
        self.acquire_timeout: float | None = None
        #: Whether each statement that the `fetch` family has seen lately writes.
        self.writes: dict[str, bool] = {}
        #: The connections that wait for a lock, oldest first, and what wakes each.
        self.waiters: dict[object, asyncio.Event] = {}

    def prepare(self) -> None:
        """Make sure that a database in memory exists, and outlives any one connection."""
        if not self._url.in_memory or self._owner == os.getpid():
            return
        if self.is_scratch:
            folder = tempfile.mkdtemp(prefix="asyncpool-memory-")
            self.path = os.path.join(folder, "memory.db")
            self._let_go = weakref.finalize(self, _remove, folder, os.getpid())
        else:
            keeper = sqlite3.connect(self.uri(), uri=True, check_same_thread=False)
            self._let_go = weakref.finalize(self, keeper.close)
        self._owner = os.getpid()

    def let_go(self) -> None:
        """Drop a database in memory."""
        if self._let_go is not None:
            self._let_go()
        self._owner = 0

    def uri(self, **extra: str) -> str:
        """The name to give to SQLite."""
        path = quote(os.fsencode(self.path))
        return f"file:{'//' if path.startswith('/') else ''}{path}?" + urlencode(
            self._parameters | extra
        )

    def open(self, arguments: Mapping[str, Any]) -> sqlite3.Connection:
        """Open a sqlite3 connection, in the calling thread."""
        extra = {"immutable": "1"} if self._is_sealed() else {}
        raw: sqlite3.Connection = sqlite3.connect(self.uri(**extra), **arguments)
        return raw

    def _is_sealed(self) -> bool:
        """Whether nobody may write the file, and SQLite could not make WAL's side files for it."""
        path = self.path
        if self._url.in_memory or os.access(os.path.dirname(path), os.W_OK):
            return False
        if not os.path.isfile(path) or any(os.path.exists(path + s) for s in ("-wal", "-journal")):
            return False
        return not os.stat(path).st_mode & 0o222 or bool(os.statvfs(path).f_flag & os.ST_RDONLY)

    def name_in(self, error: sqlite3.Error) -> None:
        """Add the path to an error from opening the database, as SQLite leaves it out."""
        folder = os.path.dirname(self.path)
        is_missing = not self._url.in_memory and not os.path.isdir(folder)
        error.args = (f"{error}: {self.path}" + f" (there is no folder {folder})" * is_missing,)

    def remember(self, sql: str, writes: bool) -> None:
        """Note whether a statement writes."""
        if len(self.writes) >= _MOST_REMEMBERED:
            self.writes.clear()
        self.writes[sql] = writes

    async def wait_for_lock(self, waiter: object, seconds: float) -> None:
        """Wait for `offer_lock`, but not for long: another process gives no word."""
        woken = self.waiters.setdefault(waiter, asyncio.Event())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await woken.wait()
        woken.clear()

    async def offer_lock(self) -> None:
        """Let the oldest waiter try for a lock that was just freed, ahead of any newcomer."""
        next(iter(self.waiters.values())).set()
        await asyncio.sleep(0.001)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
