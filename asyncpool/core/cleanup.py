"""Rolling back and resetting a returned connection."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any

from asyncpool.base.connector import Connector
from asyncpool.base.stats import CloseReason
from asyncpool.core.bag.entry import Entry
from asyncpool.core.lifecycle import Lifecycle
from asyncpool.core.state import State

if TYPE_CHECKING:
    from asyncpool.core.lease import Lease

_IN_FLIGHT_POLL = 0.005


class Cleanup:
    """The rollback and reset of one connection, running in the background."""

    def __init__(self, entry: Entry, *, audit: bool) -> None:
        self.entry = entry
        # With `audit`, an open transaction counts as lost work until the driver says otherwise.
        self.lost_work = audit
        self.when_done: list[Callable[[], object]] = []

    async def wait(self, limit: float | None = None) -> None:
        """Wait for the end, or for `limit` seconds."""
        done = asyncio.get_running_loop().create_future()
        self.when_done.append(lambda: None if done.done() else done.set_result(None))
        await (done if limit is None else asyncio.wait([done], timeout=limit))

    def finish(self) -> None:
        for callback in self.when_done:
            callback()


class Cleaner:
    """Makes a used connection fit for the next borrower."""

    def __init__(self, state: State, lifecycle: Lifecycle) -> None:
        self._state = state
        self._lifecycle = lifecycle
        self._can_defer = type(state.connector).flush is not Connector.flush
        #: Whether a reset may have been left for later, with no flush on its way.
        self.needs_flush = False
        self._is_flush_due = False
        self._opener: asyncio.Task[Any] | None = None  # until it finishes

    def reset_at_once(self, entry: Entry, now: float) -> bool | asyncio.Future[None]:
        """Have the connector clean a used connection without waiting, or begin to, if it can."""
        state = self._state
        if entry.close_reason is not None:
            # It is about to be closed, but closing could cut short a cancel that is under way.
            return entry.close_reason in (CloseReason.BROKEN, CloseReason.INTERRUPTED)
        mode = state.config.reset
        try:
            reset = not callable(mode) and state.connector.try_reset(entry.conn, mode == "session")
        except Exception as error:
            state.events.warn("try_reset", "the connector's try_reset raised", error=error)
            return False
        if reset is not True and (not reset or isinstance(reset, asyncio.Future)):
            return reset or False
        if self._opener is None or state.counters.loop_stalls:
            self.needs_flush = self._can_defer
        state.counters.quick_resets += 1
        state.mark_alive(entry, now)
        return True

    def set_opener(self, task: asyncio.Task[Any] | None) -> None:
        """Name the task that opened the pool, or None once the pool stops.

        While that runs, the loop is a service's and goes on turning, unless it has been seen to
        stall. Flushing would then only cost a round trip to a borrower who comes just after.
        """
        if self._opener is not None:
            self._opener.remove_done_callback(self._opener_finished)
        self._opener = task
        if task is not None:
            task.add_done_callback(self._opener_finished, context=Context())

    def _opener_finished(self, _: object) -> None:
        self._opener = None
        self._flush()  # at once, as it may have been the job for which the loop ran

    def flush_soon(self) -> None:
        """Have deferred resets sent if the pool falls quiet.

        The loop may be about to stop, as between the jobs of a task queue. A callback still runs
        before that, while a timer would leave the last borrower's locks held until the next job.
        """
        if not self._is_flush_due:
            self._is_flush_due = True
            self._state.clock.call_soon(self._flush)

    def _flush(self) -> None:
        state, self._is_flush_due = self._state, False
        if state.stopping:  # in a forked child, these are the parent's connections
            return
        for lease in state.bag.lent.values():
            if lease.in_flight:
                return
        self.needs_flush = False
        try:
            for entry in state.bag.idle.values():
                state.connector.flush(entry.conn)
        except Exception as error:
            state.events.warn("flush", "the connector's flush raised", error=error)

    def start(
        self,
        entry: Entry,
        lease: Lease[Any],
        now: float,
        begun: asyncio.Future[None] | None,
        *,
        audit: bool,
    ) -> Cleanup:
        """Roll back and reset in the background, or wait for a reset that has `begun`.

        `audit` first asks if the rollback loses work.
        """
        state = self._state
        cleanup = Cleanup(entry, audit=audit)
        state.bag.reserve(entry, state.bag.resetting, now)
        state.bag.remember(entry)
        work = begun or self._clean(cleanup, lease)
        done = functools.partial(self._cleaned, cleanup, lease)
        state.start_job(entry, "reset", work, state.config.cleanup_timeout, done, cleanup.finish)
        return cleanup

    async def _clean(self, cleanup: Cleanup, lease: Lease[Any]) -> None:
        state, entry = self._state, cleanup.entry
        connector, conn = state.connector, entry.conn
        # Another task may still be inside a call that it began before the release.
        while lease.in_flight:
            await asyncio.sleep(_IN_FLIGHT_POLL)
        if cleanup.lost_work:
            cleanup.lost_work = await connector.has_uncommitted_writes(conn)
        await connector.rollback(conn)
        if connector.should_replace(conn):
            self._lifecycle.retire_when_free(entry, CloseReason.MAX_USES)
        mode = state.config.reset
        if entry.close_reason is None:
            if callable(mode):
                await mode(conn)
                if connector.in_transaction(conn):
                    raise RuntimeError("the reset hook left a transaction open")
            elif mode == "session":
                await connector.reset(conn)

    def _cleaned(
        self, cleanup: Cleanup, lease: Lease[Any], entry: Entry, error: BaseException | None
    ) -> None:
        state = self._state
        now = state.clock.now()
        if error is None:
            state.counters.awaited_resets += entry.close_reason is None
            state.mark_alive(entry, now)
        else:
            if entry.close_reason is None:
                message = "closing the connection borrowed at %s, as it could not be reset"
                state.warn_of_failure("reset", message, error, lease.borrowed_at)
            self._lifecycle.retire_when_free(entry, CloseReason.RESET_FAILED)
            self._lifecycle.report_error(entry, error)
        self._lifecycle.make_available(entry, now)
        cleanup.finish()
