"""A connection that stays borrowed for as long as any `listen` block, or any `lock` block, is open.

One task of the pool's runs all of its statements. A block only says what it wants and waits, so
cancelling a block never leaves a statement half done, and never disturbs the other blocks.
"""

from __future__ import annotations

import asyncio
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import Context
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from asyncpool.base.connector import LockConnector
from asyncpool.base.errors import ConfigError, PoolClosed, PoolTimeout
from asyncpool.base.events import describe
from asyncpool.base.stats import CloseReason
from asyncpool.core.engine import Engine
from asyncpool.core.job import Job
from asyncpool.core.lease import CLEANUP_WAIT, Lease, Result
from asyncpool.core.state import ask

if TYPE_CHECKING:
    import anyio

_HEARTBEAT = 1.0
# Blocks have their own timeouts. This one only ends a `setup` hook that is stuck.
_ACQUIRE_TIMEOUT = 30.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 2.0


class Block:
    """One `async with`."""

    def __init__(self, caller: FrameType) -> None:
        self.caller = caller
        self.task = asyncio.current_task()
        self.is_ready = False  # it may be entered
        self.error: Exception | None = None  # it never will be
        self.answered = asyncio.Event()

    def answer(self, error: Exception | None = None) -> None:
        if not self.answered.is_set():
            self.is_ready, self.error = error is None, error
            self.answered.set()


class _DedicatedLease(Lease[Any]):
    __slots__ = ("on_revoked",)

    is_dedicated = True
    on_revoked: Callable[[Lease[Any]], None]

    def revoked(self, why: str, lost_transaction: bool) -> None:
        super().revoked(why, lost_transaction)
        self.on_revoked(self)


B = TypeVar("B", bound=Block)
C = TypeVar("C", bound=LockConnector[Any])


class DedicatedConnection(ABC, Generic[B, C]):
    """Borrows, watches and replaces the connection. Its `str` is the lease's label."""

    feature: ClassVar[str]

    def __init__(self, engine: Engine) -> None:
        self.engine, self.state = engine, engine.state
        self.blocks: dict[B, None] = {}  # oldest first
        self._task: asyncio.Task[None] | None = None
        self._lease: Lease[Any] | None = None  # set while it has a connection
        self._pause: anyio.CancelScope | None = None
        self._has_changed = False
        self._updated = asyncio.Event()  # set at the end of the next `update` to begin
        self._backoff = 0.0

    @property
    @abstractmethod
    def connector(self) -> C:
        """The pool's connector. This raises if it cannot serve the feature."""

    @abstractmethod
    async def update(self) -> float:
        """Make the session match the blocks. Returns when to do so again, if none changes."""

    @abstractmethod
    def lost(self, error: Exception) -> None:
        """Forget what the session had. With `PoolClosed`, there will be no other."""

    async def start(self) -> None:
        """Set up a connection that has just been borrowed."""
        if self.connector.in_transaction(self._lease and self._lease.conn):
            await self.call(self.connector.commit)  # what the setup hook began
        await self.call(self.connector.heartbeat)

    def is_needed(self) -> bool:
        return bool(self.blocks)

    def must_move(self, lease: Lease[Any]) -> bool:
        """Tell whether to give up a connection that works."""
        return False

    # For the blocks, in their own tasks

    def enter(self, block: B) -> None:
        """Add a block. Unless this raises, `leave` must follow."""
        self.connector.require_own_session(self.feature, None)
        self.engine.require_open()
        self.blocks[block] = None
        if self._task is None or self._task.done():
            name, loop = f"asyncpool {self.feature}", self.state.clock.loop
            self._task = asyncio.Task(self._run(), loop=loop, name=name, context=Context())
            self.state.tasks.add(self._task)
            self._task.add_done_callback(self._ended, context=Context())
        self._blocks_changed()

    async def wait_until_ready(self, block: B, limit: float | None) -> bool:
        """Returns False if `limit` has passed first."""
        try:
            async with asyncio.timeout(limit):
                await block.answered.wait()
        except TimeoutError:
            return False
        if block.error is not None:
            raise block.error
        return True

    @property
    def first_answer_timeout(self) -> float | None:
        """How long to wait for a connection and a statement. 0 would allow for neither."""
        timeout = self.state.config.acquire_timeout
        return self.state.config.cleanup_timeout if timeout == 0 else timeout

    def timeout_error(self, waited: float | None) -> PoolTimeout:
        explainer = self.engine.explainer
        cause = "the database has not answered yet" if self.is_connected else explainer.cause()
        headline = f"no connection for {self.feature} after {waited:g}s: {cause}"
        error = PoolTimeout(explainer.explain(headline))
        error.__cause__ = self.state.connect_error
        return error

    async def leave(self, block: B, error: BaseException | None) -> None:
        """Remove a block, and wait for the session to follow. The task does so regardless."""
        del self.blocks[block]
        if asyncio._get_running_loop() is not self.state.clock.loop:
            return  # this is the garbage collector, or a forked child
        self._blocks_changed()
        if self._lease is None:
            if self._task is not None and not self.is_needed():
                self._task.cancel()
                self._task = None
        elif not isinstance(error, GeneratorExit):
            is_hurried = not (block.is_ready and isinstance(error, Exception | None))
            try:
                async with asyncio.timeout(CLEANUP_WAIT if is_hurried else None):
                    await self._updated.wait()
            except TimeoutError:
                pass

    def _blocks_changed(self) -> None:
        self._has_changed = True
        if self._pause is not None:
            self._pause.cancel()
        self._attribute_lease()

    def _attribute_lease(self) -> None:
        """Have diagnoses show the oldest block. Only a sole block can be part of a deadlock."""
        if (lease := self._lease) is not None:
            lease.is_scoped = len(self.blocks) == 1
            if (oldest := next(iter(self.blocks), None)) is not None:
                lease.borrowed_by(oldest.caller).task = oldest.task

    # The task

    @property
    def is_connected(self) -> bool:
        """Whether it has a connection that has not been seen to fail."""
        lease = self._lease
        return not (lease is None or lease.is_broken or ask(self.connector.is_closed, lease.conn))

    @property
    def statement_timeout(self) -> float:
        # Longer than a ping's, as giving up on a server that is only slow costs more here.
        return 2 * self.state.config.cleanup_timeout

    async def call(self, operation: Callable[..., Awaitable[Result]], *args: Any) -> Result:
        """Run `operation(conn, *args)` under a deadline that a blocked loop cannot use up."""
        lease, state = self._lease, self.state
        assert lease is not None
        results: list[Result] = []
        outcome: asyncio.Queue[BaseException | None] = asyncio.Queue()

        async def work() -> None:
            results.append(await lease.call(operation, *args))

        what, limit = f"a statement of {self.feature}", self.statement_timeout
        job = Job(state.clock, state.tasks, what, work(), limit, outcome.put_nowait, None)
        try:
            error = await outcome.get()
        finally:
            job.cancel()
        if error is None:
            return results[0]
        lease.is_broken |= isinstance(error, TimeoutError)
        raise error

    async def _run(self) -> None:
        state, self._backoff = self.state, 0.0
        while self.is_needed() and not state.stopping:
            lease = _DedicatedLease.new(self.engine.lender, _ACQUIRE_TIMEOUT, self, sys._getframe())
            lease.on_revoked = self._revoked
            try:
                await lease.__aenter__()
                self._lease = lease
                await self._serve(lease)
            except Exception as error:
                if state.stopping:
                    return
                self._recover(lease, error)
                pause = self._backoff * random.uniform(0.5, 1)
                self._backoff = min(2 * self._backoff or _FIRST_BACKOFF, _LONGEST_BACKOFF)
                await self.engine.until(lambda: state.stopping, pause)

    async def _serve(self, lease: Lease[Any]) -> None:
        connector, now = self.connector, self.state.clock.now
        self._attribute_lease()
        connector.require_own_session(self.feature, lease.conn)
        await self.start()
        heartbeat_at = now() + _HEARTBEAT
        while True:
            updated, self._updated, self._has_changed = self._updated, asyncio.Event(), False
            try:
                update_at = await self.update()
            finally:
                updated.set()  # its waiters run after the release below, or after `_recover`
            if not self._has_changed:
                if not self.is_needed():
                    self._lease = None
                    lease.end()
                    return
                await self._wait(lease, min(update_at, heartbeat_at) - now())
            if now() >= heartbeat_at:
                await self.call(connector.heartbeat)
                heartbeat_at, self._backoff = now() + _HEARTBEAT, 0.0
            if self.must_move(lease):
                raise ConnectionError("the pool is replacing its connections")

    async def _wait(self, lease: Lease[Any], seconds: float) -> None:
        """Wait for `seconds`, or until the blocks change. This raises if the connection closes."""
        import anyio

        try:
            with anyio.move_on_after(max(seconds, 0.001)) as self._pause:
                await self.connector.wait_until_closed(lease.conn)
                lease.is_broken = True
                raise ConnectionError("the connection was closed")
        except Exception as error:
            lease.report_error(error)
            raise
        finally:
            self._pause = None

    def _recover(self, lease: Lease[Any], error: Exception) -> None:
        """Drop the connection. A failure that another would repeat is also the blocks' answer."""
        is_broken = lease.is_broken or (self._lease is not None and not self.is_connected)
        if not (is_broken or lease.is_outdated or isinstance(error, PoolTimeout)):
            for block in self.blocks:
                block.answer(error)
        if not isinstance(error, ConfigError) or any(block.is_ready for block in self.blocks):
            message = "the connection of %s has failed: %s"
            self.state.events.warn(self.feature, message, self.feature, describe(error))
        self._disconnect(error, CloseReason.BROKEN if is_broken else CloseReason.EVICTED)
        if is_broken:
            self.engine.lifecycle.check_all()

    def _disconnect(self, error: Exception, reason: CloseReason) -> None:
        lease, self._lease = self._lease, None
        self.lost(error)
        if lease is not None and (entry := lease.entry) is not None:
            if reason is not CloseReason.BROKEN:
                reason = entry.close_reason or reason
            self.engine.lifecycle.revoke(entry, reason, describe(error))
        self._updated.set()
        self._updated = asyncio.Event()

    def _revoked(self, lease: Lease[Any]) -> None:
        """The pool is closing. In a forked child, or once the loop has closed, nobody is woken."""
        if lease is self._lease and asyncio._get_running_loop() is self.state.clock.loop:
            self._stop()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.state.tasks.discard(task)
        if task is self._task and (self.blocks or self._lease is not None):
            self._stop()

    def _stop(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.cancel()
        why = "is closed" if self.state.stopping else f"had its {self.feature} task cancelled"
        error = PoolClosed(f"{self.state.config.name} {why}")
        for block in self.blocks:
            block.answer(error)
        self._disconnect(error, CloseReason.EVICTED)
