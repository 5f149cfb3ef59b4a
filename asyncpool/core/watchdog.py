"""Noticing a blocked event loop, a frozen process, closed sockets and borrowers that have gone."""

from __future__ import annotations

import time

from asyncpool.base.clock import NEVER, Timer
from asyncpool.core.lifecycle import Lifecycle
from asyncpool.core.stalls import StallMonitor
from asyncpool.core.state import State

_TICK = 0.5  # a tick that is this late is a stall, so every block of a second is seen
_JUMP = 1.0


class Watchdog:
    """Compares the loop's clock with its own timers and with the wall clock."""

    def __init__(self, state: State, lifecycle: Lifecycle, stalls: StallMonitor | None) -> None:
        self._state = state
        self._lifecycle = lifecycle
        self._stalls = stalls
        self.timer = Timer(state.clock, self.tick)
        self._tick_due = NEVER
        # The wall clock less the loop's. Borrowers compare it too, as after a freeze one may
        # come before the next tick.
        self.skew_limit = NEVER

    def tick(self) -> None:
        state = self._state
        if state.stopping:  # in a forked child, the parent's timer may still be set
            return
        if state.share is not None and not state.share.needs_ticks:
            self.stop()
            return
        now = state.clock.now()
        late = now - self._tick_due
        self._tick_due = now + (_TICK if self._stalls is None else self._stalls.interval)
        self.timer.fire_by(self._tick_due)
        self.check_clock()
        self._lifecycle.check_disconnected()
        for lease in state.bag.lent.values():
            if not isinstance(lease.task, str | None) and lease.task.done():
                lease.task = lease.task.get_name()  # its result could keep a lost handle alive
        if self._stalls is not None:
            self._stalls.tick(now)
        if state.share is not None:
            state.changed()
        if late >= _TICK and self._is_reporter():
            state.counters.loop_stalls += 1
            state.events.warn("stall", "the event loop was blocked for at least %.1fs", late)
            state.events.emit("on_loop_stall", late)

    def stop(self) -> None:
        """Stop ticking, and take the time until the next tick for no stall or jump."""
        self.timer.cancel()
        self._tick_due = self.skew_limit = NEVER
        if self._stalls is not None:
            self._stalls.stop()

    def _is_reporter(self) -> bool:
        """All the pools of a group see the same stalls and jumps, so only one reports them."""
        share = self._state.share
        return share is None or share.budget.is_first_holder(share)

    def tick_soon(self) -> None:
        if not self._state.stopping:
            self.timer.fire_by(self._state.clock.now())

    def check_clock(self) -> None:
        state = self._state
        skew = time.time() - state.clock.now()
        previous, self.skew_limit = self.skew_limit - _JUMP, skew + _JUMP
        if skew - previous >= _JUMP:
            self._lifecycle.check_all()
            if not self._is_reporter():
                return
            state.counters.clock_jumps += 1
            state.events.warn(
                "clock",
                "the clock jumped %.1fs, or the process was frozen; checking every connection",
                skew - previous,
            )
            state.emit_soon("on_clock_jump", skew - previous)
