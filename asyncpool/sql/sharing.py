"""Choosing which reads share a connection.

A batch is one lease. The read that gets a connection takes along the reads that are queued, and
those that come in the same turn of the loop. The connection goes back as soon as they have been
answered, so readers and borrowers wait in one queue, with the same timeouts and limits.

Only statements that have been quick and small share. A batch that turns out otherwise is cancelled,
and its reads are sent again.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, Protocol

from asyncpool.base.batch import ReadBatch, Rows
from asyncpool.core.lease import Lease
from asyncpool.core.state import State
from asyncpool.sql.profiles import Profile, Profiles
from asyncpool.sql.reader import Read

# With fewer reads under way than this, a batch costs more than it saves.
_FEWEST_READS = 4
_MOST_READS = 128
_MOST_BYTES_SENT, _MOST_BYTES_RECEIVED = 256 * 1024, 2048 * 1024
# The server's time for a batch: the most while a connection is idle, and the most at all.
_SHORT_BATCH, _LONGEST_BATCH = 0.0005, 0.004
# Whether each attempt may share. After these, a read takes a plain lease.
_ATTEMPTS = (True, True, False)


class LeasedReads(Protocol):
    """Runs reads that have a connection to themselves."""

    def new_lease(self, read: Read) -> Lease[Any]: ...

    def run_on(
        self, lease: Lease[Any], read: Read, operation: Callable[[], Awaitable[Any]] | None = None
    ) -> Awaitable[Any]:
        """Run `read`, or `operation` in its place, and end the lease."""


class _Joined(Exception):
    """Takes a read out of the queue, as it has been put in a batch."""

    def __init__(self, batch: ReadBatch, answer: asyncio.Future[Rows]) -> None:
        self.batch, self.answer = batch, answer


class Sharing:
    """Runs one pool's reads, on a driver that has batches."""

    def __init__(
        self, state: State, reads: LeasedReads, new_batch: Callable[[Any], ReadBatch | None]
    ) -> None:
        self._state = state
        self._reads = reads
        self._new_batch = new_batch
        self._profiles = Profiles()
        self._running = 0
        self._newest: _SharedLease | None = None
        self._queued: dict[Lease[Any], tuple[Read, Profile]] = {}  # those that may share

    async def run(self, read: Read) -> Any:
        profile = self._profiles.get(hash(read.sql))
        self._running += 1
        plain = None
        try:
            for may_share in _ATTEMPTS:
                if profile is None or profile.plain_runs_left:
                    break
                shared = self._newest
                if may_share and shared is not None and (answer := shared.join(read, profile)):
                    rows = await _rows_of(shared.batch, read, answer)
                elif profile.can_share and not (may_share and self._is_busy()):
                    break
                else:
                    lease = self._reads.new_lease(read)
                    try:
                        batch = await self._borrow(lease, read, profile if may_share else None)
                    except _Joined as joined:
                        waiting = _rows_of(joined.batch, read, joined.answer)
                    else:
                        if batch is None:
                            plain = lease
                            break
                        waiting = self._start(lease, batch, read, profile, may_share)
                    rows = await waiting
                if rows is not None:
                    if read.method == "fetch":
                        return rows
                    return (rows[0] if read.method == "fetchrow" else rows[0][0]) if rows else None
            if plain is None:
                if profile is not None and profile.plain_runs_left:
                    profile.plain_runs_left -= 1
                plain = self._reads.new_lease(read)
                await plain.__aenter__()
            now = self._state.clock.now
            sent_at = now()
            result = await self._reads.run_on(plain, read)
            count = len(result) if read.method == "fetch" else 1
            self._profiles.note_plain_run(read.sql, now() - sent_at, count)
            return result
        finally:
            self._running -= 1

    def _is_busy(self) -> bool:
        """Whether a batch is worth starting: others are likely to join, or would have to wait."""
        idle = len(self._state.bag.idle)
        return self._running >= _FEWEST_READS or idle == 0 or (idle == 1 and self._running > 1)

    async def _borrow(
        self, lease: Lease[Any], read: Read, profile: Profile | None
    ) -> ReadBatch | None:
        """Get a connection, and on it a batch of this read, if it can be in one."""
        if profile is not None:
            self._queued[lease] = read, profile
        try:
            await lease.__aenter__()
        finally:
            self._queued.pop(lease, None)
        # The hook may have set the session up for this borrower alone.
        batch = None if self._state.config.setup else self._new_batch(lease.conn)
        if batch is not None and batch.add(read.method, read.sql, read.args, read.settings):
            return batch
        return None

    def _start(
        self, lease: Lease[Any], batch: ReadBatch, read: Read, profile: Profile, may_share: bool
    ) -> Awaitable[Rows]:
        if not (may_share and profile.can_share):
            run = functools.partial(self._run_alone, lease, batch, profile)
            if batch.is_observed:
                run = functools.partial(batch.observe, read.method, read.sql, read.args, run)
            return self._reads.run_on(lease, read, run)
        shared = self._newest = _SharedLease(self._state, self._profiles, lease, batch)
        first = shared.enlist(profile, None)
        now, handoff = self._state.clock.now(), self._state.bag.handoff
        for waiter, queued in list(itertools.islice(self._queued.items(), _MOST_READS)):
            if not waiter.future.done() and (answer := shared.join(*queued, now - waiter.since)):
                del self._queued[waiter]
                handoff.fail(waiter, lambda _: _Joined(batch, answer))
        return _rows_of(batch, read, first)

    async def _run_alone(self, lease: Lease[Any], batch: ReadBatch, profile: Profile) -> Rows:
        """A batch of one shows how long its statement runs on the server."""
        now = self._state.clock.now
        sent_at = now()
        if await batch.send(None):
            took = now() - sent_at
            for rows, cost, size in batch.answers():
                self._profiles.note_round_trip(took - cost)
                profile.note_run(cost, size)
                if rows is not None:
                    return rows
        profile.note_error()
        return None


def _rows_of(batch: ReadBatch, read: Read, answer: asyncio.Future[Rows]) -> Awaitable[Rows]:
    if batch.is_observed:
        return batch.observe(read.method, read.sql, read.args, lambda: answer)
    return answer


class _SharedLease:
    """One batch, from its first read until its connection has been given back."""

    def __init__(
        self, state: State, profiles: Profiles, lease: Lease[Any], batch: ReadBatch
    ) -> None:
        self.batch = batch
        self._state = state
        self._profiles = profiles
        self._lease = lease
        self._loop = state.clock.loop
        # Each with how long it waited, or None for the one whose lease this is.
        self._members: list[tuple[asyncio.Future[Rows], Profile, float | None]] = []
        self._cost = 0.0
        self._is_open = True
        self._timer: asyncio.TimerHandle | None = None
        lease.is_scoped = False  # its first read may leave before the others
        # It starts on the loop's next turn, and no caller's cancellation can reach it.
        self._task = self._loop.create_task(self._send(), name="asyncpool reads", context=Context())
        self._task.add_done_callback(self._finish, context=Context())  # even if it never starts
        state.tasks.add(self._task)

    def join(self, read: Read, profile: Profile, waited: float = 0) -> asyncio.Future[Rows] | None:
        """Add a read, if there is room and it can share. Returns the future of its rows."""
        if (
            self._is_open
            and profile.can_share
            and self.batch.add(read.method, read.sql, read.args, read.settings)
        ):
            return self.enlist(profile, waited)
        return None

    def enlist(self, profile: Profile, waited: float | None) -> asyncio.Future[Rows]:
        """Count in the read that was added to the batch last."""
        answer: asyncio.Future[Rows] = self._loop.create_future()
        self._members.append((answer, profile, waited))
        self._cost = cost = self._cost + profile.cost
        if (
            (cost >= _SHORT_BATCH and (self._state.bag.idle or cost >= _LONGEST_BATCH))
            or len(self._members) >= _MOST_READS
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
        self._timer = clock.call_later(self._profiles.late_after(sent_at), self._check)
        took = None
        try:
            if await lease.track(self.batch.send(self._limit_reply)):
                took = clock.now() - sent_at
        except Exception:
            pass  # each read is sent again, and finds out for itself
        finally:
            self._finish(took=took)

    def _check(self) -> None:
        if self.batch.has_input():  # it is the loop that is late
            self._timer = self._state.clock.call_later(0, self._check)
        else:
            self._profiles.note_late(self._state.clock.now())
            self._give_up()

    def _limit_reply(self, size: int) -> None:
        if size > _MOST_BYTES_RECEIVED:
            self._give_up()

    def _give_up(self) -> None:
        # The server sends nothing until the end, so any of them may be the one at fault.
        for _, profile, _ in self._members:
            profile.can_share = False
        self._task.cancel()

    def _finish(self, _: object = None, took: float | None = None) -> None:
        state, members = self._state, self._members
        self._is_open, self._members = False, []
        state.tasks.discard(self._task)
        if not members:
            return
        if self._timer is not None:
            self._timer.cancel()
        answers, answered, total_cost = self.batch.answers(), 0, 0.0
        try:
            for (answer, profile, _), (rows, cost, size) in zip(members, answers, strict=False):
                answered += 1
                total_cost += cost
                profile.note_run(cost, size)
                if not answer.done():
                    answer.set_result(rows)
            if took is not None:
                self._profiles.note_round_trip(took - total_cost)
            elif answered < len(members) and not self._task.cancelling():
                members[answered][1].note_error()
        finally:
            for answer, _, _ in members[answered:]:
                if not answer.done():
                    answer.set_result(None)
            held = state.clock.now() - self._lease.since
            self._lease.end()
        self._count([waited for _, _, waited in members[1:answered] if waited is not None], held)

    def _count(self, waits: list[float], held: float) -> None:
        """To the statistics and the listeners, each read that joined is a lease."""
        counters, events = self._state.counters, self._state.events
        counters.batched_reads += len(waits)
        counters.request_time += sum(waits)
        counters.checkout_time += held * len(waits)
        for waited in waits if events.listeners else ():
            events.emit("on_acquire", waited)
            events.emit("on_release", held)
