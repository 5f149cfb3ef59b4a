"""One run of a pool: its parts wired together, started, steered and stopped."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from asyncpool.base.clock import NEVER, Curfew
from asyncpool.base.config import Config
from asyncpool.base.connector import Connector, SqlConnector
from asyncpool.base.errors import PoolClosed, PoolError, PoolTimeout
from asyncpool.base.events import Events, logger
from asyncpool.base.stats import CloseReason, Counters
from asyncpool.core.admission import Admission
from asyncpool.core.bag.entry import Loan
from asyncpool.core.cleanup import Recycler
from asyncpool.core.diagnosis import Explainer
from asyncpool.core.filler import Filler
from asyncpool.core.housekeeper import Housekeeper
from asyncpool.core.lifecycle import Upkeep
from asyncpool.core.state import Runtime
from asyncpool.core.watchdog import Watchdog
from asyncpool.sql.write_queue import WriteTurn

# After close_timeout, how long a polite close may take to stop a query that is still running.
_LAST_GRACE = 0.1
# A change to any of these is a change to what a connection is.
_CONNECTION_OPTIONS = ("connect_args", "settings", "init", "reset", "pipelining")


class Engine(Runtime):
    """Runs once. A pool that is opened again gets a new one, out of reach of old callbacks."""

    def __init__(
        self, config: Config, connector: Connector[Any], counters: Counters, events: Events
    ) -> None:
        super().__init__(config, connector, counters, events)
        self.turn: WriteTurn | None = None
        if isinstance(connector, SqlConnector) and connector.single_writer:
            self.turn = WriteTurn(self.clock, counters, self._writer_timed_out)
        self.explainer = Explainer(self)
        self.upkeep = Upkeep(self, lambda error: self.admission.charge_bad_connection(error))
        self.recycler = Recycler(self, self.upkeep)
        self.filler = Filler(self, self.upkeep)
        self.admission: Admission = Admission(self, self.filler, self.explainer, self.turn)
        self.housekeeper = Housekeeper(self, self.upkeep, self.turn)
        self.watchdog = Watchdog(self, self.upkeep)

        self.started = False
        self.starts_on_demand = False  # in a forked child, where nobody will call open()
        self._finished = self.outlived_loop = False
        self._curfew: Curfew | None = None
        self._rebalance_due = False
        self._progress = asyncio.Event()
        # Summaries of the state above, so that the usual acquire and release test one thing each.
        self.lending_thread: int | None = None  # set while the pool is open
        self.plain_lending = self.plain_returns = True

    def start(self) -> None:
        self.clock.attach(asyncio.get_running_loop())
        self.started = True
        self._curfew = Curfew(self._close_with_loop)
        self.watchdog.pulse()
        self.housekeeper.make_round()
        self.refresh()
        self.changed()

    async def prove(self) -> None:
        """Wait for a first connection, as `open_timeout` says."""
        limit = self.config.open_timeout
        if limit is None or self.proofs:
            return
        await self.probe(
            lambda: self.proofs > 0 or (limit == 0 and self.connect_error is not None),
            limit or None,
        )
        self.require_open()
        if not self.proofs:
            if isinstance(self.connect_error, Exception):
                raise self.connect_error.with_traceback(self.connect_traceback)
            headline = f"no connection within open_timeout {limit:g}s"
            raise PoolTimeout(self.explainer.explain(headline))

    def require_open(self) -> None:
        """Raise unless the pool is open, on the loop that is running here."""
        if self.stopping:
            if self.outlived_loop:
                self.require_own_loop()
            raise self._closed_error()
        if not self.started:
            if not self.starts_on_demand:
                raise PoolClosed(f"{self.config.name} is not open: `await pool.open()` first")
            self.start()
        self.require_own_loop()
        self.lending_thread = threading.get_ident()

    def require_own_loop(self) -> None:
        if not self.on_own_loop():
            state = "has been closed" if self.clock.loop.is_closed() else "is not this one"
            raise PoolError(
                f"{self.config.name} was opened on another event loop, which {state}. A pool "
                "serves one loop and one thread: open it on the loop that uses it (in the app's "
                "lifespan, or in a fixture with the same loop scope as the test)"
            )

    def on_own_loop(self) -> bool:
        running = asyncio._get_running_loop()
        return running is self.clock.loop or (running is None and not self.clock.loop.is_running())

    def changed(self) -> None:
        if not self._rebalance_due and not self.clock.loop.is_closed():
            self._rebalance_due = True
            self.clock.call_soon(self._rebalance)

    def _rebalance(self) -> None:
        self._rebalance_due = False
        self._progress.set()
        self._progress.clear()
        if self.stopping:
            self._finish_if_empty()
            return
        self.filler.balance()
        self.admission.break_deadlock()
        self.refresh()

    def refresh(self) -> None:
        config, listening = self.config, bool(self.events.listeners)
        keeps_spares = config.min_idle > 0 and self.filler.room > 0
        self.plain_lending = not (listening or keeps_spares or config.setup)
        limits_returns = config.max_uses is not None or config.max_idle is not None
        self.plain_returns = not (listening or limits_returns or self.upkeep.surplus > 0)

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
        self.changed()
        try:
            await self.until(lambda: self.stopping or answered(), limit)
        finally:
            self.filler.probes.remove(answered)

    def timed_out(self, loan: Loan) -> BaseException:
        return self.admission.timed_out(loan)

    def _writer_timed_out(self, loan: Loan) -> BaseException:
        return self.admission.timed_out(loan, "another writer still has the turn")

    def set_paused(self, paused: bool) -> None:
        self.bag.paused = paused
        self._catch_up()

    def reconfigure(self, config: Config) -> None:
        before = self.config
        self.adopt(config)
        if not self.started or self.stopping:
            return
        if any(getattr(before, name) != getattr(config, name) for name in _CONNECTION_OPTIONS):
            self.upkeep.expire_generation(CloseReason.EXPIRED)
            self.filler.failures = 0  # the backoff was earned by the old target
        for entry in [*self.bag.connecting, *self.bag.idle.values()]:
            entry.trusted_until = -NEVER
            if self.upkeep.surplus > 0:
                self.upkeep.retire(entry, CloseReason.SHRINK)
        for entry in list(self.bag.idle.values()):
            if config.max_idle is not None and len(self.bag.idle) > config.max_idle:
                self.upkeep.retire(entry, CloseReason.MAX_IDLE)
        self._catch_up()

    def _catch_up(self) -> None:
        self.bag.serve_from_idle(self.clock.now())
        self.housekeeper.make_round()
        self.refresh()
        self.changed()

    async def close(self) -> None:
        """Give borrowers `close_timeout` to finish, then take the connections from them."""
        try:
            self._stop()
            await self.until(lambda: not self.bag.entries, self.config.close_timeout)
            if self.bag.in_use:
                headline = "close_timeout is over; closing connections that are still in use"
                logger.warning("%s", self.explainer.explain(headline))
            self._take_back_all(abort=False)
            await self.until(lambda: not self.bag.entries, _LAST_GRACE)
        finally:
            self.terminate()
        # A connector without `abort` is still closing, under that chore's own deadline.
        await self.until(lambda: not self.bag.entries, self.config.cleanup_timeout)
        if self.tasks and (await asyncio.wait(self.tasks, timeout=_LAST_GRACE))[1]:
            for task in self.tasks:
                task.cancel()  # it ignored the first, or its own clean-up is stuck
            await asyncio.sleep(0)
        await asyncio.sleep(0)  # transports close their sockets on the next turn of the loop

    async def _close_with_loop(self) -> None:
        """Close a pool that was left open, without waiting for leases that nobody will return."""
        if self._finished:
            return
        await asyncio.sleep(0)  # the application's generators are being closed too, and may borrow
        self.outlived_loop = not self.stopping
        self._stop()
        for loan in self.bag.loans():
            if loan.task is None or loan.task.done():
                loan.revoke("its event loop has ended")
        await self.close()

    def terminate(self) -> None:
        if self.clock.loop.is_closed():
            self._abandon()
            return
        self._stop()
        self._take_back_all(abort=True)
        self._finish_if_empty()

    def _stop(self) -> None:
        if self.stopping:
            return
        self.stopping, self.lending_thread = True, None
        self.changed()
        for part in (self.filler, self.housekeeper, self.watchdog):
            part.alarm.close()
        self.bag.handoff.close(lambda _: self._closed_error())
        if self.turn is not None:
            self.turn.line.close(lambda _: self._closed_error())
        self.upkeep.expire_generation(CloseReason.POOL_CLOSED)
        for entry in list(self.bag.checking):
            self.upkeep.retire(entry, CloseReason.POOL_CLOSED)

    def _take_back_all(self, *, abort: bool) -> None:
        for loan in self.bag.loans():
            loan.revoke("its pool was closed")
        for entry in list(self.bag.entries.values()):
            self.upkeep.retire(entry, CloseReason.POOL_CLOSED, abort=abort)

    def _abandon(self) -> None:
        """Drop what can be dropped without a loop."""
        self._kill_handles("its event loop was closed")
        for entry in list(self.bag.entries.values()):
            self.bag.reserve(entry, self.bag.closing, self.clock.now())
            self.upkeep.abort(entry)
        self._finish_if_empty()

    def disown(self, why: str) -> None:
        """Give up this run for good, touching neither the loop nor a connection."""
        self._finished = True
        self._kill_handles(why)

    def _kill_handles(self, why: str) -> None:
        self.stopping, self.lending_thread = True, None
        for loan in self.bag.loans():
            loan.entry = loan.conn = None
            loan.ending = why

    def _finish_if_empty(self) -> None:
        if not self.bag.entries and not self._finished:
            self._finished = True
            if self._curfew is not None:
                self._curfew.lift()
            try:
                self.connector.pool_closed()
            except Exception as error:
                self.events.warn("pool_closed", "the connector's pool_closed raised", error=error)

    def _closed_error(self) -> PoolClosed:
        return PoolClosed(f"{self.config.name} is closed")
