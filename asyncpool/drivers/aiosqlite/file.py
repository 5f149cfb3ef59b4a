"""The file that a connection has open: is it still the database, and is its WAL too long?"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable

from asyncpool.drivers.aiosqlite.control import Control
from asyncpool.drivers.aiosqlite.database import Database

# How long a writer waits for readers to leave a WAL that is at its limit, and at the very most.
_READER_WAIT, _LONGEST_READER_WAIT = 0.25, 2.0
# SQLite can wait for a reader's slot that newer readers have taken over, so each try is short.
_CHECKPOINT_TRY = 0.02
_LOOK_EVERY = 0.05
_LOOK_AT_WAL_EVERY = 0.01  # a stat of the WAL at each commit made commits a fifth slower


class OpenFile:
    """SQLite goes on with a file that was deleted or replaced, and its commits are then lost."""

    def __init__(self, database: Database, is_immutable: bool) -> None:
        self._database = database
        self.is_immutable = is_immutable  # opened without locks, in the hope that nobody writes
        self._path = "" if database.is_shared_memory else database.path
        self._real_path = self._path and os.path.realpath(self._path)  # where the WAL goes
        self._opened = _stat(self._path)  # before SQLite opens it, so that no change is missed
        self._wal_files: dict[str, os.stat_result | None] = {}
        self._wal_limit = 0
        self._next_look = self._next_wal_look = 0.0

    def note_wal(self, control: Control) -> None:
        """Take note of the WAL, once the connection's settings are in place."""
        self._opened = self._opened or _stat(self._path)  # SQLite may have created it
        self.check()
        if self._opened is None or control.pragma("journal_mode") != "wal":
            return
        for path in (self._real_path + "-wal", self._real_path + "-shm"):
            self._wal_files.setdefault(path, _stat(path))
        # With automatic checkpoints off, someone else looks after the WAL.
        usual_size = control.pragma("wal_autocheckpoint") * control.pragma("page_size")
        self._wal_limit = usual_size and max(2 * usual_size, control.pragma("journal_size_limit"))

    def has_changed(self) -> bool:
        """Whether the file was deleted or replaced or, if it was taken as immutable, written."""
        if _has_moved(self._path, self._opened):
            return True
        if not self.is_immutable or self._opened is None:
            return False
        now = _stat(self._path)
        is_as_opened = now is not None and now.st_ctime_ns == self._opened.st_ctime_ns
        return not is_as_opened or os.path.exists(self._real_path + "-wal")

    def has_changed_lately(self) -> bool:
        """`has_changed` for a hot path: it looks only now and then."""
        if (now := time.monotonic()) < self._next_look:
            return False
        self._next_look = now + _LOOK_EVERY
        return self.has_changed()

    def check(self) -> None:
        """Raise if the file has changed."""
        if self.has_changed():
            what = "has changed" if self.is_immutable else "was deleted or replaced"
            raise sqlite3.OperationalError(f"{self._path} {what} since this connection opened it")

    def remove_stale_wal(self) -> None:
        """Remove the WAL of a file that has gone, or SQLite would apply it to the next one.

        Only the loop's thread calls this, so it cannot race with the pool's next connect.
        """
        if _has_moved(self._real_path, self._opened):
            for path, opened in self._wal_files.items():
                if opened is not None and not _has_moved(path, opened):
                    with contextlib.suppress(OSError):
                        os.unlink(path)

    def before_close(self, control: Control) -> None:
        """Complete a file that was renamed. SQLite would leave its last commits in the WAL."""
        if self._wal_files and _has_moved(self._real_path, self._opened):
            with contextlib.suppress(sqlite3.Error):
                control.roll_back()
                control.execute("PRAGMA main.wal_checkpoint")

    def limit_wal(self, control: Control, is_cancelled: Callable[[], bool]) -> None:
        """After a commit, empty a WAL that has outgrown its limit.

        SQLite starts the WAL afresh only at a moment when no reader uses it, which never comes
        while reads overlap and writes go on. So the writer pauses. Readers are not held up.
        """
        database, limit = self._database, self._wal_limit
        if (now := time.monotonic()) < self._next_wal_look and not database.blocked_wal_size:
            return
        self._next_wal_look = now + _LOOK_AT_WAL_EVERY
        wal = _stat(self._real_path + "-wal") if limit else None
        if wal is None or wal.st_size <= limit:
            database.blocked_wal_size = 0
            return
        seconds = 0.0
        if wal.st_size >= 2 * database.blocked_wal_size:  # a long reader costs only a few pauses
            database.blocked_wal_size = wal.st_size
            seconds = min(_READER_WAIT * wal.st_size / limit, _LONGEST_READER_WAIT)
        deadline = now + seconds
        with contextlib.suppress(sqlite3.Error):  # the commit itself has succeeded
            control.set_mode(min(seconds, _CHECKPOINT_TRY))
            while control.execute("PRAGMA main.wal_checkpoint(TRUNCATE)")[0][0]:
                if is_cancelled() or time.monotonic() >= deadline:
                    return
                time.sleep(0.001)
            database.blocked_wal_size = 0


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _has_moved(path: str, opened: os.stat_result | None) -> bool:
    try:
        return opened is not None and not os.path.samestat(os.stat(path), opened)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
