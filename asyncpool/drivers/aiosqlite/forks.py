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

from asyncpool.base.errors import PoolError
from asyncpool.drivers.aiosqlite.runner import Peers
from asyncpool.drivers.aiosqlite.worker import Worker

# What every open WAL connection locks for reading, as SQLite's file format lays down.
_HELD_WHILE_OPEN = (("-shm", 128, 1), ("", 0x40000002, 510))
# A fork blocks the loop, and on uvloop every subprocess is one. So it waits for a job only until
# the job is this many seconds old.
_SHORT_JOB = 0.1
_CHILD_START_TIMEOUT = 1.0

_workers: weakref.WeakKeyDictionary[Worker, tuple[str, Peers]] = weakref.WeakKeyDictionary()
_unusable_paths: set[str] = set()


class _Fork(threading.local):
    workers: list[Worker]
    paused: list[Worker]
    pipe: tuple[int, ...] = ()


_fork = _Fork()


def start_worker(path: str, peers: Peers) -> Worker:
    """Start a connection's thread, which a fork will take into account."""
    if path in _unusable_paths:
        raise PoolError(
            f"this process was forked in the middle of a transaction or query on {path}, and "
            "SQLite would wait here for its locks for ever. Fork between transactions, or use "
            "multiprocessing's spawn method"
        )
    worker = Worker()
    _workers[worker] = (path, peers)
    return worker


def _before() -> None:
    # A thread that is inside SQLite would leave its mutexes locked in the child.
    _fork.workers = [worker for worker in _workers if worker.thread.is_alive()]
    _fork.paused, now = [], monotonic()
    for worker in _fork.workers:
        seconds = min(worker.busy_since, now) + _SHORT_JOB - monotonic()
        if worker.busy.acquire(timeout=max(seconds, 0)):
            _fork.paused.append(worker)
    _fork.pipe = os.pipe() if _fork.workers else ()


def _in_parent() -> None:
    if _fork.pipe:
        reading, writing = _fork.pipe
        os.close(writing)
        with selectors.PollSelector() as child:  # it closes its end once it has its locks
            child.register(reading, selectors.EVENT_READ)
            child.select(_CHILD_START_TIMEOUT)
        os.close(reading)
    for worker in _fork.paused:
        worker.busy.release()
    _fork.workers = _fork.paused = []


def _in_child() -> None:
    for worker in _fork.workers:
        path, peers = _workers[worker]
        peers.waiters.clear()
        state = worker.statements
        if worker not in _fork.paused or (state and (state.is_open or state.half_read)):
            _unusable_paths.add(path)
    for path in {_workers[worker][0] for worker in _fork.workers}:
        _claim(path)
    for end in _fork.pipe:
        os.close(end)


def _claim(path: str) -> None:
    import fcntl

    path = os.path.realpath(path)
    with contextlib.suppress(OSError):  # without WAL, an idle connection holds no lock
        for suffix, start, length in _HELD_WHILE_OPEN:
            # Never closed, as that would drop all of this process's locks on the file.
            descriptor = os.open(path + suffix, os.O_RDONLY)
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, length, start)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
