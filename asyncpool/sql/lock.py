"""`Pool.lock`.

All of a pool's locks are held by one session, which therefore never waits for one: it tries, and
tries again later. A session may take the same lock twice, so a queue here excludes its own blocks.
"""

from __future__ import annotations

import asyncio
import hashlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from types import FrameType
from typing import Any

from asyncpool.base.clock import NEVER
from asyncpool.base.config import Seconds
from asyncpool.base.connector import LockConnector
from asyncpool.base.errors import ConfigError, LockLost, PoolDeadlock
from asyncpool.base.events import describe
from asyncpool.base.parsing import parse_seconds
from asyncpool.core.engine import Engine
from asyncpool.sql.dedicated import Block, DedicatedConnection

# Pauses between tries for a lock that another process has.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


class _Claim(Block):
    """A block that holds a lock, or waits for it."""

    def __init__(self, name: str, timeout: float | None, caller: FrameType) -> None:
        import anyio

        super().__init__(caller)
        self.name = name
        self.timeout = timeout
        self.scope = anyio.CancelScope()
        self.lost_to: Exception | None = None
        self.try_at, self.pause = -NEVER, _FIRST_PAUSE


class Locks(DedicatedConnection[_Claim, LockConnector[Any]]):
    """The locks that one pool's blocks hold or wait for."""

    feature = "lock()"

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._queues: dict[str, dict[_Claim, None]] = {}  # by name; only the first may hold it
        self._held: dict[str, _Claim] = {}  # what the session has or may have, and for whom
        # Given another connection, each of these ends a session on the server.
        self._end_session: Callable[[Any], Awaitable[object]] | None = None
        self._end_lost_session: Callable[[Any], Awaitable[object]] | None = None
        self._went_silent = False

    def __str__(self) -> str:
        waiting = (f"waiting for {name}" for name in self._queues if name not in self._held)
        return f"lock({', '.join([*self._held, *waiting])})"

    @property
    def connector(self) -> LockConnector[Any]:
        connector = self.state.connector
        if not isinstance(connector, LockConnector):
            kind = type(connector).__name__
            raise ConfigError(f"lock() needs PostgreSQL or MySQL; this pool has {kind}")
        return connector

    @asynccontextmanager
    async def lock(self, name: str, timeout: Seconds, caller: FrameType) -> AsyncIterator[None]:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"a lock's name must be text, and not empty; got {name!r}")
        claim = _Claim(name, parse_seconds("timeout", timeout), caller)
        if (first := next(iter(self._queues.get(name, ())), None)) is not None:
            if claim.timeout == 0 and (first.is_ready or first.timeout != 0):
                raise self._timeout_error(claim)
            if first.task is claim.task and claim.timeout is None:
                raise PoolDeadlock(f"this task would wait for the lock {name!r}, which it holds")
        if self._would_deadlock(claim):
            raise self.engine.admission.deadlock_error(
                f"deadlock: the lock {name!r} needs a connection, and all are kept by tasks that "
                "wait for a lock, or by listen(); take the lock first, and borrow inside it"
            )
        self.enter(claim)
        self._queues.setdefault(name, {})[claim] = None
        failure = None
        try:
            await self._wait_for(claim)
            if claim.lost_to is None:
                assert claim.task is not None
                cancellations = claim.task.cancelling()
                # The scope knows its own cancellation by a message, which is lost on the way
                # through a task that others await too. The task's count is what tells.
                try:
                    with claim.scope:
                        yield
                except asyncio.CancelledError:
                    if claim.lost_to is None or claim.task.cancelling() > cancellations:
                        raise
                if claim.scope.cancelled_caught and claim.task.cancelling() > cancellations:
                    raise asyncio.CancelledError
        except BaseException as error:
            failure = error
            raise
        finally:
            del self._queues[name][claim]
            if not self._queues[name]:
                del self._queues[name]
            # Only an unlock that works shows that the lock was held to the end.
            await self.leave(claim, failure)
            if claim.lost_to is not None and isinstance(failure, Exception | None):
                message = f"the lock {name!r} was lost: {describe(claim.lost_to)}"
                raise LockLost(message) from failure or claim.lost_to

    def _would_deadlock(self, claim: _Claim) -> bool:
        """Tell whether the connection that locks need can come only from the tasks that wait."""
        leases = self.state.bag.lent.values()
        if len(leases) < self.state.config.max_size or any(each.label is self for each in leases):
            return False
        if not any(lease.task is claim.task for lease in leases):
            return False
        waiting = {claim.task, *(each.task for each in self.blocks if not each.answered.is_set())}
        return all(
            lease.is_dedicated or (lease.is_scoped and lease.task in waiting) for lease in leases
        )

    async def _wait_for(self, claim: _Claim) -> None:
        borrowers = (each.task for each in self.state.bag.lent.values() if not each.is_dedicated)
        if claim.timeout is None and claim.task in borrowers:
            # It may be keeping the very connection that it waits for, so that wait has a limit.
            while not await self.wait_until_ready(claim, limit := self.first_answer_timeout):
                if self._lease is None:
                    raise self.timeout_error(limit)
            return
        limit = self.first_answer_timeout if claim.timeout == 0 else claim.timeout
        if not await self.wait_until_ready(claim, limit):
            first = next(iter(self._queues[claim.name]))
            is_taken = first.is_ready or (first.try_at > -NEVER and self.is_connected)
            raise self._timeout_error(claim) if is_taken else self.timeout_error(limit)

    def _timeout_error(self, claim: _Claim) -> TimeoutError:
        return TimeoutError(f"the lock {claim.name!r} was still taken after {claim.timeout:g}s")

    def is_needed(self) -> bool:
        return bool(self.blocks) or (self._went_silent and self._end_lost_session is not None)

    async def start(self) -> None:
        await super().start()
        # The server may not have noticed the loss, and would keep that session's locks.
        if self._end_lost_session is not None:
            try:
                await self.call(self._end_lost_session)
            except Exception:  # if it is not allowed, the server's keepalive will have to do
                if not self.is_connected:
                    raise
            self._end_lost_session = None
        self._end_session = await self.call(
            self.connector.prepare_for_locks, self.statement_timeout
        )

    async def update(self) -> float:
        for name in [name for name, claim in self._held.items() if claim not in self.blocks]:
            await self.call(self.connector.unlock, key_of(name))
            del self._held[name]
        next_try = NEVER
        for name in list(self._queues):
            claim = next(iter(self._queues.get(name, ())), None)
            if claim is not None and not claim.answered.is_set() and name not in self._held:
                if claim.try_at <= self.state.clock.now():
                    await self._try(claim)
                if not claim.answered.is_set():
                    next_try = min(next_try, claim.try_at)
        return next_try

    async def _try(self, claim: _Claim) -> None:
        """If the block leaves meanwhile, or is refused, the next `update` unlocks."""
        self._held[claim.name] = claim
        try:
            is_granted = await self.call(self.connector.try_lock, key_of(claim.name))
        except Exception as error:
            if not self.is_connected:
                raise
            claim.answer(error)
            return
        if not is_granted:
            del self._held[claim.name]
            claim.try_at = self.state.clock.now() + claim.pause * random.uniform(0.5, 1)
            claim.pause = min(2 * claim.pause, _LONGEST_PAUSE)
        else:
            claim.answer()
        for other in self._queues.get(claim.name, ()):
            if other.timeout == 0 and (claim in self.blocks or not is_granted):
                other.answer(self._timeout_error(other))

    def lost(self, error: Exception) -> None:
        if self._held:
            self._end_lost_session = self._end_session
            self._went_silent = isinstance(error, TimeoutError)
        while self._held:
            claim = self._held.popitem()[1]
            if claim.is_ready:
                claim.lost_to = error
                claim.scope.cancel()


def key_of(name: str) -> int:
    """The server's key for a name. Other processes, and other versions, must get the same."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], signed=True)
