"""The leases that a web request holds, one on each pool, whichever framework serves it."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from dataclasses import dataclass
from sys import _getframe
from types import FrameType
from typing import Any, ClassVar, Generic, cast

from asyncpool import (
    ConfigError,
    ConnectionReleased,
    Lease,
    Pool,
    SqlConnector,
    Transaction,
    UncommittedWork,
)
from asyncpool.base.config import POOL_DEFAULT, Seconds
from asyncpool.base.connector import Conn
from asyncpool.base.parsing import parse_max_lag
from asyncpool.sql.commits import on_commit
from asyncpool.sql.transaction import isolation_level
from asyncpool.sql.write_queue import WriteLease

#: A response with this status or a higher one tells the client that its request failed.
FIRST_ERROR_STATUS = 400
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})


@dataclass(frozen=True, slots=True)
class Mode:
    """The options of a request's transaction."""

    readonly: bool
    isolation: str | None
    settings: Any  # a mapping, None, or the framework's way to get one later
    max_lag: float = 0

    @classmethod
    def of(
        cls, readonly: bool, isolation: str | None, settings: object, max_lag: Seconds = 0
    ) -> Mode:
        level = None if isolation is None else isolation_level(isolation)
        lag = 0 if max_lag == 0 else parse_max_lag(max_lag, readonly)
        return cls(bool(readonly), level, settings, lag)

    def joined(self, other: Mode, label: object) -> Mode:
        """The mode that satisfies both. An option that one leaves out is the other's to choose."""
        for option in ("readonly", "isolation", "settings"):
            mine, theirs = getattr(self, option), getattr(other, option)
            if mine is not None and theirs is not None and mine != theirs:
                raise ConfigError(
                    f"{label} asks for transactions that differ in `{option}`, but a request has "
                    "one transaction on each pool. Make them agree, or ask for connection(), "
                    "which joins any transaction"
                )
        settings = other.settings if self.settings is None else self.settings
        max_lag = min(self.max_lag, other.max_lag)
        return Mode(self.readonly, self.isolation or other.isolation, settings, max_lag)

    def transaction(self, pool: Pool[Conn]) -> Transaction[Conn]:
        return pool.transaction(
            readonly=self.readonly,
            isolation=self.isolation,
            settings=self.settings,
            max_lag=self.max_lag,
        )


class RequestLease(Generic[Conn]):
    """A lease whose transaction, if it has one, may begin later than it does."""

    __slots__ = ("pool", "mode", "lease", "block", "conn")

    lease: Lease[Conn]
    block: Lease[Conn] | Transaction[Conn]  # entering it borrows, and leaving it ends the lease
    conn: Conn

    def __init__(self, pool: Pool[Conn], mode: Mode | None, will_write: bool = False) -> None:
        """With `will_write`, queue as a writer now, for a transaction that `join` will begin."""
        self.pool = pool
        self.mode = mode
        if mode is not None:
            self.block = mode.transaction(pool)
            self.lease = self.block.lease
        else:
            lease = pool.new_lease(POOL_DEFAULT, None, _getframe(1), writes=will_write)
            self.block = self.lease = lease

    @property
    def is_on_replica(self) -> bool:
        return isinstance(self.block, Transaction) and self.block.is_on_replica

    def follow_transaction(self) -> None:
        """Once `block` has been entered: a read-only transaction may have chosen a replica."""
        if isinstance(self.block, Transaction):
            self.lease = self.block.lease

    @property
    def _connector(self) -> SqlConnector[Conn]:
        return cast("SqlConnector[Conn]", self.pool.connector)

    def may_have_committed(self) -> bool:
        """Whether it was used outside the request's transaction, or has ended that by itself."""
        if self.mode is None:
            return self.lease.used
        conn = self.lease.conn
        return conn is not None and not self._connector.in_transaction(conn)

    async def join(self, mode: Mode) -> None:
        """Begin the transaction, or check that the one which has begun satisfies `mode`."""
        if self.mode is None:
            transaction = mode.transaction(self.pool)
            transaction.lease, self.block, self.mode = self.lease, transaction, mode
            try:
                await self.lease.call(self._end_implicit_transaction)
                await transaction.begin(self.conn)
            except BaseException:
                self.lease.release()  # or the request could carry on, outside any transaction
                raise
        elif self.mode.joined(mode, self.lease.label) != self.mode:
            raise ConfigError(
                f"the transaction of {self.lease.label} has already begun without these options. "
                "Give `isolation`, `settings` and the least `max_lag` in the first transaction() "
                "call"
            )

    async def _end_implicit_transaction(self, conn: Conn) -> None:
        if not self._connector.in_transaction(conn):
            return
        # A DB-API driver opens a transaction unasked. On any other, the request opened it.
        if not hasattr(conn, "commit"):
            raise UncommittedWork(
                f"{self.lease.label} has left a transaction of its own open on the request's "
                "connection. Commit it before the request's transaction begins"
            )
        await self._connector.commit(conn)

    async def commit_and_keep(self) -> None:
        """Commit, and keep the connection for reading."""
        if self.mode is not None:
            await self.lease.call(self._connector.commit)
        self.forbid_join()
        self.block, self.mode = self.lease, None
        if isinstance(self.lease, WriteLease):
            self.lease.stop_writing()

    def allow_join(self, task: object) -> None:
        """Have `pool.transaction(join=True)` in `task` join the request's transaction."""
        if isinstance(self.block, Transaction):
            self.block.allow_join(task)

    def forbid_join(self) -> None:
        """For when the transaction ends other than by `end`."""
        if isinstance(self.block, Transaction):
            self.block.forbid_join()

    def end(self, error: type[BaseException] | None) -> Awaitable[None]:
        """Commit, or roll back if there was an error, and release."""
        return self.block.__aexit__(error, None, None)


class Commits:
    """Whether a request has committed, after which its client must not be told to retry.

    It is apart from the request, which every timer that copies the context would keep alive.
    """

    happened = False

    def note(self) -> None:
        self.happened = True


class RequestLeases(ABC):
    """All the leases of one request. It is also their label, such as "POST /orders/{id}"."""

    #: Ends the error for a connection that is used after the response has started.
    advice: ClassVar[str]

    __slots__ = ("method", "commits", "held", "has_ended", "commit_error", "_lock", "_task")

    def __init__(self, method: str, commits: Commits) -> None:
        self.method = method
        self.commits = commits
        self.has_ended = False
        self.commit_error: BaseException | None = None
        self.held: dict[Pool[Any], RequestLease[Any]] = {}
        self._task = asyncio.current_task()
        self._lock = asyncio.Lock()  # a handler's child tasks may ask together
        if method not in _SAFE_METHODS:
            on_commit.set(commits.note)  # for the rest of the request's task

    @abstractmethod
    def route(self) -> str:
        """The path, with placeholders for what the client chose."""

    def __str__(self) -> str:
        return f"{self.method} {self.route()}"

    async def get(
        self,
        pool: Pool[Conn],
        mode: Mode | None,
        caller: FrameType | None,
        will_write: bool = False,
    ) -> Conn:
        """The request's connection from `pool`, in a transaction if there is a `mode`."""
        await self._lock.acquire()
        try:
            held: RequestLease[Conn] | None = self.held.get(pool)
            if held is None and not self.has_ended:
                held = RequestLease(pool, mode, will_write)
                held.lease.label, held.lease.advice = self, self.advice
                if caller is not None:
                    held.lease.borrowed_by(caller)
                held.conn = await held.block.__aenter__()
                if mode is not None and mode.readonly:
                    held.follow_transaction()
                if self.has_ended:  # a child task waited for longer than its request lasted
                    held.forbid_join()
                    held.lease.release()
                else:
                    self.held[pool] = held
            if held is None or self.has_ended:
                raise ConnectionReleased(f"{self} can no longer borrow. {self.advice}")
            if mode is not None and mode is not held.mode:
                self._note_own_commits(held)
                await held.join(mode)
            if held.mode is not None and (task := asyncio.current_task()) is not self._task:
                held.allow_join(self._task)
                held.allow_join(task)  # a child that has asked for this very connection
            return held.conn
        finally:
            self._lock.release()

    async def commit(self, keep: Pool[Any] | None = None) -> None:
        """Commit, the last borrowed first, and release all but the lease on `keep`.

        Once this has failed it always fails, so that no success follows.
        """
        self.has_ended = True
        if self.commit_error is not None:
            raise self.commit_error
        try:
            for held in reversed([*self.held.values()]):
                mode = held.mode
                await (held.commit_and_keep() if held.pool is keep else held.end(None))
                if mode is not None and not mode.readonly:
                    self.commits.note()
                elif mode is None:
                    self._note_own_commits(held)
        except BaseException as error:
            self.commit_error = error
            self.release()
            raise
        self.held.clear()

    async def roll_back(self) -> None:
        """`release`, with a short wait for the rollbacks."""
        self.has_ended = True
        try:
            for held in [*self.held.values()]:
                self._note_own_commits(held)
                await held.end(Exception)
        finally:
            self.release()

    def release(self) -> None:
        """Give back whatever is still held, for the pool to roll back."""
        self.has_ended = True
        while self.held:
            held = self.held.popitem()[1]
            held.forbid_join()
            held.lease.end()
            self._note_own_commits(held)

    def _note_own_commits(self, held: RequestLease[Any]) -> None:
        if self.method not in _SAFE_METHODS and held.may_have_committed():
            self.commits.note()

    def note_possible_commit(self) -> None:
        """For work outside the request's transaction. HTTP lets a client repeat a GET anyway."""
        if self.method not in _SAFE_METHODS:
            self.commits.note()
