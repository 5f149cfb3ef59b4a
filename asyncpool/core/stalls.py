"""Statements that get no answer: when to ask the server about them, and when to give up.

A statement is cut only on evidence that has held for a while: the server says that it is doing
nothing for the connection, or does not answer a new one. Every other outcome is a sign of life.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from asyncpool.base.clock import NEVER
from asyncpool.base.stalls import StallProbe
from asyncpool.core.bag.entry import Entry
from asyncpool.core.filler import Filler
from asyncpool.core.lifecycle import Lifecycle
from asyncpool.core.lock_waits import LockWaits
from asyncpool.core.look import Look
from asyncpool.core.state import State

if TYPE_CHECKING:
    from asyncpool.core.lease import Lease

_FIRST_LOOK_AFTER = 1.0
_USUAL_TIMEOUT = 15.0  # without `stall_timeout`, the looks for lock waits keep to this one's pace
_SHORTEST_TICK, _LONGEST_TICK = 0.01, 0.5
_LATE_TICK = 0.1
_MOST_ENDINGS = 5
_UNANSWERED = "a new connection got no answer either"


@dataclass(eq=False)
class Stall:
    """A call whose connection has moved no data since the last tick. Times are the monitor's."""

    entry: Entry
    conn: Any
    progress: object
    seen_at: float
    alive_at: float  # the last sign of life
    address: Hashable = None  # set before its first look
    looked_at: float = -NEVER
    evidence: str | None = None  # that its server or path has gone
    suspect_since: float = NEVER
    # What the other connections to its address had received when it became suspect.
    received: dict[Entry, int] = field(default_factory=dict)
    failed_endings: int = 0  # attempts to end its session, once it has been cut

    def acquit(self, time: float) -> None:
        self.alive_at, self.evidence, self.suspect_since = time, None, NEVER


class StallMonitor:
    """Samples the calls in flight at each tick of the watchdog, and runs one look at a time."""

    def __init__(
        self, state: State, lifecycle: Lifecycle, filler: Filler, probe: StallProbe[Any]
    ) -> None:
        self._state = state
        self._lifecycle = lifecycle
        self._probe = probe
        self._filler = filler
        self._lock_waits = LockWaits(state, probe)
        self._stalls: dict[Lease[Any], Stall] = {}
        self._abandoned: list[Stall] = []  # cut, while the server may keep their sessions
        self._ending: list[Stall] = []  # those of them that the look under way is to end
        self._look: Look | None = None
        self._looked_at = self._connecting_since = -NEVER
        self._time = 0.0  # it stands still while the loop is blocked or the process is frozen
        self._ticked_at = -NEVER

    @property
    def _timeout(self) -> float:
        return self._state.config.stall_timeout or _USUAL_TIMEOUT

    @property
    def interval(self) -> float:
        """The time between ticks."""
        return min(max(self._timeout / 20, _SHORTEST_TICK), _LONGEST_TICK)

    def tick(self, now: float) -> None:
        passed, self._ticked_at = now - self._ticked_at, now
        if passed <= self.interval + max(self.interval, _LATE_TICK):
            self._time += passed
        self._sample()
        if self._state.config.stall_timeout is not None:
            for lease, stall in list(self._stalls.items()):
                if stall.evidence is not None and self._is_overdue(stall):
                    self._give_up(lease, stall)
        if self._look is not None and self._look.is_connecting and self._is_outdated(self._look):
            self.stop()
        if self._look is None and (self._stalls or self._abandoned):
            self._look_if_due()

    def stop(self) -> None:
        """End the look that is under way."""
        if self._look is not None:
            self._look.cancel()

    def _sample(self) -> None:
        state, before = self._state, self._stalls
        self._stalls = {}
        for entry, lease in state.bag.lent.items():
            # `listen` and `lock` give each of their statements a deadline.
            if not lease.in_flight or lease.is_dedicated:
                continue
            if (progress := self._probe.progress(entry.conn)) is not None:
                stall = before.get(lease)
                if stall is None or stall.progress != progress:
                    stall = Stall(entry, entry.conn, progress, self._time, self._time)
                self._stalls[lease] = stall
        for lease in list(state.lock_waits):
            if lease not in self._stalls or self._stalls[lease] is not before.get(lease):
                del state.lock_waits[lease]
        for lease in list(state.replaced_errors):
            if lease.entry is None and not lease.in_flight:
                del state.replaced_errors[lease]

    def _is_overdue(self, stall: Stall) -> bool:
        # The silence began up to a tick before it was seen, and the next tick would be too late.
        is_silent = self._time - stall.alive_at >= self._timeout - 2.5 * self.interval
        needed = self._timeout / 3
        if stall.evidence is _UNANSWERED:  # connects may be slow at the best of times
            needed = max(needed, self._filler.connect_late_after)
        return is_silent and self._time - stall.suspect_since >= needed

    def _give_up(self, lease: Lease[Any], stall: Stall) -> None:
        state, probe = self._state, self._probe
        if stall.evidence is not _UNANSWERED:
            self._abandoned.append(stall)
        elif any(
            count > stall.received.get(entry, 0)
            for entry, count in self._received(stall.address).items()
        ):
            stall.acquit(self._time)  # it is only new connections that get no answer
            return
        message = (
            f"gave up on the connection borrowed at {lease.borrowed_at} after stall_timeout "
            f"({self._timeout:g}s): the server sent nothing, and {stall.evidence}. "
            "The outcome of its statement is unknown"
        )
        state.events.warn("stalled", "%s", message)
        message = f"{state.config.name}: {message}"
        state.replaced_errors[lease] = lambda _: probe.connection_error(message)
        del self._stalls[lease]
        self._lifecycle.break_off(stall.entry)

    def _received(self, address: Hashable) -> dict[Entry, int]:
        probe, bag = self._probe, self._state.bag
        return {
            entry: probe.bytes_received(entry.conn)
            for entry in bag.entries.values()
            if entry.conn is not None and probe.address(entry.conn) == address
        }

    # Looks

    def _look_if_due(self) -> None:
        soon = min(_FIRST_LOOK_AFTER, self._timeout / 8) - self.interval / 4  # ticks are not exact
        if self._abandoned:
            first = self._abandoned[0]
        elif self._time - self._looked_at < soon:
            return
        else:
            if not (due := self._due(soon)):
                return
            first = min(due, key=lambda stall: stall.looked_at)
            first.address = self._probe.address(first.conn)
        look = Look(self._state, self._lifecycle, self._probe, first.address, self)
        # Behind a pooler there is nothing to ask, and only a login is sure not to be queued.
        if look.start(may_use_spare=self._probe.backend(first.conn) is not None):
            self._look, self._looked_at = look, self._time
            self._ending = [stall for stall in self._abandoned if stall.address == first.address]
            self._abandoned = [stall for stall in self._abandoned if stall not in self._ending]
            for stall in self._at(first.address).values():
                stall.looked_at = self._time

    def _due(self, soon: float) -> list[Stall]:
        old = {lease: s for lease, s in self._stalls.items() if self._time - s.seen_at >= soon}
        urgent = self._lock_waits.could_deadlock() if old else ()
        return [
            stall
            for lease, stall in old.items()
            if lease in urgent
            or self._time - stall.looked_at >= self._timeout / (8 if stall.evidence else 4)
        ]

    def _at(self, address: Hashable) -> dict[Lease[Any], Stall]:
        """The stalls that one look serves."""
        for stall in self._stalls.values():
            stall.address = stall.address or self._probe.address(stall.conn)
        return {lease: stall for lease, stall in self._stalls.items() if stall.address == address}

    def _is_outdated(self, look: Look) -> bool:
        """A connect that hangs says nothing of the statements that began after it."""
        stalls = self._at(look.address).values()
        if not self._stalls or not (stalls or self._ending):
            return not self._ending
        has_hung = self._time - self._connecting_since >= self._timeout / 2
        return has_hung and not (stalls and all(s.evidence for s in self._stalls.values()))

    @property
    def query_timeout(self) -> float:
        return self._timeout / 4

    def on_connecting(self, look: Look) -> None:
        self._connecting_since = self._time
        received = self._received(look.address)
        for stall in self._at(look.address).values():
            if stall.evidence is None:
                stall.evidence, stall.suspect_since = _UNANSWERED, self._time
                stall.received = received

    def on_greeted(self, look: Look) -> None:
        for stall in self._at(look.address).values():
            if stall.evidence is _UNANSWERED:
                stall.acquit(self._time)

    async def on_connected(self, look: Look, other: Any) -> None:
        for stall in self._at(look.address).values():
            if stall.evidence is _UNANSWERED and not look.is_on_spare:
                stall.evidence = None  # it is not to be cut while the answer is on its way
        while self._ending:
            await self._probe.end_session(other, self._ending[-1].conn)
            self._ending.pop()
        if not (stalls := self._at(look.address)):
            return

        def still_waits(lease: Lease[Any]) -> bool:
            is_lent = lease.conn is not None
            return is_lent and self._probe.progress(lease.conn) == stalls[lease].progress

        time = self._time
        findings = await self._probe.inspect(other, [stall.conn for stall in stalls.values()])
        for stall in stalls.values():
            if (evidence := findings.lost.get(stall.conn)) is None:
                stall.acquit(time)
            else:
                stall.evidence, stall.suspect_since = evidence, min(stall.suspect_since, time)
        await self._lock_waits.update(other, findings.blockers, list(stalls), still_waits)

    def on_doubt(self, look: Look) -> None:
        for stall in self._at(look.address).values():
            stall.acquit(self._time)

    def on_finished(self, look: Look) -> None:
        for stall in self._ending:
            stall.failed_endings += 1
        self._abandoned += (each for each in self._ending if each.failed_endings < _MOST_ENDINGS)
        self._look, self._ending = None, []
