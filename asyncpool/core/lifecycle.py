"""What happens to a connection between leases: restocking, pinging and closing."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from asyncpool.base.clock import NEVER
from asyncpool.base.connector import Connector, Fault
from asyncpool.base.stats import CloseReason
from asyncpool.core.bag.entry import Entry
from asyncpool.core.state import Runtime

_BAD = (CloseReason.BROKEN, CloseReason.PING_FAILED, CloseReason.RESET_FAILED)
# A polite close of these would only wait out its deadline.
_UNREACHABLE = (CloseReason.BROKEN, CloseReason.PING_FAILED)


class Upkeep:
    """Moves entries that no borrower holds from one state to the next."""

    def __init__(self, runtime: Runtime, ping_failed: Callable[[BaseException], None]) -> None:
        self._runtime = runtime
        self._bag = runtime.bag
        self._ping_failed = ping_failed
        self._can_abort = type(runtime.connector).abort is not Connector.abort

    @property
    def surplus(self) -> int:
        """How many connections must still go after a shrink."""
        return len(self._bag.entries) - len(self._bag.closing) - self._runtime.config.max_size

    def restock(self, entry: Entry, now: float, *, just_pinged: bool = False) -> None:
        """Put a clean connection back into service, unless it is due to go."""
        bag, max_idle = self._bag, self._runtime.config.max_idle
        if entry.retire_for is not None:
            self.retire(entry, entry.retire_for)
        elif self.surplus > 0:
            self.retire(entry, CloseReason.SHRINK)
        elif max_idle is not None and len(bag.idle) >= max_idle + len(bag.waiters):
            self.retire(entry, CloseReason.MAX_IDLE)
        else:
            bag.unreserve(entry)
            if not ((just_pinged and bag.serve(entry, now)) or bag.requite(entry, now)):
                self._runtime.changed()

    def check(self, entry: Entry) -> None:
        """Ping an idle connection, then restock or close it."""
        runtime = self._runtime
        now = runtime.clock.now()
        if now >= runtime.expiry(entry):
            self.retire(entry, CloseReason.MAX_LIFETIME)
            return
        self._bag.reserve(entry, self._bag.checking, now)
        entry.suspect = False
        limit = runtime.config.validation_timeout
        runtime.start_chore(entry, "ping", self._ping(entry.conn), limit, self._checked)

    async def _ping(self, conn: Any) -> None:
        await self._runtime.connector.ping(conn)

    def _checked(self, entry: Entry, error: BaseException | None) -> None:
        runtime = self._runtime
        if error is None:
            now = runtime.clock.now()
            runtime.proofs += 1
            runtime.mark_alive(entry, now)
            self.restock(entry, now, just_pinged=True)
        elif self.classify(entry, error) is Fault.FAILOVER:
            self.fail_over(entry)
            self.retire(entry, CloseReason.FAILOVER)
        else:
            runtime.warn_of_failure("ping", "closing a connection that failed a ping", error)
            began = self._bag.checking[entry]
            self.retire(entry, CloseReason.PING_FAILED)
            self.doubt_all(unproven_since=began)
            self._ping_failed(error)

    def classify(self, entry: Entry, error: BaseException) -> Fault:
        try:
            return self._runtime.connector.classify(entry.conn, error)
        except Exception as failure:
            self._runtime.events.warn("classify", "the connector's classify raised", error=failure)
            return Fault.INTERRUPTED

    def react(self, entry: Entry, error: BaseException) -> None:
        """Act on an error that a connection raised while it was lent or being reset."""
        fault = self.classify(entry, error)
        if fault is Fault.FAILOVER:
            self.fail_over(entry)
        elif fault is Fault.SUSPECT:
            self.doubt_all()
        elif fault is Fault.INTERRUPTED:
            entry.retire_for = entry.retire_for or CloseReason.INTERRUPTED
        elif fault is Fault.DEAD and entry.retire_for is not CloseReason.BROKEN:
            entry.retire_for = CloseReason.BROKEN
            self.doubt_all()

    def doubt_all(self, unproven_since: float = NEVER) -> None:
        """Ping the idle connections now, all at once, and the lent ones when they are back."""
        bag = self._bag
        for entry in list(bag.entries.values()):
            if entry.alive_at <= unproven_since and entry not in bag.checking:
                entry.suspect, entry.trusted_until = True, -NEVER
                if entry.key in bag.idle:
                    self.check(entry)

    def fail_over(self, entry: Entry) -> None:
        if entry.generation == self._runtime.generation:
            self._runtime.events.warn(
                "failover", "the server no longer takes writes; replacing every connection"
            )
            self.expire_generation(CloseReason.FAILOVER)

    def expire_generation(self, reason: CloseReason) -> None:
        """Retire every connection that exists or is being made."""
        self._runtime.generation += 1
        for entry in list(self._bag.entries.values()):
            self.retire_when_free(entry, reason)

    def retire_when_free(self, entry: Entry, reason: CloseReason) -> None:
        entry.retire_for = entry.retire_for or reason
        if entry.key in self._bag.idle or entry in self._bag.connecting:
            self.retire(entry, reason)

    def retire(self, entry: Entry, reason: CloseReason, *, abort: bool = False) -> None:
        """Close a connection that is not lent. Its slot is free once that is done."""
        runtime, bag = self._runtime, self._bag
        already_closing = entry in bag.closing
        abort = (abort or reason in _UNREACHABLE) and self._can_abort
        if already_closing and not abort:
            return
        if entry.chore is not None:
            entry.chore.cancel()
            entry.chore = None
        bag.reserve(entry, bag.closing, runtime.clock.now())
        runtime.changed()
        if entry.conn is None:
            bag.remove(entry)
            return
        if abort:
            self.abort(entry)
        else:
            limit = runtime.config.cleanup_timeout / 2
            runtime.start_chore(entry, "close", self._close(entry.conn), limit, self._closed)
        if not already_closing:
            runtime.counters.closes[reason] += 1
            runtime.counters.bad_connections += reason in _BAD
            runtime.events.log(logging.DEBUG, "closing a connection: %s", reason)
            runtime.emit_soon("on_close", reason)

    async def _close(self, conn: Any) -> None:
        await self._runtime.connector.close(conn)

    def _closed(self, entry: Entry, error: BaseException | None) -> None:
        if error is None:
            self._bag.remove(entry)
        else:
            self._runtime.warn_of_failure("close", "a close failed", error)
            self.abort(entry)

    async def close_stray(self, conn: Any) -> None:
        """Close a connection that has no slot."""
        try:
            async with asyncio.timeout(self._runtime.config.cleanup_timeout / 2):
                await self._close(conn)
        except BaseException:
            self._drop(conn)
            raise

    def abort(self, entry: Entry) -> None:
        conn = entry.conn
        self._bag.remove(entry)
        self._drop(conn)

    def _drop(self, conn: Any) -> None:
        try:
            if conn is not None:
                self._runtime.connector.abort(conn)
        except Exception as error:
            self._runtime.warn_of_failure("abort", "an abort failed", error)
