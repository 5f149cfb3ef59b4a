"""One pool's reads."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, cast

from asyncpool.base.clock import after
from asyncpool.base.connector import SqlConnector
from asyncpool.core.engine import Engine
from asyncpool.core.lease import Lease
from asyncpool.drivers.conflicts import is_corruption, is_recovery_conflict
from asyncpool.sql.reader import Read, ReadLost
from asyncpool.sql.sharing import Sharing

_NO_BATCHES = SqlConnector.new_batch


class Reads:
    """Runs reads on the connections of one pool."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._state = engine.state
        self._connector = cast("SqlConnector[Any]", engine.state.connector)
        self._run: Callable[[Read], Awaitable[Any]] = self._on_lease
        if getattr(type(self._connector), "new_batch", _NO_BATCHES) is not _NO_BATCHES:
            self._run = Sharing(self._state, self, self._connector).run

    def now(self) -> float:
        return self._state.clock.now()

    def attempt(self, read: Read) -> Awaitable[Any]:
        if read.deadline is None:
            self._engine.require_open()
            read.deadline = after(self._state.clock.now(), self._state.config.acquire_timeout)
        return self._run(read)

    def new_lease(self, read: Read) -> Lease[Any]:
        state = self._state
        kind = Lease if state.config.setup is None else _LeaseWithSetup
        return kind.new(self._engine.lender, read.time_left(state.clock.now()), None, read.caller)

    async def _on_lease(self, read: Read) -> Any:
        lease = self.new_lease(read)
        await lease.__aenter__()
        return await self.run_on(lease, read)

    async def run_on(
        self, lease: Lease[Any], read: Read, operation: Callable[[], Awaitable[Any]] | None = None
    ) -> Any:
        """Run `read`, or `operation` in its place, and end the lease."""
        try:
            if operation is not None:
                return await lease.track(operation())
            return await lease.call(
                self._connector.read, read.method, read.sql, read.args, read.settings
            )
        except BaseException as error:
            await lease.__aexit__(type(error), error, None)  # which waits for the rollback
            is_lost = lease.is_broken and not is_corruption(error)
            if isinstance(error, Exception) and (is_lost or is_recovery_conflict(error)):
                raise ReadLost(error) from None
            raise
        finally:
            lease.end()


class _LeaseWithSetup(Lease[Any]):
    """The `setup` hook may be the first to find that the connection has died."""

    __slots__ = ()

    async def __aenter__(self) -> Any:
        try:
            return await super().__aenter__()
        except Exception as error:
            if self.is_broken:
                raise ReadLost(error) from None
            raise
