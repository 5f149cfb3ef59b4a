"""The one place that decides whether a connection is lent again, pinged or closed."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from asyncpool.base.clock import NEVER
from asyncpool.base.connector import Connector, Fault
from asyncpool.base.stats import CloseReason
from asyncpool.core.bag.entry import Entry
from asyncpool.core.state import State, ask

_BAD = (CloseReason.BROKEN, CloseReason.PING_FAILED, CloseReason.RESET_FAILED)
# A graceful close of these would only wait out its deadline.
_UNREACHABLE = (CloseReason.BROKEN, CloseReason.PING_FAILED)


class Lifecycle:
    """Moves entries from one state to the next. Other parts say what happened, or what is due."""

    def __init__(self, state: State, ping_failed: Callable[[BaseException], None]) -> None:
        self._state = state
        self._bag = state.bag
        self._ping_failed = ping_failed
        self._can_abort = type(state.connector).abort is not Connector.abort

    def make_available(
        self, entry: Entry, now: float, *, just_pinged: bool = False, is_new: bool = False
    ) -> None:
        """Put a clean connection back into service, unless it is due to go."""
        bag, max_idle, share = self._bag, self._state.config.max_idle, self._state.share
        if entry.close_reason is not None:
            self.retire(entry, entry.close_reason)
        elif self._state.surplus > 0:
            self.retire(entry, CloseReason.SHRINK)
        elif max_idle is not None and len(bag.idle) >= max_idle + len(bag.waiters):
            self.retire(entry, CloseReason.MAX_IDLE)
        elif share is None or is_new or not share.give_up_if_owed(entry, now):
            bag.unreserve(entry)
            if not ((just_pinged and bag.serve(entry, now)) or bag.give_back(entry, now)):
                self._state.changed()

    def check(self, entry: Entry) -> None:
        """Ping an idle connection, then make it available or close it."""
        state = self._state
        now = state.clock.now()
        if now >= state.expiry(entry):
            self.retire(entry, CloseReason.MAX_LIFETIME)
            return
        self._bag.reserve(entry, self._bag.checking, now)
        entry.needs_ping = False
        limit = state.config.validation_timeout
        state.start_job(entry, "ping", self._ping(entry.conn), limit, self._checked)

    def check_all(self, unused_since: float = NEVER) -> None:
        """Ping the idle connections now, all at once, and the lent ones when they are back."""
        bag = self._bag
        for entry in list(bag.entries.values()):
            if entry.alive_at <= unused_since and entry not in bag.checking:
                entry.needs_ping, entry.trusted_until = True, -NEVER
                if entry.key in bag.idle:
                    self.check(entry)

    def check_disconnected(self) -> None:
        """Ping the idle connections that the server has closed, to log why and replace them."""
        for entry in list(self._bag.idle.values()):
            if ask(self._state.connector.is_closed, entry.conn):
                self.check(entry)

    async def _ping(self, conn: Any) -> None:
        await self._state.connector.ping(conn)

    def _checked(self, entry: Entry, error: BaseException | None) -> None:
        state = self._state
        if error is None:
            now = state.clock.now()
            state.successes += 1
            state.mark_alive(entry, now)
            self.make_available(entry, now, just_pinged=True)
        elif self._classify(entry, error) is Fault.FAILOVER:
            self._fail_over(entry)
            self.retire(entry, CloseReason.FAILOVER)
        else:
            state.warn_of_failure("ping", "closing a connection that failed a ping", error)
            began = self._bag.checking[entry]
            self.retire(entry, CloseReason.PING_FAILED)
            self.check_all(unused_since=began)
            self._ping_failed(error)

    def report_error(self, entry: Entry, error: BaseException) -> None:
        """Act on an error that a connection raised while it was lent or being reset."""
        fault = self._classify(entry, error)
        if fault is Fault.FAILOVER:
            self._fail_over(entry)
        elif fault is Fault.SUSPECT:
            self.check_all()
        elif fault is Fault.INTERRUPTED:
            self.retire_when_free(entry, CloseReason.INTERRUPTED)
        elif fault is Fault.DEAD and entry.close_reason is not CloseReason.BROKEN:
            entry.close_reason = CloseReason.BROKEN
            self.check_all()

    def break_off(self, entry: Entry) -> None:
        """Drop a lent connection whose server has gone. Its holder's call fails."""
        entry.close_reason = CloseReason.BROKEN
        self.drop(entry.conn)
        self.check_all()

    def _classify(self, entry: Entry, error: BaseException) -> Fault:
        try:
            return self._state.connector.classify(entry.conn, error)
        except Exception as failure:
            self._state.events.warn("classify", "the connector's classify raised", error=failure)
            return Fault.INTERRUPTED

    def _fail_over(self, entry: Entry) -> None:
        if entry.generation == self._state.generation:
            self._state.events.warn(
                "failover", "the server no longer takes writes; replacing every connection"
            )
            self.retire_all(CloseReason.FAILOVER)

    def retire_all(self, reason: CloseReason) -> None:
        """Retire every connection that exists or is being made, each as soon as it is free."""
        self._state.generation += 1
        for entry in list(self._bag.entries.values()):
            self.retire_when_free(entry, reason)

    def retire_when_free(self, entry: Entry, reason: CloseReason) -> None:
        entry.close_reason = entry.close_reason or reason
        if entry.key in self._bag.idle or entry in self._bag.connecting:
            self.retire(entry, reason)

    def revoke(self, entry: Entry, reason: CloseReason, why: str) -> None:
        """Take a lent connection from its holder, and close it."""
        state = self._state
        lease = self._bag.lent.pop(entry)
        held = state.clock.now() - lease.since
        state.counters.checkout_time += held
        lease.revoked(why, lease.used and ask(state.connector.in_transaction, entry.conn))
        self.retire(entry, reason)
        state.emit_soon("on_release", held)

    def retire(self, entry: Entry, reason: CloseReason, *, abort: bool = False) -> None:
        """Close a connection that is not lent. Its slot is free once that is done."""
        state, bag = self._state, self._bag
        already_closing = entry in bag.closing
        abort = (abort or reason in _UNREACHABLE) and self._can_abort
        if already_closing and not abort:
            return
        if (job := state.jobs.pop(entry, None)) is not None:
            job.cancel()
        bag.reserve(entry, bag.closing, state.clock.now())
        state.changed()
        if entry.conn is None:
            self._free_unconnected(entry, at_once=abort or state.share is None)
            return
        if abort:
            self.abort(entry)
        else:
            limit = state.config.cleanup_timeout / 2
            state.start_job(entry, "close", self._close(entry.conn), limit, self._closed)
        if not already_closing:
            state.counters.closes[reason] += 1
            state.counters.bad_connections += reason in _BAD
            state.events.log(logging.DEBUG, "closing a connection: %s", reason)
            state.emit_soon("on_close", reason)

    def _free_unconnected(self, entry: Entry, *, at_once: bool) -> None:
        """A group gives the slot to another pool only once a cancelled connect has hung up."""
        state = self._state
        cancelled = [task for task in state.tasks if task.cancelling()]
        if cancelled and not at_once:
            work = asyncio.wait(cancelled, timeout=state.config.cleanup_timeout)
            state.start_job(entry, "close", work, None, self._closed)
        else:
            self._bag.remove(entry)

    async def _close(self, conn: Any) -> None:
        await self._state.connector.close(conn)

    def _closed(self, entry: Entry, error: BaseException | None) -> None:
        if error is None:
            self._bag.remove(entry)
        else:
            self._state.warn_of_failure("close", "a close failed", error)
            self.abort(entry)

    async def close_unwanted(self, conn: Any) -> None:
        """Close a connection that has no slot."""
        try:
            async with asyncio.timeout(self._state.config.cleanup_timeout / 2):
                await self._close(conn)
        except BaseException:
            self.drop(conn)
            raise

    def abort(self, entry: Entry) -> None:
        """Drop a connection and free its slot, without using the loop."""
        conn = entry.conn
        self._bag.remove(entry)
        self.drop(conn)

    def drop(self, conn: Any) -> None:
        """Have the connector abort a connection, and leave any slot as it is."""
        try:
            if conn is not None:
                self._state.connector.abort(conn)
        except Exception as error:
            self._state.warn_of_failure("abort", "an abort failed", error)
