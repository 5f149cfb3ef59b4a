"""One run of a pool: its parts wired together, started, reconfigured and stopped."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from asyncpool.base.clock import NEVER
from asyncpool.base.config import Config
from asyncpool.base.connector import Connector
from asyncpool.base.errors import PoolClosed, PoolTimeout
from asyncpool.base.events import Events, logger
from asyncpool.base.stats import CloseReason, Counters
from asyncpool.core.admission import Admission
from asyncpool.core.diagnosis import Explainer
from asyncpool.core.filler import Filler
from asyncpool.core.housekeeper import Housekeeper
from asyncpool.core.job import ShutdownHook
from asyncpool.core.lender import Lender
from asyncpool.core.lifecycle import Lifecycle
from asyncpool.core.stalls import StallMonitor
from asyncpool.core.state import State
from asyncpool.core.watchdog import Watchdog

# After close_timeout, how long a graceful close may take to stop a query that is still running.
_LAST_GRACE = 0.1


class Engine:
    """Runs once. A pool that is opened again gets a new one, out of reach of old callbacks."""

    def __init__(
        self, config: Config, connector: Connector[Any], counters: Counters, events: Events
    ) -> None:
        self.state: State = State(
            config,
            connector,
            counters,
            events,
            self._rebalance_soon,
            lambda lease: self.admission.timeout_error(lease),
        )
        state = self.state
        self._bag, self._clock = state.bag, state.clock
        self.explainer = Explainer(state)
        self.lifecycle = Lifecycle(state, lambda error: self.admission.count_bad_connection(error))
        self.filler = Filler(state, self.lifecycle)
        self.housekeeper = Housekeeper(state, self.lifecycle)
        probe = connector.stall_probe
        stalls = None if probe is None else StallMonitor(state, self.lifecycle, self.filler, probe)
        self.watchdog = Watchdog(state, self.lifecycle, stalls)
        self.admission: Admission = Admission(state, self.filler, self.housekeeper, self.explainer)
        self.lender = Lender(
            state, self.lifecycle, self.filler, self.admission, self.watchdog, self.require_open
        )

        self.started = False
        self.openers = 0  # the calls of open() that wait for a first connection
        self.starts_on_demand = False  # in a group or a forked child, nobody will call open()
        self._finished = self.outlived_loop = False
        self._shutdown_hook: ShutdownHook | None = None
        self._rebalance_due = False
        self._progress = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return (self.started or self.starts_on_demand) and not self.state.stopping

    @property
    def has_lost_its_loop(self) -> bool:
        return self.started and self._clock.loop.is_closed()

    def start(self) -> None:
        self._clock.attach(asyncio.get_running_loop())
        if self.state.share is not None:
            self.state.share.start()
        self.started = True
        self._shutdown_hook = ShutdownHook(self._close_with_loop)
        self.state.connector.on_disconnect = self.watchdog.tick_soon
        self.watchdog.tick()
        self._apply_changes()

    def sleep(self) -> None:
        """With no connection and no waiter: leave nothing on the loop, until the next use."""
        state = self.state
        self.started, self.lender.thread = False, None
        self.watchdog.stop()
        for part in (self.filler, self.housekeeper, self._bag.handoff):
            part.timer.cancel()
        if state.lock_queue is not None:
            state.lock_queue.handoff.timer.cancel()
        self._let_go()

    async def wait_for_first_connection(self) -> None:
        """Wait as `open_timeout` says, and raise if no connection could be made."""
        state, limit = self.state, self.state.config.open_timeout
        if limit is None or state.successes:
            return
        await self.probe(
            lambda: state.successes > 0 or (limit == 0 and state.connect_error is not None),
            limit or None,
        )
        self.require_open()
        if not state.successes:
            if isinstance(state.connect_error, Exception):
                raise state.connect_error.with_traceback(state.connect_traceback)
            headline = f"no connection within open_timeout {limit:g}s"
            raise PoolTimeout(self.explainer.explain(headline))

    def require_open(self) -> None:
        """Raise unless the pool is open, on the loop that is running here."""
        if self.state.stopping:
            if self.outlived_loop:
                self.lender.require_own_loop()
            raise self._closed_error()
        if not self.started:
            if not self.starts_on_demand:
                raise PoolClosed(f"{self.state.config.name} is not open: `await pool.open()` first")
            self.start()
        self.lender.require_own_loop()
        self.lender.thread = threading.get_ident()

    def _rebalance_soon(self) -> None:
        if not self._rebalance_due and not self._clock.loop.is_closed():
            self._rebalance_due = True
            self._clock.call_soon(self._rebalance)

    def _rebalance(self) -> None:
        self._rebalance_due = False
        self._progress.set()
        self._progress.clear()
        if self.state.stopping:
            self._finish_if_empty()
        else:
            self.filler.balance()
            self.admission.break_deadlock()
            self.lender.refresh()
        if self.state.share is not None and self.started:
            self.state.share.review()

    async def until(self, condition: Callable[[], bool], limit: float | None) -> None:
        """Wait until the pool's state meets `condition`, or `limit` seconds have passed."""
        try:
            async with asyncio.timeout(limit):
                while not condition():
                    await self._progress.wait()
        except TimeoutError:
            pass

    async def probe(self, answered: Callable[[], bool], limit: float | None) -> None:
        """Have the filler ping or connect, as it would for a waiter, until `answered`."""
        self.filler.probes.append(answered)
        self._rebalance_soon()
        try:
            await self.until(lambda: self.state.stopping or answered(), limit)
        finally:
            self.filler.probes.remove(answered)

    def set_paused(self, paused: bool) -> None:
        self.require_open()
        self._bag.paused = paused
        self._apply_changes()

    def reconfigure(self, config: Config) -> None:
        state, bag, before = self.state, self._bag, self.state.config
        is_running = self.started and not state.stopping
        if is_running:
            self.lender.require_own_loop()
        state.connector.configure(config)
        state.set_config(config)
        if not is_running:
            return
        if config.needs_new_connections(before):
            self.lifecycle.retire_all(CloseReason.EXPIRED)
            self.filler.failures = 0  # the backoff was for the old target
        for entry in [*bag.connecting, *bag.idle.values()]:
            entry.trusted_until = -NEVER
            if state.surplus > 0:
                self.lifecycle.retire(entry, CloseReason.SHRINK)
        for entry in list(bag.idle.values()):
            if config.max_idle is not None and len(bag.idle) > config.max_idle:
                self.lifecycle.retire(entry, CloseReason.MAX_IDLE)
        self._apply_changes()

    def _apply_changes(self) -> None:
        self._bag.serve_from_idle(self._clock.now())
        self.housekeeper.run()
        self.lender.refresh()
        self._rebalance_soon()

    async def close(self) -> None:
        """Give borrowers `close_timeout` to finish, then take the connections from them."""
        bag, tasks = self._bag, self.state.tasks
        try:
            self._stop()
            await self.until(lambda: not bag.entries, self.state.config.close_timeout)
            if bag.lent:
                headline = "close_timeout is over; closing connections that are still in use"
                logger.warning("%s", self.explainer.explain(headline))
            self._close_all(abort=False)
            await self.until(lambda: not bag.entries, _LAST_GRACE)
        finally:
            self.terminate()
        # A connector without `abort` is still closing, under that job's own deadline.
        await self.until(lambda: not bag.entries, self.state.config.cleanup_timeout)
        if tasks and (await asyncio.wait(tasks, timeout=_LAST_GRACE))[1]:
            for task in tasks:
                task.cancel()  # it ignored the first, or its own clean-up is stuck
            await asyncio.sleep(0)
        await asyncio.sleep(0)  # transports close their sockets on the loop's next iteration

    async def _close_with_loop(self) -> None:
        """Close a pool that was left open, without waiting for leases that nobody will return."""
        if self._finished:
            return
        await asyncio.sleep(0)  # the application's generators are being closed too, and may borrow
        self.outlived_loop = not self.state.stopping
        self._stop()
        for entry, lease in list(self._bag.lent.items()):
            if isinstance(lease.task, str | None) or lease.task.done():
                self.lifecycle.revoke(entry, CloseReason.POOL_CLOSED, "its event loop has ended")
        await self.close()

    def terminate(self) -> None:
        if self.has_lost_its_loop:
            self._invalidate_handles("its event loop was closed")
            for entry in list(self._bag.entries.values()):
                self.lifecycle.abort(entry)
        else:
            self._stop()
            self._close_all(abort=True)
        self._finish_if_empty()

    def disown(self, why: str) -> None:
        """Give up this run for good, touching neither the loop nor a connection."""
        self._finished = True
        self._invalidate_handles(why)

    def _stop(self) -> None:
        state = self.state
        if state.stopping:
            return
        state.stopping, self.lender.thread = True, None
        self.lender.cleaner.set_opener(None)
        self._rebalance_soon()
        self.watchdog.stop()
        for part in (self.filler, self.housekeeper, self.watchdog):
            part.timer.close()
        self._bag.handoff.close(lambda _: self._closed_error())
        if state.lock_queue is not None:
            state.lock_queue.handoff.close(lambda _: self._closed_error())
        self.lifecycle.retire_all(CloseReason.POOL_CLOSED)
        for entry in list(self._bag.checking):
            self.lifecycle.retire(entry, CloseReason.POOL_CLOSED)
        for entry in [entry for entry, lease in self._bag.lent.items() if lease.is_dedicated]:
            self.lifecycle.revoke(entry, CloseReason.POOL_CLOSED, "its pool was closed")

    def _close_all(self, *, abort: bool) -> None:
        for entry in list(self._bag.lent):
            reason = entry.close_reason or CloseReason.POOL_CLOSED
            self.lifecycle.revoke(entry, reason, "its pool was closed")
        for entry in list(self._bag.entries.values()):
            self.lifecycle.retire(entry, CloseReason.POOL_CLOSED, abort=abort)

    def _invalidate_handles(self, why: str) -> None:
        self.state.stopping, self.lender.thread = True, None
        if self.state.lock_queue is not None:
            self.state.lock_queue.holder = None  # so that it wakes nobody on the old loop
        for lease in self._bag.lent.values():
            lease.revoked(why, lost_transaction=False)

    def _finish_if_empty(self) -> None:
        if not self._bag.entries and not self._finished:
            self._finished = True
            self._let_go()

    def _let_go(self) -> None:
        state = self.state
        if self._shutdown_hook is not None:
            self._shutdown_hook.remove()
        if state.share is not None:
            state.share.stop()
        try:
            state.connector.pool_closed()
        except Exception as error:
            state.events.warn("pool_closed", "the connector's pool_closed raised", error=error)

    def _closed_error(self) -> PoolClosed:
        return PoolClosed(f"{self.state.config.name} is closed")
