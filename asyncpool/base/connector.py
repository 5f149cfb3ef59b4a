"""What a pool needs from a driver."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from asyncpool.base.batch import FetchMethod, ReadBatch
from asyncpool.base.config import Config
from asyncpool.base.errors import ConfigError, ConnectionReleased, PoolError
from asyncpool.base.group_commit import GroupCommit
from asyncpool.base.handle import Dependent, Handle, Proxies
from asyncpool.base.stalls import StallProbe

Conn = TypeVar("Conn")
_Conn_contra = TypeVar("_Conn_contra", contravariant=True)

_CLOSE_POLL = 0.05


class Fault(Enum):
    """What an error says about the connection that raised it."""

    NONE = auto()  # an ordinary error
    SUSPECT = auto()  # the server may have changed: ping every connection before lending it
    INTERRUPTED = auto()  # left in mid-exchange: close this one
    DEAD = auto()  # close this one and check its siblings
    FAILOVER = auto()  # the server is no longer the right one: replace them all


def _do_nothing() -> None:
    """Stands in for a callback until a pool has set it."""


class Connector(ABC, Generic[Conn]):
    """Makes and looks after one kind of connection. Only `connect` and `close` are required.

    The pool runs each async method in a task of its own, under a deadline. Synchronous methods
    must not block.
    """

    #: Builds the handles. By default, async iterators and async context managers that are taken
    #: from a handle die with it.
    proxies: ClassVar[Proxies] = Proxies(
        Handle, {AsyncIterable: Dependent, AbstractAsyncContextManager: Dependent}
    )
    #: What a released handle raises.
    released_error: ClassVar[type[ConnectionReleased]] = ConnectionReleased
    #: Pool options that came with the address, such as `?max_size=5`. Keywords override them.
    pool_options: Mapping[str, Any] = MappingProxyType({})
    #: Whether `pool_closed` loses data, as in memory. A `PoolGroup` never forgets such a pool.
    holds_data = False
    #: Lets the pool ask the server about a call that gets no answer. See `stall_timeout`.
    stall_probe: StallProbe[Any] | None = None
    #: Set by the pool. Call it when a connection closes, to have `is_closed` asked at once.
    on_disconnect: Callable[[], None] = staticmethod(_do_nothing)

    @abstractmethod
    async def connect(self) -> Conn:
        """Open a connection. The pool's `connect_args`, if any, arrive as keywords."""

    @abstractmethod
    async def close(self, conn: Conn) -> None:
        """Close a connection politely. If this fails or takes too long, `abort` follows."""

    def abort(self, conn: Conn) -> None:
        """Drop a connection at once. Without an override, the pool uses `close` throughout."""

    async def ping(self, conn: Conn) -> None:
        """Raise if the connection does not work."""

    def needs_ping(self, conn: Conn) -> bool:
        """Tell, without waiting, whether an idle connection shows signs of having died."""
        return False

    def is_closed(self, conn: Conn) -> bool:
        """Tell, without waiting or reading, whether a connection, lent or not, has been closed."""
        return False

    async def set_baseline(self, conn: Conn) -> None:
        """Note the state of a new connection, after `init`, as what `reset` returns to."""

    def try_reset(self, conn: Conn, whole_session: bool) -> bool | asyncio.Future[None]:
        """Make a returned connection fit to lend without waiting, and say whether that worked.

        If it did not, `rollback` is awaited, and then `reset` if `whole_session` is true. A
        connector that has begun the work returns a future instead, which the pool may cancel.
        """
        kind = type(self)
        return kind.rollback is Connector.rollback and (
            kind.reset is Connector.reset or not whole_session
        )

    def flush(self, conn: Conn) -> None:
        """Send now, on an idle connection, any reset that `try_reset` left for later."""

    async def rollback(self, conn: Conn) -> None:
        """Settle any cancelled operation, and end any open transaction."""

    def should_replace(self, conn: Conn) -> bool:
        """Tell, after `rollback`, whether a new connection would serve better than a reset."""
        return False

    async def reset(self, conn: Conn) -> None:
        """Undo whatever else the borrower did to the session."""

    def in_transaction(self, conn: Conn) -> bool:
        """Tell, without waiting, whether a transaction is or may be open."""
        return False

    async def has_uncommitted_writes(self, conn: Conn) -> bool:
        """Tell whether rolling back the open transaction would lose work."""
        return True

    def classify(self, conn: Conn, error: BaseException) -> Fault:
        """Say what an error from a borrower's call, a ping or a reset means for `conn`."""
        # The reply to an abandoned request would otherwise go to the next borrower.
        if isinstance(error, asyncio.CancelledError | TimeoutError):
            return Fault.INTERRUPTED
        return Fault.DEAD if isinstance(error, OSError | EOFError) else Fault.NONE

    def configure(self, config: Config) -> None:
        """Take the pool's options, at creation and at each change, or raise `ConfigError`."""
        for option in ("settings", "ping_query", "pgbouncer"):
            if getattr(config, option):
                raise ConfigError(f"{type(self).__name__} does not support {option}")

    def host_count(self) -> int:
        """How many hosts one `connect` may try. Each has `connect_timeout` to itself."""
        return 1

    def pool_closed(self) -> None:
        """Let go of anything that was kept for the pool as a whole. It may be opened again."""


class WriteLockNeeded(Exception):
    """A statement of the `fetch` family turned out to write. It has had no effect."""


class WriteLock(Protocol[_Conn_contra]):
    """The lock of a database that allows one writer at a time.

    The pool's writers queue for it before they borrow. Writers outside that queue can hold it too.
    """

    def is_known_to_write(self, sql: str, /) -> bool | None:
        """Tell whether `sql` is sure to write, as when it has raised `WriteLockNeeded`."""

    def raise_if_held_by(self, conn: _Conn_contra, /) -> None:
        """Raise if `conn`, which the task that wants to write has borrowed, holds the lock."""

    def set_deadline_check(
        self, conn: _Conn_contra, check: Callable[[BaseException], None] | None, /
    ) -> None:
        """Have `conn`, which is first in the queue, wait for the lock until `check` raises."""


class SqlConnector(Connector[Conn]):
    """A connector that also serves `Pool.transaction` and the `Pool.fetch` family.

    The methods added here run in the borrower's task. Each of the statement methods commits its
    own work, and takes the driver's own placeholders.
    """

    #: Set if the database allows one writer at a time.
    write_lock: WriteLock[Any] | None = None
    #: Set if the writers that queue for that lock can share a commit.
    group_commit: GroupCommit | None = None

    config: Config

    def configure(self, config: Config) -> None:
        if hasattr(self, "config") and self.config.name != config.name:
            raise ConfigError(f"this connector serves {self.config.name}; give each pool its own")
        self.config = config

    @abstractmethod
    async def begin(
        self, conn: Conn, readonly: bool, isolation: str | None, settings: Mapping[str, Any] | None
    ) -> None:
        """Start a transaction. `isolation` is spelled like "repeatable_read"."""

    async def begin_deferrable(
        self, conn: Conn, readonly: bool, isolation: str | None, settings: Mapping[str, Any] | None
    ) -> None:
        """`begin`, for `deferrable=True`."""
        raise ConfigError(f"{type(self).__name__} does not support deferrable")

    @abstractmethod
    async def commit(self, conn: Conn) -> None:
        """Commit, or raise `UncommittedWork` if the server has already given up on the work."""

    def watch_commits(self, conn: Conn) -> Callable[[], bool]:
        """Returns a function that ends the watch, and tells if anything may have committed."""
        return lambda: False

    async def execute_in_transaction(self, conn: Conn, sql: str) -> None:
        """Run a statement, such as SAVEPOINT, and leave the transaction open."""
        raise PoolError(f"{type(self).__name__} has no savepoints, which join=True needs")

    @abstractmethod
    async def execute(self, conn: Conn, sql: str, args: Sequence[Any]) -> Any:
        """Run a statement, and return the driver's status or row count."""

    @abstractmethod
    async def executemany(self, conn: Conn, sql: str, rows: Iterable[Any]) -> None:
        """Run a statement for each row of arguments: all of them, or none."""

    @abstractmethod
    async def fetch(self, conn: Conn, sql: str, args: Sequence[Any]) -> list[Any]:
        """Return all rows."""

    @abstractmethod
    async def fetchrow(self, conn: Conn, sql: str, args: Sequence[Any]) -> Any:
        """Return the first row, or None."""

    @abstractmethod
    async def fetchval(self, conn: Conn, sql: str, args: Sequence[Any]) -> Any:
        """Return the first column of the first row, or None."""

    async def read(
        self,
        conn: Conn,
        method: FetchMethod,
        sql: str,
        args: Sequence[Any],
        settings: Mapping[str, Any] | None,
    ) -> Any:
        """Do as `method` does, but with the server refusing writes, and `settings` in force.

        Nothing that the statement did may outlast the lease, whatever the pool's `reset` is.
        """
        await self.begin(conn, True, None, settings)
        result = await getattr(self, method)(conn, sql, args)
        if self.in_transaction(conn):
            await self.rollback(conn)
        return result

    def new_batch(self, conn: Conn) -> ReadBatch | None:
        """Start a batch of reads on a connection that has just been lent, if it can take one."""
        return None


class LockConnector(SqlConnector[Conn]):
    """A connector that also serves `Pool.lock`. The methods added here run in the pool's tasks."""

    def require_own_session(self, feature: str, conn: Conn | None) -> None:
        """Raise `ConfigError` if `conn`, or any connection, cannot keep a session to itself."""

    async def heartbeat(self, conn: Conn) -> None:
        """`ping`, for a connection that never writes and so must find a failover by itself."""
        await self.ping(conn)

    async def wait_until_closed(self, conn: Conn) -> None:
        """Return or raise once an idle connection has closed. Cancelling this does no harm."""
        while not self.is_closed(conn):
            await asyncio.sleep(_CLOSE_POLL)

    @abstractmethod
    async def prepare_for_locks(
        self, conn: Conn, timeout: float
    ) -> Callable[[Conn], Awaitable[object]]:
        """Set up a session that the pool gives up on after `timeout` seconds of silence.

        Returns a function that, given another connection, has the server end this session.
        """

    @abstractmethod
    async def try_lock(self, conn: Conn, key: int) -> bool:
        """Take the session's lock for a signed 64-bit key, unless another session has it."""

    @abstractmethod
    async def unlock(self, conn: Conn, key: int) -> None:
        """Give up the lock for `key`, if the session has it."""


class ListenConnector(LockConnector[Conn]):
    """A connector that also serves `Pool.listen`."""

    @abstractmethod
    async def listen(
        self, conn: Conn, channel: str, deliver: Callable[[str, str], None]
    ) -> Callable[[Conn], Awaitable[object]]:
        """Have `deliver(channel, payload)` called. Returns the function that stops that."""
