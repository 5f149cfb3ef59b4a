"""What `Pool.transaction` returns."""

from __future__ import annotations

import re
from asyncio import current_task
from collections.abc import Awaitable, Mapping
from types import TracebackType
from typing import Any, Generic, TypeAlias

from asyncpool.base.connector import Conn, SqlConnector
from asyncpool.base.errors import ConfigError, UncommittedWork
from asyncpool.core.lease import Lease
from asyncpool.sql.commits import report_commit
from asyncpool.sql.write_queue import WriteLease

_ISOLATION_LEVELS = ("read_uncommitted", "read_committed", "repeatable_read", "serializable")

#: A pool's open transactions, oldest first, each with the tasks that may join it. This is not a
#: context variable, because child tasks would inherit that.
OpenTransactions: TypeAlias = "dict[Transaction[Any], tuple[object, ...]]"


class Transaction(Generic[Conn]):
    """What `Pool.transaction` returns: commits if its block ends normally, else rolls back."""

    __slots__ = (
        *("lease", "connector", "readonly", "isolation", "deferrable", "settings"),
        *("handle", "savepoints", "stray_savepoints", "_open"),
    )

    handle: Conn  # set when it begins

    def __init__(
        self,
        lease: Lease[Conn],
        connector: SqlConnector[Conn],
        open_transactions: OpenTransactions,
        readonly: bool | None,
        isolation: str | None,
        deferrable: bool | None,
        settings: Mapping[str, Any] | None,
    ) -> None:
        if settings is not None and not isinstance(settings, Mapping):
            raise ConfigError(f"settings must map names to values; got a {type(settings).__name__}")
        self.lease = lease
        self.connector = connector
        self._open = open_transactions
        self.readonly = readonly
        self.isolation = None if isolation is None else isolation_level(isolation)
        self.deferrable = deferrable
        self.settings = settings
        self.savepoints = 0  # the joined blocks that are open
        # Those that a cancellation may have left behind. No later block may roll back to one.
        self.stray_savepoints = 0

    @property
    def is_on_replica(self) -> bool:
        """Whether it has begun on one of the pool's replicas."""
        return False

    def avoid_replicas(self) -> None:
        """For wrappers: have it begin on the primary."""

    async def begin(self, handle: Conn) -> None:
        """For wrappers: begin on a lease that has been entered already, and gave `handle`."""
        await self._begin()
        self.handle, self._open[self] = handle, (current_task(),)

    def _begin(self) -> Awaitable[None]:
        lease, connector = self.lease, self.connector
        begin = connector.begin_deferrable if self.deferrable else connector.begin
        mode = (bool(self.readonly), self.isolation, self.settings)
        if isinstance(lease, WriteLease):
            return lease.queue.start_writing(lease, begin, *mode)
        return lease.call(begin, *mode)

    def allow_join(self, task: object) -> None:
        """For wrappers: make this the transaction of `task` too."""
        if (tasks := self._open.get(self)) and task not in tasks:
            self._open[self] = (*tasks, task)

    def forbid_join(self) -> None:
        """For wrappers that end the transaction without leaving its block."""
        self._open.pop(self, None)

    async def __aenter__(self) -> Conn:
        handle = await self.lease.__aenter__()
        try:
            await self._begin()
        except BaseException as error:
            await self.lease.__aexit__(type(error), error, None)
            raise
        self.handle, self._open[self] = handle, (current_task(),)
        return handle

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        lease = self.lease
        self._open.pop(self, None)
        # The rollback is left to the pool, where no cancellation or silent network can stop it.
        if kind is None:
            if lease.conn is None:
                raise rolled_back(lease)
            try:
                await lease.call(self.connector.commit)
            except BaseException as failure:
                await lease.__aexit__(type(failure), failure, None)
                raise
            if not self.readonly:
                report_commit()
        await lease.__aexit__(kind, error, traceback)


def rolled_back(lease: Lease[Any]) -> UncommittedWork:
    """The error for a block that ends normally after its lease."""
    why = lease.revoked_for or "its connection was released inside the block"
    return UncommittedWork(f"the transaction was rolled back: {why}")


def isolation_level(isolation: str) -> str:
    """The one spelling of a level, such as `repeatable_read`."""
    level = re.sub(r"[\s-]+", "_", str(isolation).strip().lower())
    if level not in _ISOLATION_LEVELS:
        raise ConfigError(f"isolation must be one of {_ISOLATION_LEVELS}; got {isolation!r}")
    return level
