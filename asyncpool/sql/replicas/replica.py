"""One replica: its pool, how fresh it is, whether it is trusted, and the work that is on it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from asyncpool.base.clock import NEVER, Timer
from asyncpool.base.events import describe
from asyncpool.base.stats import CloseReason, ReplicaStatus
from asyncpool.core.engine import Engine
from asyncpool.drivers.postgres.replication import WalStatus
from asyncpool.sql.reads import Reads
from asyncpool.sql.replicas.monitor import Monitor
from asyncpool.sql.replicas.primary import Mark, Primary
from asyncpool.sql.replicas.progress import Progress

# How long a read waits for replay. A replica that is further behind is not waited for at all.
_CATCH_UP = 0.01
# For how long an answer shows a read with `max_lag` that the server is still up, and a standby.
_ANSWER_LIFE = 0.1
_MOST_REFUSALS = 3


class ReplicaChanged(ConnectionError):
    """A connection does not lead to the server whose replay position is known."""


class Replica(Monitor):
    """Compares a standby's answers with the primary's marks."""

    def __init__(
        self, engine: Engine, primary: Primary, peers: list[Replica], changed: Callable[[], None]
    ) -> None:
        super().__init__(engine)
        self.reads = Reads(engine)
        self._primary = primary
        self._changed = changed
        self._peers = peers  # all of the pool's replicas
        self.number = len(peers) + 1

        self._known: WalStatus | None = None  # the last `status`, which outlasts a disconnect
        self._answered = asyncio.Event()
        self._checked_at = self._answered_at = -NEVER  # when `status` was asked for, and given
        self._error = "it has not answered yet"  # why there is no `status`
        self.is_pooled = False  # behind a pooler in transaction mode
        self._former_server = ""
        self._refusals = 0  # of the pool's connections, in a row
        self._distrust: str | None = None
        # A fault that shows only now and then, with the primary and the server that it is about.
        self._proven_fault: tuple[str, str, str] | None = None
        self.is_usable = False
        self._progress = Progress()
        self.lag = 0.0

        #: The tasks that are using it. Each has the scope that calls it away, and when it came.
        self.visits: dict[object, tuple[asyncio.Timeout, float]] = {}
        self.chosen_at = -NEVER
        self._waiters: list[tuple[float, float, asyncio.Future[bool]]] = []
        self.timer = Timer(self.state.clock, self._wake_waiters)

    # For reads

    def is_fresh(self, began: float, max_lag: float) -> bool:
        """Whether a read that began then may run here now."""
        if max_lag:
            is_recent = self._answered_at > began - _ANSWER_LIFE
            return is_recent and self.is_usable and self._progress.complete_at >= began - max_lag
        mark = self._progress.confirmed
        is_complete = self._checked_at > began and mark is not None and mark.complete_at > began
        return is_complete and self.is_usable

    def is_worth_trying(self, now: float, max_lag: float) -> bool:
        """Whether it is fresh enough, or is likely to be found so within a round trip."""
        if not (self.is_usable and self.is_answering(now)):
            return False
        is_outdated = now > self._answered_at + _ANSWER_LIFE
        if max_lag and (is_outdated or self._progress.complete_at >= now - max_lag):
            return True
        if not is_outdated and self.lag > _CATCH_UP:
            if not self.is_asking and now > self.asked_at + self.lag / 2:
                self.ask()  # a short delay in replay must not keep reads away for long
            return False
        return self._primary.is_answering(now) or (max_lag > 0 and self._primary.is_down)

    def wait_until_fresh(self, began: float, max_lag: float) -> asyncio.Future[bool]:
        """Gives False as soon as the read would do better elsewhere."""
        future: asyncio.Future[bool] = self.state.clock.loop.create_future()
        if not self._waiters:
            self.timer.fire_by(began + self.late_after)
        self._waiters.append((began, max_lag, future))
        self.ask()
        return future

    async def wait_for_answer(self) -> None:
        """Wait for a new answer. If it is another server's, or none comes, the task is cut."""
        since = self.state.clock.now()
        self.ask()
        while self._checked_at <= since or asyncio.current_task() not in self.visits:
            await self._answered.wait()

    def _wake_waiters(self) -> None:
        if not self._waiters:
            return
        now, primary = self.state.clock.now(), self._primary
        longest = max(primary.late_after, self.late_after) + _CATCH_UP
        waiters, self._waiters = self._waiters, []
        is_hopeful: dict[float, bool] = {}  # by `max_lag`, which most waiters have in common
        for waiter in waiters:
            began, max_lag, future = waiter
            if future.done():
                continue
            if self.is_fresh(began, max_lag):
                future.set_result(True)
                continue
            if max_lag not in is_hopeful:
                is_hopeful[max_lag] = self.is_worth_trying(now, max_lag)
            if is_hopeful[max_lag] and now <= began + longest:
                self._waiters.append(waiter)
            else:
                future.set_result(False)
        if self._waiters:
            self.timer.fire_by(now + _CATCH_UP)
            if self._progress.ahead and not self.is_asking:
                self.ask()
            if self._progress.claim is not None and not primary.is_asking:
                primary.ask()

    def call_away(self) -> None:
        """Have all that is under way here start again elsewhere."""
        while self.visits:
            self.visits.popitem()[1][0].reschedule(-NEVER)

    # What the server says

    async def check(self, conn: Any) -> WalStatus:
        known = self._known
        status = await super().check(conn)
        if known is None or status.continues(known):
            self._refusals = 0
            return status
        self._refusals += 1
        if self._refusals > _MOST_REFUSALS and not any(
            entry.conn is not conn for entry in self.open_entries()
        ):
            self.disconnect()  # the address has moved for good, and the monitor must follow
            self.ask()
        if self.status is None and conn not in self._servers:
            self.call_away()  # none of those who wait for a connection may have this new one
        else:
            self.ask()
            raise ReplicaChanged(
                "the replica has restarted or been promoted, or its URL leads to several servers"
            )
        return status

    def connected(self, status: WalStatus) -> None:
        if self.status is not None and status.server != self.status.server:
            raise ReplicaChanged("the replica's URL leads to several servers")

    async def update(self) -> None:
        ahead = self._progress.ahead
        target = ahead[-1] if ahead else None
        status = await self.wal_status(target.status if target else None)
        for entry in self.entries_elsewhere(status):  # none of these will be lent again
            self.engine.lifecycle.retire_when_free(entry, CloseReason.FAILOVER)
        before, checked_at = self._known, self._checked_at
        if before is not None and not status.continues(before):
            self._forget()
            self.call_away()
            if status.server != before.server and self.is_pooled:
                if status.server == self._former_server:
                    self._note_fault("a pooler spreads its transactions over several servers", "")
                self._former_server = before.server
        elif before is not None and before.timeline > status.timeline:
            status = status._replace(timeline=before.timeline)  # it has stopped streaming
        self.status = self._known = status
        self.is_pooled = self.connector.shares_sessions(self.conn)
        self._checked_at, self._answered_at = self.asked_at, self.state.clock.now()
        self._judge(target if status.has_commits else None)
        self.lag = max(self._checked_at - ahead[0].seen_at, 0) if ahead else 0.0
        if self._primary.is_down and self._has_all_known_commits(status):
            if status.position >= status.flushed:
                self._progress.presumed_complete_at = self._checked_at
            elif before is not None and status.has_replayed_all(before):
                self._progress.presumed_complete_at = checked_at

    def _has_all_known_commits(self, status: WalStatus) -> bool:
        """A primary that is down adds none, so a replica with these grows no staler."""
        received = (each.status.flushed for each in self._peers if each.status and each.is_usable)
        has_most = max(status.position, status.flushed) >= max(received, default=0)
        return has_most and not self._progress.ahead

    def updated(self) -> None:
        if self.state.connect_error is not None and not self.open_entries():
            self.engine.filler.balance(rejected=1)  # no read will come to ask for a connection
        if self._distrust is None and not self._progress.is_confirmed:
            self._primary.ask()
        self._answered.set()
        self._answered.clear()
        self._wake_waiters()
        self._changed()

    def failed(self, error: BaseException) -> None:
        self._error = describe(error)
        visits = dict(self.visits)
        self.call_away()
        for entry, lease in list(self.state.bag.lent.items()):  # or each would await its rollback
            if lease.is_scoped and lease.task in visits and lease.since >= visits[lease.task][1]:
                self.engine.lifecycle.revoke(entry, CloseReason.INTERRUPTED, self._error)
        if isinstance(error, TimeoutError) and self.failures == 1:
            self.engine.lifecycle.retire_all(CloseReason.PING_FAILED)
        if self.failures == 2 or isinstance(error, TimeoutError):
            self.state.warn_of_failure("replica", "reads go elsewhere until it answers", error)
        self._changed()

    def stop(self) -> None:
        super().stop()
        self.timer.close()
        if self.is_pooled and not self.state.clock.loop.is_closed():
            self.call_away()  # their results can no longer be confirmed

    def disconnect(self) -> None:
        super().disconnect()
        self._forget()
        if not self.state.clock.loop.is_closed():
            self._wake_waiters()

    def _forget(self) -> None:
        self._progress.forget()
        self.status, self.is_usable = None, False

    # What the primary says

    def primary_changed(self) -> None:
        if self._primary.status is not None:
            self._progress.presumed_complete_at = -NEVER
        if self._primary.mark is not None:
            self._progress.add(self._primary.mark)
        self._judge(None)
        self._wake_waiters()

    def _note_fault(self, why: str, server: str) -> None:
        if (mark := self._primary.mark) is not None:
            self._proven_fault = why, mark.status.server, server

    def _judge(self, also_reached: Mark | None) -> None:
        """Work out whether its positions can be compared with the primary's, and compare them."""
        status, primary, progress = self.status, self._primary, self._progress
        if status is None or primary.mark is None:
            return
        why = status.why_not_standby_of(primary.mark.status)
        if why is None and self._proven_fault is not None:
            fault, its_primary, server = self._proven_fault
            if its_primary == primary.mark.status.server and server in ("", status.server):
                why = fault
        if why is None:
            progress.advance(status, also_reached)
            if primary.status is not None and not progress.confirm(
                status, primary.status, primary.status_asked_at, self.state.clock.now()
            ):
                why = "it is ahead of the primary, so it follows another copy of the cluster"
                self._note_fault(why, status.server)
        if why != self._distrust:
            self._distrust = why
            if why is not None:
                progress.forget()
                self.state.events.log(logging.WARNING, "not used for reads, as %s", why)
        can_lend = self.state.connect_error is None or bool(self.open_entries())
        self.is_usable = why is None and can_lend and (progress.is_confirmed or primary.is_down)
        if why is not None or not can_lend:
            self.call_away()

    def is_settled(self) -> bool:
        """Whether it is ready for reads, or has shown why it is not."""
        state = self.state
        if self.failures or self._distrust or state.connect_error:
            return True
        return self.is_usable and (state.successes > 0 or not state.bag.connecting)

    def report(self) -> tuple[ReplicaStatus, str, float | None]:
        """Its status, the reason for that, and its lag if that is known."""
        status = self.status  # this may run in another thread
        if status is None:
            return "unreachable", self._error, None
        if self._primary.mark is None:
            return "untrusted", "the primary has not answered yet", None
        if self._distrust is not None:
            return "untrusted", self._distrust, None
        lag = self.lag
        if self._progress.reached is None and self._progress.presumed_complete_at > -NEVER:
            lag = max(lag, self._checked_at - self._progress.presumed_complete_at)
        if not self.is_usable and (error := self.state.connect_error) is not None:
            return "unreachable", describe(error), None
        return "ready", "replay is paused" if status.is_paused else "", lag
