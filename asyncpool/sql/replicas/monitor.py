"""The connection on which one server is asked for its place in the write-ahead log.

It is outside the server's pool. Borrowers therefore cannot hold up the question, and a server
that has gone silent can be told from one whose connections are all busy with slow statements.
Only if the server has no room for it is a connection borrowed for each question.
"""

from __future__ import annotations

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from sys import _getframe
from typing import Any, cast

from asyncpool.base.clock import NEVER
from asyncpool.core.bag.entry import Entry
from asyncpool.core.engine import Engine
from asyncpool.core.job import Job
from asyncpool.core.lease import Lease
from asyncpool.core.state import ask
from asyncpool.drivers.postgres.connector import PostgresConnector
from asyncpool.drivers.postgres.replication import WalStatus, is_server_full

# A server counts as silent after ten of its usual round trips, within these limits.
_SILENT_AFTER, _SILENT_AFTER_AT_MOST = 0.3, 5.0
# Reads stop waiting for an answer after four of its usual round trips, or this if it is more.
_LATE_AFTER = 0.05
_RETRY_AFTER = 0.25
_BORROW_FOR = 60.0  # after the server was found to be full


class Monitor(ABC):
    """Asks one question at a time, which all who want one share."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.state = engine, engine.state
        self.connector = cast("PostgresConnector[Any, Any]", engine.state.connector)
        self.conn: Any = None
        self._is_prepared = False
        self._lease: Lease[Any] | None = None  # if `conn` is borrowed
        self._borrows_until = -NEVER
        self.status: WalStatus | None = None  # the last answer, until `disconnect`
        self.asked_at = -NEVER  # when the last question was sent
        self._late_at = NEVER
        self._round_trip = 0.0  # a moving average
        self.late_after = _LATE_AFTER
        self.failures = 0  # since the last answer
        self.failed_at = -NEVER
        self._job: Job | None = None
        self._is_wanted = self._is_stopped = False
        self._generation = 0  # the pool's, when `conn` was opened
        # The server that each of the pool's own connections leads to.
        self._servers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._server_names: set[str] = set()  # its values, and maybe some that it had

    @abstractmethod
    async def update(self) -> None:
        """Ask on `conn`, and take note of the answer. What this raises goes to `failed`."""

    @abstractmethod
    def updated(self) -> None:
        """Act on the answer."""

    @abstractmethod
    def failed(self, error: BaseException) -> None:
        """Act on a connect or a question that failed."""

    @abstractmethod
    def connected(self, status: WalStatus) -> None:
        """Take note of where a new connection of the pool leads, or raise to refuse it."""

    @property
    def is_asking(self) -> bool:
        return self._job is not None

    def is_answering(self, now: float) -> bool:
        """Whether an answer can be expected soon enough for a read to wait for it."""
        return self.status is not None and now < self._late_at

    @property
    def silent_after(self) -> float:
        return min(max(10 * self._round_trip, _SILENT_AFTER), _SILENT_AFTER_AT_MOST)

    def start(self) -> None:
        self.connector.check_new_connection = self._check_new_connection
        self.connector.make_room = self._make_room
        self.ask()

    def stop(self) -> None:
        self._is_stopped = True
        self.disconnect()

    def ask(self) -> None:
        """Have a question sent after this moment, unless the server has only just failed."""
        self._is_wanted = True
        state = self.state
        if self._is_stopped or state.stopping:
            return
        error = state.connect_error
        if self._borrows_until > -NEVER and error is not None and not is_server_full(error):
            self._borrows_until = -NEVER  # it may be down, which waiting to borrow would not show
            self.disconnect()
        if self._job is not None:
            return
        if self.conn is not None and self._generation != state.generation:
            self.disconnect()  # the pool is replacing its connections: the server may have moved
        if self.conn is not None:
            self._run("a replication check", self._question(), self.silent_after, self.updated)
        elif state.bag.paused:
            return
        elif state.clock.now() < self._borrows_until:
            self._run("a borrow", self._borrow(), None, self.ask)
        elif self.failures < 2 or state.clock.now() >= self.failed_at + _RETRY_AFTER:
            self._generation, self._borrows_until = state.generation, -NEVER
            limit = state.config.connect_timeout
            limit = limit and limit * self.connector.host_count()
            self._run("connect", self._connect(), limit, self.ask)

    def disconnect(self) -> None:
        """Drop the connection. The next question opens another."""
        job, conn, lease = self._job, self.conn, self._lease
        self._job = self.conn = self._lease = self.status = None
        if not self.state.clock.loop.is_closed():
            if job is not None:
                job.cancel()
            if lease is not None and lease.entry is not None:
                self.engine.lender.interrupt(lease.entry)
        if conn is not None and lease is None:
            with contextlib.suppress(RuntimeError):  # its loop has been closed
                self.connector.abort(conn)

    def _make_room(self) -> bool:
        """The pool's borrowers come first."""
        now = self.state.clock.now()
        if now < self._borrows_until:
            return False
        self._borrows_until = now + _BORROW_FOR
        self.disconnect()
        self.ask()
        return True

    def open_entries(self) -> list[Entry]:
        """The pool's connections that have not been seen to close."""
        entries, is_closed = self.state.bag.entries.values(), self.connector.is_closed
        return [each for each in entries if each.conn is not None and not ask(is_closed, each.conn)]

    def entries_elsewhere(self, status: WalStatus) -> list[Entry]:
        """The pool's open connections to other servers, of which `status` says nothing."""
        servers, server = self._servers, status.server
        if self._server_names <= {server}:
            return []
        self._server_names = set(servers.values())
        return [each for each in self.open_entries() if servers.get(each.conn, server) != server]

    async def _check_new_connection(self, conn: Any) -> None:
        if self.connector.shares_sessions(conn):
            return  # each of its transactions may run anywhere
        try:
            status = await self.check(conn)
        except Exception as error:
            if getattr(error, "sqlstate", None) is None or self.connector.is_closed(conn):
                raise
            return  # the server refuses the question, which `update` reports
        self._servers[conn] = status.server
        self._server_names.add(status.server)
        self.connected(status)

    async def check(self, conn: Any) -> WalStatus:
        """Ask on one of the pool's own connections."""
        return await self.connector.wal_status(conn)

    def wal_status(self, primary: WalStatus | None = None) -> Awaitable[WalStatus]:
        """Ask on `conn`."""
        return self.connector.wal_status(self.conn, primary, self._is_prepared)

    async def _connect(self) -> None:
        job = self._job
        conn = await self.connector.connect(**await self.state.config.connect_arguments())
        if self._job is job:
            self.conn = conn
            self._is_prepared = await self.connector.prepare_wal_status(conn)
        else:  # the attempt was given up, but ignored its cancellation
            self.connector.abort(conn)

    async def _borrow(self) -> None:
        self._late_at = self.state.clock.now() + self.late_after
        lease: Lease[Any] = Lease.new(self.engine.lender, None, "replication check", _getframe())
        await lease.__aenter__()
        self.conn, self._lease, self._is_prepared = lease.conn, lease, False
        self._generation = self.state.generation

    async def _question(self) -> None:
        self._is_wanted, self.asked_at = False, self.state.clock.now()
        self._late_at = self.asked_at + self.late_after
        await self.update()
        if self._lease is not None:
            self._lease.end()
            self.conn = self._lease = None
        self._round_trip += (self.state.clock.now() - self.asked_at - self._round_trip) / 4
        self.late_after = max(4 * self._round_trip, _LATE_AFTER)
        self.failures, self._late_at = 0, NEVER

    def _run(
        self,
        what: str,
        work: Coroutine[Any, Any, None],
        limit: float | None,
        then: Callable[[], None],
    ) -> None:
        state = self.state

        def finish(error: BaseException | None) -> None:
            self._job = None
            if state.stopping:
                return
            if error is None:
                then()
            else:
                self._fail(error)
            if self._is_wanted:
                self.ask()

        self._job = Job(state.clock, state.tasks, what, work, limit, finish, None)

    def _fail(self, error: BaseException) -> None:
        if self.conn is not None:
            self._is_wanted = True  # it may be this connection alone
            if isinstance(error, TimeoutError):  # allow twice as long, in case it is only slow
                self._round_trip = self.silent_after / 5
        self._borrows_until = -NEVER
        self.disconnect()
        self.failures += 1
        self.failed_at = self.state.clock.now()
        self.failed(error)
