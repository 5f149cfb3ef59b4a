"""Leases that wait for a lock in the database, and the deadlocks that its server cannot see.

To the server, a session that holds a lock is merely idle. Only the pool knows that its task is
waiting on another connection.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from asyncpool.base.clock import NEVER
from asyncpool.base.errors import PoolDeadlock
from asyncpool.base.stalls import Backend, StallProbe
from asyncpool.core.diagnosis import awaiting_place
from asyncpool.core.state import State
from asyncpool.core.tasks import HandleSearch, await_chains, lease_awaited

if TYPE_CHECKING:
    from asyncpool.core.lease import Lease

Blockers: TypeAlias = Mapping[Backend, Sequence[Backend]]
#: For a session of ours that is idle: the calls that its task awaits, with the tasks in between.
Waits: TypeAlias = "Mapping[Backend, Mapping[Lease[Any], Sequence[Any]]]"

# With very many tasks a search is slow. If it was in vain, the next waits this many times as long.
_PAUSE_AFTER_SEARCH = 20


class LockWaits:
    """Keeps `State.lock_waits` for the diagnoses, and fails one statement of each deadlock."""

    def __init__(self, state: State, probe: StallProbe[Any]) -> None:
        self._state = state
        self._probe = probe
        self._search_at = -NEVER

    def could_deadlock(self) -> set[Lease[Any]]:
        """The leases that are awaited by a task which has another."""
        holders = (lease for lease in self._state.bag.lent.values() if not lease.is_dedicated)
        return {lease for holder in holders for lease, _ in _awaited_by(holder)}

    async def update(
        self,
        other: Any,
        blockers: Blockers,
        leases: Sequence[Lease[Any]],
        still_waits: Callable[[Lease[Any]], bool],
    ) -> None:
        """Act on what the server has said of `leases`, on the connection `other`."""
        state = self._state
        ours = {
            backend: lease
            for lease in state.bag.lent.values()
            if (backend := self._probe.backend(lease.conn)) is not None
        }
        blocked = {
            lease: backend
            for backend, lease in ours.items()
            if backend in blockers and lease in leases and still_waits(lease)
        }
        for lease in leases:
            state.lock_waits.pop(lease, None)
        for lease, backend in blocked.items():
            chain = _chain(blockers, backend)
            state.lock_waits[lease] = [(each.pid, ours.get(each)) for each in chain]
        waits: Waits = {
            backend: dict(_awaited_by(ours[backend]))
            for backend in {each for ahead in blockers.values() for each in ahead} & ours.keys()
        }
        began = state.clock.now()
        if began < self._search_at or not _find_deadlock(blockers, ours, blocked, waits):
            return
        waits = _unless_shared(waits, ours)
        if not _find_deadlock(blockers, ours, blocked, waits):
            self._search_at = began + _PAUSE_AFTER_SEARCH * (state.clock.now() - began)
        while found := _find_deadlock(blockers, ours, blocked, waits):
            victim, holder = found
            del blocked[victim]
            if still_waits(victim) and victim in dict(_awaited_by(holder)):
                await self._fail(other, victim, holder)

    async def _fail(self, other: Any, victim: Lease[Any], holder: Lease[Any]) -> None:
        state = self._state
        message = (
            f"{state.config.name}: deadlock at {awaiting_place(holder.task)}: "
            f"the statement on the connection borrowed at {victim.borrowed_at} waits for a lock "
            f"that cannot be freed before this task ends its transaction on the connection "
            f"borrowed at {holder.borrowed_at}; run the statement on that connection instead"
        )

        def replace(error: Exception) -> Exception | None:
            if not self._probe.is_cancellation(error):
                return None
            del state.replaced_errors[victim]
            state.counters.deadlocks += 1
            return PoolDeadlock(message)

        state.replaced_errors[victim] = replace  # first, as the error may overtake the answer
        if not await self._probe.cancel_lock_wait(other, victim.conn):
            state.replaced_errors.pop(victim, None)


def _chain(blockers: Blockers, backend: Backend) -> list[Backend]:
    """A session in the way of `backend`, then one in the way of that, and so on."""
    chain = [backend]
    while ahead := [each for each in blockers.get(chain[-1], ()) if each not in chain]:
        chain.append(min(ahead, key=lambda each: each in blockers))  # best, one that is not waiting
    return chain[1:]


def _unless_shared(waits: Waits, ours: Mapping[Backend, Lease[Any]]) -> Waits:
    """Leave out the waits during which something else could end the transaction."""
    chains = [tasks for calls in waits.values() for tasks in calls.values()]
    search = HandleSearch(task for tasks in chains for task in tasks)
    return {
        backend: {
            lease: tasks
            for lease, tasks in calls.items()
            if not search.is_shared(ours[backend], tasks)
        }
        for backend, calls in waits.items()
    }


def _find_deadlock(
    blockers: Blockers,
    ours: Mapping[Backend, Lease[Any]],
    blocked: Mapping[Lease[Any], Backend],
    waits: Waits,
) -> tuple[Lease[Any], Lease[Any]] | None:
    """A blocked lease, and the lease of the same task for which it waits in the end."""
    waits_on = {backend: [each for each in waits[backend] if each in blocked] for backend in waits}

    def reachable(start: Backend) -> Iterator[Backend]:
        queue, seen = [start], {start}
        for backend in queue:
            yield backend
            if backend not in ours or ours[backend] in blocked:
                ahead = blockers.get(backend, ())
            else:  # a statement of ours that has been failed, or has ended, waits no longer
                ahead = [blocked[lease] for lease in waits_on.get(backend, ())]
            queue += (each for each in dict.fromkeys(ahead) if each not in seen)
            seen.update(ahead)

    for backend, leases in waits_on.items():
        for lease in leases:
            if backend in reachable(blocked[lease]):
                return lease, ours[backend]
    return None


def _awaited_by(holder: Lease[Any]) -> Iterator[tuple[Lease[Any], Sequence[Any]]]:
    """The calls that the task of an idle lease waits for, each with the tasks in between."""
    for tasks in () if holder.in_flight else await_chains(holder.task):
        if (lease := lease_awaited(tasks[-1])) is not None:
            yield lease, tasks
