"""`Pool.transaction(readonly=True)` on a pool with replicas."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any, Self

from asyncpool.base.connector import Conn
from asyncpool.core.engine import Engine
from asyncpool.core.lease import Lease
from asyncpool.sql.join import JoiningTransaction
from asyncpool.sql.replicas.replica import Replica, ReplicaChanged
from asyncpool.sql.replicas.router import Router
from asyncpool.sql.transaction import Transaction


class RoutedTransaction(JoiningTransaction[Conn]):
    """Chooses its server as it begins. Its `lease` and `connector` are then that server's."""

    __slots__ = ("_router", "_max_lag", "_joins", "_asked_at", "_replica", "_needs_primary")

    def routed_by(self, router: Router, max_lag: float, join: bool) -> Self:
        self._router, self._max_lag, self._joins = router, max_lag, join
        self._replica: Replica | None = None
        self._needs_primary = self.isolation == "serializable"  # which a standby refuses
        return self

    def avoid_replicas(self) -> None:
        self._needs_primary = True

    @property
    def is_on_replica(self) -> bool:
        return self._replica is not None

    def find_outer(self) -> Transaction[Conn] | None:
        return super().find_outer() if self._joins else None

    async def __aenter__(self) -> Conn:
        if self.lease.task is not None or self.find_outer() is not None:
            return await super().__aenter__()
        router = self._router
        router.primary.engine.require_open()
        self._outer, self._asked_at = None, router.now()
        max_lag, avoided = (0, router.replicas) if self._needs_primary else (self._max_lag, [])
        handle: Conn = await router.run(self._begin_on, self.lease, max_lag, avoided)
        return handle

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None or self._replica is None or self.lease.conn is None:
            return await super().__aexit__(kind, error, traceback)
        # A standby has nothing to commit, so its loss after the last statement is no failure.
        lease = self.lease
        self.forbid_join()
        try:
            async with asyncio.timeout(self._replica.silent_after) as deadline:
                await lease.call(self.connector.commit)
        except Exception:
            if not (lease.is_broken or deadline.expired()):
                raise
        finally:
            lease.end()

    async def _begin_on(self, replica: Replica | None, asked: Lease[Conn]) -> Conn:
        server = replica or self._router.primary
        self.lease = lease = self._lease_from(server.engine, asked)
        self.connector, self._replica = server.connector, replica
        try:
            handle = await lease.__aenter__()
            # BEGIN alone shows nothing, as it waits for the first statement. A pooler keeps to one
            # server only inside the transaction.
            if replica is None:
                if self._max_lag and not server.is_answering(self._router.now()):
                    await lease.call(self.connector.ping)  # until which a replica may take over
            elif not replica.is_pooled:
                await self._check(replica, self.connector.ping)
            await self.begin(handle)
            if replica is not None and replica.is_pooled:
                await self._check(replica, replica.check)
            if replica is not None and lease.task not in replica.visits:
                raise ReplicaChanged  # it has just been called away
        except BaseException as error:
            self.forbid_join()
            lease.end()
            if replica is not None and lease.is_broken and isinstance(error, Exception):
                raise ReplicaChanged from error
            raise
        return handle

    def _lease_from(self, engine: Engine, asked: Lease[Conn]) -> Lease[Conn]:
        spent = self._router.now() - self._asked_at
        return asked.copy_for(engine.lender, asked.timeout and max(asked.timeout - spent, 0))

    async def _check(self, replica: Replica, check: Callable[[Any], Awaitable[object]]) -> None:
        """Once the block has begun, it cannot move."""
        try:
            async with asyncio.timeout(replica.silent_after):
                await self.lease.call(check)
        except TimeoutError:
            raise ReplicaChanged from None
