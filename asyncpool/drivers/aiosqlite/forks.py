"""Keeping a file safe in a child process that has inherited connections to it.

SQLite counts its file locks for the process as a whole. A child inherits those counts but not the
locks, so its own new connections believe that they hold what only the parent does. The parent's
last close would then delete the WAL that the child still commits to.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import threading
import weakref
from time import monotonic
from typing import TYPE_CHECKING

from asyncpool.base.errors import PoolError

if TYPE_CHECKING:
    from asyncpool.drivers.aiosqlite.connection import Connection

# What every open WAL connection locks for reading, as SQLite's file format lays down.
_HELD_WHILE_OPEN = (("-shm", 128, 1), ("", 0x40000002, 510))
_PATIENCE = 1.0

_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
_locked_for_good: set[str] = set()


class _Fork(threading.local):
    connections: list[Connection]
    paused: list[Connection]
    pipe: tuple[int, ...] = ()


_fork = _Fork()


def watch(conn: Connection) -> None:
    """Include a new connection in what happens at a fork, or raise if it cannot work here."""
    path = conn.database.path
    if path in _locked_for_good:
        raise PoolError(
            f"this process was forked in the middle of a transaction or query on {path}, and "
            "SQLite would wait here for its locks for ever. Fork between transactions, or use "
            "multiprocessing's spawn method"
        )
    _connections.add(conn)


def _before() -> None:
    _fork.connections = [conn for conn in _connections if conn.worker.thread.is_alive()]
    # A thread that is inside SQLite would leave its mutexes locked in the child.
    deadline = monotonic() + _PATIENCE
    _fork.paused = [
        conn
        for conn in _fork.connections
        if conn.worker.busy.acquire(timeout=max(deadline - monotonic(), 0))
    ]
    _fork.pipe = os.pipe() if _fork.connections else ()


def _in_parent() -> None:
    if _fork.pipe:
        reading, writing = _fork.pipe
        os.close(writing)
        with selectors.PollSelector() as child:  # it closes its end once it has its locks
            child.register(reading, selectors.EVENT_READ)
            child.select(_PATIENCE)
        os.close(reading)
    for conn in _fork.paused:
        conn.worker.busy.release()
    _fork.connections = _fork.paused = []


def _in_child() -> None:
    for conn in _fork.connections:
        conn.database.waiters.clear()
        if conn not in _fork.paused or conn.may_hold_locks():
            _locked_for_good.add(conn.database.path)
    for path in {conn.database.path for conn in _fork.connections}:
        _claim(path)
    for end in _fork.pipe:
        os.close(end)


def _claim(path: str) -> None:
    import fcntl

    with contextlib.suppress(OSError):  # without WAL, an idle connection holds no lock
        for suffix, start, length in _HELD_WHILE_OPEN:
            # Never closed, as that would drop all of this process's locks on the file.
            descriptor = os.open(path + suffix, os.O_RDONLY)
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, length, start)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
