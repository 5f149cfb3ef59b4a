"""Where a pool's database is, and the temporary file that stands in for `:memory:`."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import weakref
from typing import Any
from urllib.parse import quote, urlencode

from asyncpool.drivers.urls import SqliteUrl

_PREFIX = "asyncpool-memory-"
# Its input ends when this process does, however that happens. The shell itself empties the files,
# which is quicker than starting rm.
_REMOVE_AT_EXIT = """
trap '' HUP INT TERM
read line
for file in "$0"/*; do true > "$file"; done
rm -rf -- "$0"
"""


class Database:
    """One pool's database."""

    def __init__(self, url: SqliteUrl) -> None:
        self.url = url
        parameters = dict(url.uri_parameters)
        #: Whether the URL names a database in memory that others in this process may open too.
        self.is_shared_memory = url.memory_name is not None and (
            parameters.get("cache") == "shared" or parameters.get("vfs") == "memdb"
        )
        #: Whether a temporary file stands in for memory, where SQLite has no WAL: each writer
        #: would lock the readers out.
        self.is_temporary = url.in_memory and not self.is_shared_memory
        if not self.is_shared_memory:
            parameters.pop("cache", None)  # a shared cache only adds table locks
        self._parameters = {} if self.is_temporary else parameters
        self.path = url.path or url.memory_name or ":memory:"
        self.blocked_wal_size = 0  # its size when readers last kept the WAL from being emptied
        self.declined: set[str] = set()  # the PRAGMAs that have been reported as such
        self._drop: weakref.finalize[Any, Any] | None = None
        self._owner = 0  # the process that `_drop` belongs to

    def uri(self, **extra: str) -> str:
        """The name to give to SQLite."""
        path = quote(os.fsencode(self.path))
        query = urlencode(self._parameters | extra)
        return f"file:{'//' if path.startswith('/') else ''}{path}?{query}"

    def create_if_in_memory(self) -> None:
        """Make sure that a database in memory exists, and outlives any one connection."""
        if not self.url.in_memory or self._owner == os.getpid():
            return
        if self.is_temporary:
            folder = tempfile.mkdtemp(prefix=_PREFIX)
            self.path = os.path.join(folder, "memory.db")
            guards = contextlib.ExitStack()
            self._drop = weakref.finalize(self, _remove, folder, guards, os.getpid())
            if sys.platform != "win32":
                _guard(folder, guards)
        else:
            keeper = sqlite3.connect(self.uri(), uri=True, check_same_thread=False)
            self._drop = weakref.finalize(self, keeper.close)
        self._owner = os.getpid()

    def drop_if_in_memory(self) -> None:
        """Drop a database in memory."""
        if self._drop is not None:
            self._drop()
        self._owner = 0


def _guard(folder: str, guards: contextlib.ExitStack) -> None:
    """See that `folder` is removed if this process is killed.

    The files cannot just be unlinked now, as each new connection opens them by name. A child
    process removes them. If that is missing or killed too, the next pool finds them unlocked.
    """
    import fcntl

    for path in glob.glob(f"{glob.escape(os.path.dirname(folder))}/{_PREFIX}*/lock"):
        with contextlib.suppress(OSError):
            if os.lstat(old := os.path.dirname(path)).st_uid == os.getuid():
                with open(path, "r+b") as other:
                    fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(old)
    with contextlib.suppress(OSError):  # a file system without locks
        lock = os.open(f"{folder}/new", os.O_CREAT | os.O_RDWR, 0o600)
        guards.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename(f"{folder}/new", f"{folder}/lock")  # so that it is never seen unlocked
    with contextlib.suppress(OSError):  # no shell
        remover = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVE_AT_EXIT, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,  # out of reach of signals to the process group
        )
        guards.enter_context(remover)
        guards.callback(remover.kill)


def _remove(folder: str, guards: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        guards.close()
