"""What `Pool.transaction` returns."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Generic

from asyncpool.base.connector import Conn, SqlConnector
from asyncpool.base.errors import ConfigError, UncommittedWork
from asyncpool.core.lease import Lease
from asyncpool.sql.write_queue import WriteLease

_ISOLATION_LEVELS = ("read_uncommitted", "read_committed", "repeatable_read", "serializable")

#: For wrappers: called when `Pool.transaction`, `execute` or `executemany` has committed a write.
on_commit: ContextVar[Callable[[], object] | None] = ContextVar("asyncpool.on_commit", default=None)


def report_commit() -> None:
    if (callback := on_commit.get()) is not None:
        callback()


class Transaction(Generic[Conn]):
    """What `Pool.transaction` returns: commits if its block ends normally, else rolls back."""

    __slots__ = ("lease", "_connector", "_mode")

    def __init__(
        self,
        lease: Lease[Conn],
        connector: SqlConnector[Conn],
        readonly: bool,
        isolation: str | None,
        settings: Mapping[str, Any] | None,
    ) -> None:
        self.lease = lease
        self._connector = connector
        if settings is not None and not isinstance(settings, Mapping):
            raise ConfigError(f"settings must map names to values; got a {type(settings).__name__}")
        self._mode = (readonly, None if isolation is None else isolation_level(isolation), settings)

    def begin(self) -> Awaitable[None]:
        """For wrappers: begin on a lease that has been entered already."""
        lease = self.lease
        if isinstance(lease, WriteLease):
            return lease.queue.start_writing(lease, self._connector.begin, *self._mode)
        return lease.call(self._connector.begin, *self._mode)

    async def __aenter__(self) -> Conn:
        handle = await self.lease.__aenter__()
        try:
            await self.begin()
        except BaseException as error:
            await self.lease.__aexit__(type(error), error, None)
            raise
        return handle

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        lease = self.lease
        # The rollback is left to the pool, where no cancellation or silent network can stop it.
        if kind is None:
            if lease.conn is None:
                why = lease.revoked_for or "its connection was released inside the block"
                raise UncommittedWork(f"the transaction was rolled back: {why}")
            try:
                await lease.call(self._connector.commit)
            except BaseException as failure:
                await lease.__aexit__(type(failure), failure, None)
                raise
            if not self._mode[0]:
                report_commit()
        await lease.__aexit__(kind, error, traceback)


def isolation_level(isolation: str) -> str:
    """The one spelling of a level, such as `repeatable_read`."""
    level = re.sub(r"[\s-]+", "_", str(isolation).strip().lower())
    if level not in _ISOLATION_LEVELS:
        raise ConfigError(f"isolation must be one of {_ISOLATION_LEVELS}; got {isolation!r}")
    return level
