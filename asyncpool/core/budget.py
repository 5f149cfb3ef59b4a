"""The limit that the pools of a group share: which of them may connect, and which must close."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
from collections import deque
from typing import TYPE_CHECKING

from asyncpool.base.clock import NEVER, Clock, Timer
from asyncpool.base.errors import PoolError
from asyncpool.base.stats import CloseReason
from asyncpool.core.diagnosis import holder_of
from asyncpool.core.filler import CONNECT_LATE_AFTER

if TYPE_CHECKING:
    from asyncpool.core.share import Share

# While the queue cannot move, it looks this often for something to take back.
_RECLAIM_EVERY = 0.25
_POOLS_SHOWN = 5


class Budget:
    """Gives each slot to the pool whose waiter is oldest. All of it is synchronous.

    Waiters stay in their own pool's queue. Each pool has one place in the queue here: that of its
    oldest waiter with no connection on its way. Only the pools that hold a slot are ever scanned.
    """

    def __init__(self, name: str, max_total: int) -> None:
        self.name = name
        self.max_total = max_total
        # Slots taken, from the start of a connect to the end of a close. Never above `max_total`.
        self._held = self._closing = 0
        self._holders: dict[Share, None] = {}
        # Who gets the slots that are being closed, in order. Never more than will be free.
        self._promised: deque[Share] = deque()
        # A heap. An item counts only while it has its share's `place`.
        self._queue: list[tuple[float, int, Share]] = []
        self._tie_breaks = itertools.count()
        self._last_place = -NEVER
        self._connect_times: deque[float] = deque(maxlen=4)  # of the latest that worked
        self.late_after = CONNECT_LATE_AFTER  # longer if all the group's connects are slow
        self._clock = Clock()
        self._timer = Timer(self._clock, self._reclaim)
        self._reclaimed_at = -NEVER
        #: The connections beyond `max_total` that ask about stalled statements, and since when.
        self.extras: dict[object, float] = {}
        self.loop: asyncio.AbstractEventLoop | None = None

    def require_own_loop(self) -> None:
        """Take the running loop as the group's, or raise if it has another."""
        loop = asyncio.get_running_loop()
        if self.loop is None:
            self.loop = loop
            self._clock.attach(loop)
        elif loop is not self.loop:
            raise PoolError(
                f"{self.name} was opened on another event loop. A group serves one loop and one "
                "thread: open it on the loop that uses it"
            )

    def close(self) -> None:
        self._timer.close()
        self._queue.clear()

    def next_place(self, now: float) -> float:
        """A place at the back of the queue: the time, made later than any place before it."""
        self._last_place = max(now, math.nextafter(self._last_place, NEVER))
        return self._last_place

    def note_connect(self, took: float) -> None:
        self._connect_times.append(took)
        self.late_after = max(CONNECT_LATE_AFTER, 2 * min(self._connect_times))

    @property
    def has_free_slot(self) -> bool:
        return self._held < self.max_total

    @property
    def has_room_to_retry(self) -> bool:
        """Whether pools whose last connect hung hold less than their quarter of the slots."""
        retries = sum(len(share.bag.connecting) for share in self._holders if share.has_hung)
        retries += sum(share.has_hung for share in self._promised)
        return retries < max(1, self.max_total // 4)

    def admit_extra(self, key: object) -> bool:
        """Allow one extra connection at a time. Each that gets no answer makes way for two more."""
        now = self._clock.now()
        late = sum(now - began >= self.late_after for began in self.extras.values())
        if len(self.extras) <= 2 * late:
            self.extras[key] = now
        return key in self.extras

    def is_first_holder(self, share: Share) -> bool:
        return next(iter(self._holders), share) is share

    def update(self, share: Share) -> None:
        """Take note of what `share` now holds and wants."""
        held, closing = len(share.bag.entries), len(share.bag.closing)
        self._held += held - share.held
        self._closing += closing - share.closing
        share.held, share.closing = held, closing
        if held:
            self._holders[share] = None
        else:
            self._holders.pop(share, None)
        place = share.find_place()
        if place not in (share.place, NEVER):
            heapq.heappush(self._queue, (place, next(self._tie_breaks), share))
        share.place = place

    def serve(self) -> Share | None:
        """Give out the slots that are free, closing or idle. Returns the pool that is next."""
        while True:
            while self._promised and self.has_free_slot:
                share = self._promised.popleft()
                share.promised -= 1
                if share.find_place() != NEVER:
                    share.connect()
                self.update(share)
            first = self._first()
            if first is None:
                return None
            is_spent = self._held - self._closing + len(self._promised) >= self.max_total
            if is_spent and not self._close_longest_idle():
                self._timer.fire_by(self._reclaimed_at + _RECLAIM_EVERY)
                return first
            self._promised.append(first)
            first.promised += 1
            self.update(first)

    def _first(self) -> Share | None:
        while self._queue:
            place, _, share = self._queue[0]
            if place == share.place == share.find_place():
                return share
            heapq.heappop(self._queue)
            if place == share.place:  # its waiter has been served, or has left
                self.update(share)
        return None

    def _close_longest_idle(self) -> bool:
        idle = [
            (entry, share)
            for share in self._holders
            if share.bag.idle and share.can_spare_idle
            for entry in share.bag.idle.values()
        ]
        if not idle:
            return False
        entry, share = min(idle, key=lambda pair: pair[0].idle_since)
        share.engine.lifecycle.retire(entry, CloseReason.MAX_TOTAL)
        self.update(share)
        return True

    def _reclaim(self) -> None:
        """Take slots back from connects that hang, from overdue leases and from a deadlock."""
        self._reclaimed_at = now = self._clock.now()
        self._queue = sorted(item for item in self._queue if item[0] == item[2].place)
        late = [(entry, share) for share in self._holders for entry in share.late_connects(now)]
        late.sort(key=lambda pair: pair[0].created_at)
        # The older half may only be slow, as when a great many began together.
        for entry, share in reversed(late[len(late) // 2 :]):
            if self.serve() is not None and entry in share.bag.connecting:
                share.give_up_connect(entry, now)
        if self.serve() is not None:
            for share in list(self._holders):
                if share.engine.housekeeper.has_overdue:
                    share.engine.housekeeper.run()
            self._break_deadlock()

    def _break_deadlock(self) -> None:
        """Fail the newest waiter if every slot is lent to a task that is waiting for another."""
        leases = [lease for share in self._holders for lease in share.bag.lent.values()]
        if len(leases) < self.max_total or not all(lease.is_scoped for lease in leases):
            return
        tasks = {lease.task for lease in leases}
        waiting = [
            (waiter, share)
            for share in {*self._holders, *(item[2] for item in self._queue)}
            for task in share.bag.waiters.keys() & tasks
            if not (waiter := share.bag.waiters[task]).future.done()
        ]
        if len(waiting) == len(tasks):
            waiter, share = max(waiting, key=lambda pair: pair[0].place)
            share.bag.handoff.fail(waiter, share.engine.admission.all_held_error)

    def explain(self) -> str:
        """Lines that say which pools hold the slots, the largest first."""
        shares = heapq.nlargest(_POOLS_SHOWN, self._holders, key=lambda share: share.held)
        text = f"\n  {self.name} has {self._held} connections (max_total {self.max_total}):"
        for share in shares:
            state = share.engine.state
            text += f"\n    {state.config.name}: {share.engine.explainer.counts()}"
            if lease := next(iter(share.bag.lent.values()), None):
                text += f"; the longest {holder_of(state, lease)}"
        if others := len(self._holders) - len(shares):
            rest = self._held - sum(share.held for share in shares)
            text += f"\n    {rest} more in {others} other pools"
        return text
