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
from contextvars import Context, copy_context
from typing import Any, Protocol

from asyncpool.base.batch import ReadBatch, Rows
from asyncpool.base.connector import SqlConnector
from asyncpool.core.lease import Lease
from asyncpool.core.state import State
from asyncpool.sql.profiles import Profile, Profiles
from asyncpool.sql.reader import Read
from asyncpool.sql.shared_lease import MOST_BATCHES, MOST_READS, SharedLease

# With fewer reads under way than this, a batch costs more than it saves.
_FEWEST_READS = 4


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

    def __init__(self, state: State, reads: LeasedReads, connector: SqlConnector[Any]) -> None:
        self._state = state
        self._reads = reads
        self._connector = connector
        self._profiles = Profiles()
        self._running = 0
        self._newest: SharedLease | None = None
        # A codec may read its caller's context variables.
        self._queued: dict[Lease[Any], tuple[Read, Profile, Context]] = {}

    async def run(self, read: Read) -> Any:
        profile = self._profiles[hash(read.sql)]
        self._running += 1
        try:
            while True:
                shared, may_share = self._newest, read.batches < MOST_BATCHES
                if may_share and shared is not None and (answer := shared.join(read, profile)):
                    batch = shared.batch
                else:
                    lease = self._reads.new_lease(read)
                    if may_share and profile.can_share and not self._is_busy():
                        await lease.__aenter__()
                        break
                    try:
                        own = await self._borrow(lease, read, profile, may_share)
                    except _Joined as joined:
                        batch, answer = joined.batch, joined.answer
                    else:
                        if own is None:
                            break
                        if not (may_share and profile.can_share):
                            run = functools.partial(self._run_alone, lease.conn, own, read, profile)
                            return await self._reads.run_on(lease, read, run)
                        batch, answer = own, self._start(lease, own, read, profile)
                rows = await (_observe(batch, read, answer) if batch.is_observed else answer)
                if rows is not None:
                    return _result(read, rows)
                read.batches += 1
            now = self._state.clock.now
            sent_at, runs_left = now(), profile.plain_runs_left
            try:
                result = await self._reads.run_on(lease, read)
            except Exception:
                profile.note_error()  # if it failed while being measured, it would run twice
                raise
            count = len(result) if read.method == "fetch" else 1
            passed_by = (runs_left - profile.plain_runs_left) / self._state.config.max_size
            if profile.note_plain_run(now() - sent_at, count, passed_by):
                self._profiles.note_late()
            return result
        finally:
            self._running -= 1

    def _is_busy(self) -> bool:
        """Whether a batch is worth starting: others are likely to join, or would have to wait."""
        idle = len(self._state.bag.idle)
        return self._running >= _FEWEST_READS or idle == 0 or (idle == 1 and self._running > 1)

    async def _borrow(
        self, lease: Lease[Any], read: Read, profile: Profile, may_share: bool
    ) -> ReadBatch | None:
        """Get a connection, and on it a batch of this read, if it can be in one."""
        if may_share:  # even if its statement cannot yet: that may change while it waits
            self._queued[lease] = read, profile, copy_context()
        try:
            await lease.__aenter__()
        finally:
            self._queued.pop(lease, None)
        if profile.plain_runs_left:
            profile.plain_runs_left -= 1
            return None
        # The hook may have set the session up for this borrower alone.
        batch = None if self._state.config.setup else self._connector.new_batch(lease.conn)
        if batch is not None and batch.add(read.method, read.sql, read.args, read.settings):
            return batch
        return None

    def _start(
        self, lease: Lease[Any], batch: ReadBatch, first: Read, first_profile: Profile
    ) -> asyncio.Future[Rows]:
        shared = self._newest = SharedLease(self._state, self._profiles, lease, batch)
        first_answer = shared.enlist(first, first_profile)
        now, handoff = self._state.clock.now(), self._state.bag.handoff
        oldest = list(itertools.islice(self._queued.items(), MOST_READS))
        for waiter, (read, profile, context) in oldest:
            if waiter.future.done():
                continue
            if answer := context.run(shared.join, read, profile, now - waiter.since):
                del self._queued[waiter]
                handoff.fail(waiter, lambda _: _Joined(batch, answer))
        return first_answer

    async def _run_alone(self, conn: Any, batch: ReadBatch, read: Read, profile: Profile) -> Any:
        """A batch of one shows how long its statement runs on the server."""
        measure = functools.partial(self._measure, batch, profile)
        if batch.is_observed:
            rows = await batch.observe(read.method, read.sql, read.args, measure)
        else:
            rows = await measure()
        if rows is not None:
            return _result(read, rows)
        # It keeps its connection: back in the queue, it could time out and lose its own error.
        profile.note_error()
        await self._connector.rollback(conn)
        return await self._connector.read(conn, read.method, read.sql, read.args, read.settings)

    async def _measure(self, batch: ReadBatch, profile: Profile) -> Rows:
        now = self._state.clock.now
        sent_at = now()
        if not await batch.send(None, flush=False):
            return None
        took = now() - sent_at
        [(rows, cost, size)] = batch.answers()
        self._profiles.note_round_trip(took - cost)
        profile.note_run(cost / self._profiles.scale, size)
        return rows


def _observe(batch: ReadBatch, read: Read, answer: asyncio.Future[Rows]) -> Awaitable[Rows]:
    return batch.observe(read.method, read.sql, read.args, lambda: answer)


def _result(read: Read, rows: list[Any]) -> Any:
    if read.method == "fetch":
        return rows
    return (rows[0] if read.method == "fetchrow" else rows[0][0]) if rows else None
