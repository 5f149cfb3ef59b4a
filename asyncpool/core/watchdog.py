"""Noticing a blocked event loop, a process that was frozen, and borrowers that have gone."""

from __future__ import annotations

import time

from asyncpool.base.clock import NEVER, Alarm
from asyncpool.core.bag.entry import FinishedTask
from asyncpool.core.lifecycle import Upkeep
from asyncpool.core.state import Runtime

_PULSE = 0.5  # a pulse that is this late is a stall, so every block of a second is seen
_JUMP = 1.0


class Watchdog:
    """Compares the loop's clock with its own timers and with the wall clock."""

    def __init__(self, runtime: Runtime, upkeep: Upkeep) -> None:
        self._runtime = runtime
        self._upkeep = upkeep
        self.alarm = Alarm(runtime.clock, self.pulse)
        self._pulse_due = NEVER
        # The wall clock less the loop's. Borrowers compare it too, as after a freeze one may
        # come before the next pulse.
        self.skew_limit = NEVER

    def pulse(self) -> None:
        runtime = self._runtime
        if runtime.stopping:  # in a forked child, the parent's timer may still be set
            return
        now = runtime.clock.now()
        late = now - self._pulse_due
        self._pulse_due = now + _PULSE
        self.alarm.ring_by(self._pulse_due)
        self.check_clock()
        for loan in runtime.bag.loans():
            if loan.task is not None and loan.task.done():
                loan.task = FinishedTask(loan.task.get_name())
        if late >= _PULSE:
            runtime.counters.loop_stalls += 1
            runtime.events.warn("stall", "the event loop was blocked for at least %.1fs", late)
            runtime.events.emit("on_loop_stall", late)

    def check_clock(self) -> None:
        runtime = self._runtime
        skew = time.time() - runtime.clock.now()
        previous, self.skew_limit = self.skew_limit - _JUMP, skew + _JUMP
        if skew - previous >= _JUMP:
            self._upkeep.doubt_all()
            runtime.counters.clock_jumps += 1
            runtime.events.warn(
                "clock",
                "the clock jumped %.1fs, or the process was frozen; checking every connection",
                skew - previous,
            )
            runtime.emit_soon("on_clock_jump", skew - previous)
