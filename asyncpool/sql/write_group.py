"""Queued writes that share the transaction and the commit of the one at the front."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import TYPE_CHECKING, Any

from asyncpool.base.errors import PoolClosed
from asyncpool.base.group_commit import GroupCommit, Write
from asyncpool.core.lease import CLEANUP_WAIT
from asyncpool.core.state import State

if TYPE_CHECKING:
    from asyncpool.sql.write_queue import WriteLease, WriteQueue

_MOST_FOLLOWERS = 256
# Writes that have not started by then go back to the queue, where their timeouts apply again.
_OPEN_FOR = 0.025


class WriteGroups:
    """Lets the queue's holder, the leader, run the writes of those next in line, its followers.

    A follower that is left undone goes back to the front of the queue, as if it had never left.
    """

    def __init__(self, queue: WriteQueue, state: State, driver: GroupCommit) -> None:
        self._queue, self._handoff, self._state, self._driver = queue, queue.handoff, state, driver
        self._limit = _MOST_FOLLOWERS  # lower while most of those taken have to be put back
        self.had_followers = False  # the last group did; if so, `lead` is worth a try

    async def lead(self, leader: WriteLease[Any]) -> Write | None:
        """Returns the leader's write if it is done. Otherwise the leader must run it alone."""
        if not self._handoff.waiters:
            self.had_followers = False
            await asyncio.sleep(0)  # the last group's callers may be about to write again
        first = self._write_of(leader) if self._may_lead(leader) else None
        if first is None or not (followers := self._take_followers()):
            return None
        conn, clock = leader.conn, self._state.clock
        unstarted, began = deque(followers), clock.now()
        settled = clock.loop.create_future()
        for follower in followers.values():
            follower.group_settled = settled

        def stop_adding() -> None:
            while True:
                try:
                    write = unstarted.pop()  # atomic, unlike a test followed by a pop
                except IndexError:
                    return
                self._put_back(followers.pop(write))

        def settle() -> None:
            timer.cancel()
            self._settle(followers, began)
            settled.set_result(None)

        timer = clock.call_later(_OPEN_FOR, stop_adding)
        try:
            await self._queue.start_writing(leader, self._driver.run, first, unstarted)
        except Exception:
            settle()
            raise
        except BaseException:
            self._driver.call_when_idle(conn, settle)  # the commit may be under way
            raise
        settle()
        return first if first.is_done else None

    def _may_lead(self, leader: WriteLease[Any]) -> bool:
        config = self._state.config
        has_hooks = config.setup is not None or callable(config.reset)  # these run for each lease
        is_fit = leader.conn is not None and not leader.is_outdated
        return is_fit and not (has_hooks or self._state.bag.paused)

    def _write_of(self, lease: WriteLease[Any]) -> Write | None:
        if lease.write is None and lease.statement is not None:
            lease.write = self._driver.new_write(*lease.statement)
            lease.statement = None
        return None if lease.write is None or lease.write.must_run_alone else lease.write

    def _take_followers(self) -> dict[Write, WriteLease[Any]]:
        """Take writes from the front of the queue, up to the first waiter that is anything else."""
        followers: dict[Write, WriteLease[Any]] = {}
        for lease in self._handoff.waiters.values():
            if len(followers) == self._limit or (write := self._write_of(lease)) is None:
                break
            write.is_cancelled, write.has_started = lease.future.cancelled, False
            followers[write] = lease
        for lease in followers.values():
            del self._handoff.waiters[lease.task]
            if lease.timer is not None:
                lease.timer.cancel()
        return followers

    def _settle(self, followers: dict[Write, WriteLease[Any]], began: float) -> None:
        done = [lease for write, lease in followers.items() if write.is_done]
        self.had_followers = bool(done)
        if len(done) < len(followers):
            self._limit = min(2 * len(done) + 2, _MOST_FOLLOWERS)
            for write, lease in reversed(followers.items()):
                if not write.is_done:
                    self._put_back(lease)
        else:
            self._limit = min(2 * self._limit, _MOST_FOLLOWERS)
        for lease in done:
            self._answer(lease, began - lease.since)

    def _answer(self, lease: WriteLease[Any], waited: float) -> None:
        """Wake a follower, and count it as a lease of no length: the time is the leader's."""
        if not lease.future.done():
            lease.future.set_result(None)
        counters, events = self._state.counters, self._state.events
        counters.handoffs += 1
        counters.wait_time += waited
        counters.request_time += waited
        if events.listeners:
            events.emit("on_acquire", waited)
            events.emit("on_release", 0.0)

    def _put_back(self, lease: WriteLease[Any]) -> None:
        state = self._state
        if state.stopping and not lease.future.done():
            lease.future.set_exception(PoolClosed(f"{state.config.name} is closed"))
        if lease.future.done():
            state.counters.wait_time += state.clock.now() - lease.since
        else:
            lease.timer = None
            self._handoff.put_nowait(lease)
            self._handoff.move_to_front(lease)
            if self._queue.holder is None:  # the pool has taken the leader's connection
                state.clock.call_soon(self._queue.wake_if_free)


async def wait_for_outcome(lease: WriteLease[Any]) -> None:
    """Let a cancelled follower's write be committed or lost before its caller goes on to look."""
    if lease.write is not None and lease.write.has_started and not lease.group_settled.done():
        await asyncio.wait([lease.group_settled], timeout=CLEANUP_WAIT)
