"""One batch of reads, from its first read until its connection has been given back.

The server holds its replies back until the end, so in a late batch any read may be the slow one.
All are sent again, and then each reply is asked for at once. If that batch is late too, the first
read with no reply is the one. It leaves for a connection of its own, as does a read that fails.
"""

from __future__ import annotations

import asyncio
from contextvars import Context
from typing import Any

from asyncpool.base.batch import ReadBatch, Rows
from asyncpool.core.lease import Lease
from asyncpool.core.state import State
from asyncpool.sql.profiles import Profile, Profiles
from asyncpool.sql.reader import Read

MOST_READS = 128
#: After being in this many batches, a read takes a connection to itself.
MOST_BATCHES = 8
_MOST_BYTES_SENT, _MOST_BYTES_RECEIVED = 256 * 1024, 2048 * 1024
# The server's time for a batch: the most while a connection is idle, and the most at all.
_SHORT_BATCH, _LONGEST_BATCH = 0.0005, 0.004

#: A read's answer, the read, its profile, and how long it waited.
_Member = tuple[asyncio.Future[Rows], Read, Profile, float]


class SharedLease:
    """It is sent on the loop's next turn, by a task that no caller's cancellation can reach."""

    def __init__(
        self, state: State, profiles: Profiles, lease: Lease[Any], batch: ReadBatch
    ) -> None:
        self.batch = batch
        self._state = state
        self._profiles = profiles
        self._lease = lease
        self._loop = loop = state.clock.loop
        self._members: list[_Member] = []  # the lease is the first one's
        self._cost = 0.0
        self._is_open = True
        self._is_resent = False
        self._is_culprit_known = True  # as the first read with no reply, if there is one
        self._timer: asyncio.TimerHandle | None = None
        lease.is_scoped = False  # its first read may leave before the others
        # Not create_task: an eager factory would send the batch before any read had joined.
        context = Context()
        self._task = asyncio.Task(self._send(), loop=loop, name="asyncpool reads", context=context)
        self._task.add_done_callback(self._finish, context=context)  # even if it never starts
        state.tasks.add(self._task)

    def join(self, read: Read, profile: Profile, waited: float = 0) -> asyncio.Future[Rows] | None:
        """Add a read, if there is room and it can share. Returns the future of its rows."""
        if (
            self._is_open
            and profile.can_share
            and self.batch.add(read.method, read.sql, read.args, read.settings)
        ):
            return self.enlist(read, profile, waited)
        return None

    def enlist(self, read: Read, profile: Profile, waited: float = 0) -> asyncio.Future[Rows]:
        """Count in the read that was added to the batch last."""
        answer: asyncio.Future[Rows] = self._loop.create_future()
        self._members.append((answer, read, profile, waited))
        self._cost = cost = self._cost + profile.cost
        if read.batches:
            self._is_resent = True
        if (
            (cost >= _SHORT_BATCH and (self._state.bag.idle or cost >= _LONGEST_BATCH))
            or len(self._members) >= MOST_READS
            or self.batch.size >= _MOST_BYTES_SENT
        ):
            self._is_open = False
        return answer

    async def _send(self) -> None:
        clock, lease = self._state.clock, self._lease
        self._is_open = False
        if len(self._members) > 1:
            lease.label = f"{len(self._members)} reads"
        sent_at = clock.now()
        limit = self._profiles.late_after(self._is_resent) + self._cost
        self._timer = clock.call_later(limit, self._check)
        took = None
        try:
            if await lease.track(self.batch.send(self._limit_reply, flush=self._is_resent)):
                took = clock.now() - sent_at
        except Exception:
            pass  # each read is sent again, and finds out for itself
        finally:
            self._finish(took=took)

    def _check(self) -> None:
        if self.batch.has_input():  # it is the loop that is late
            self._timer = self._state.clock.call_later(0, self._check)
        else:
            self._profiles.note_late()
            self._is_culprit_known = self._is_resent or len(self._members) == 1
            self._task.cancel()

    def _limit_reply(self, size: int) -> None:
        if size > _MOST_BYTES_RECEIVED:
            self._task.cancel()

    def _finish(self, _: object = None, took: float | None = None) -> None:
        state, members = self._state, self._members
        self._is_open, self._members = False, []
        state.tasks.discard(self._task)
        if not members:
            return
        if self._timer is not None:
            self._timer.cancel()
        answered, total_cost, scale = 0, 0.0, self._profiles.scale
        try:
            answers = zip(members, self.batch.answers(), strict=False)
            for (answer, read, profile, _), (rows, cost, size) in answers:
                answered += 1
                total_cost += cost
                profile.note_run(cost / scale, size)
                if rows is None:  # a codec has failed
                    read.batches = MOST_BATCHES
                if not answer.done():
                    answer.set_result(rows)
            if took is not None:
                self._profiles.note_round_trip(took - total_cost)
        finally:
            if answered < len(members):
                self._send_again(members[answered:])
            held = state.clock.now() - self._lease.since
            self._lease.end()
        self._count([member[-1] for member in members[1:answered]], held)

    def _send_again(self, members: list[_Member]) -> None:
        if self._is_culprit_known:
            _, read, profile, _ = members[0]
            read.batches = MOST_BATCHES
            if self._task.cancelling():
                profile.forget_cost()
            else:
                profile.note_error()
        else:
            for answer, _, profile, _ in members:
                if answer.done():  # it was abandoned, so no later batch will show if it is slow
                    profile.forget_cost()
        # Those that can share go first, or the slow ones might take every connection.
        for answer, *_ in sorted(members, key=lambda member: not member[2].can_share):
            if not answer.done():
                answer.set_result(None)

    def _count(self, waits: list[float], held: float) -> None:
        """To the statistics and the listeners, each read that joined is a lease."""
        counters, events = self._state.counters, self._state.events
        counters.batched_reads += len(waits)
        counters.request_time += sum(waits)
        counters.checkout_time += held * len(waits)
        for waited in waits if events.listeners else ():
            events.emit("on_acquire", waited)
            events.emit("on_release", held)
