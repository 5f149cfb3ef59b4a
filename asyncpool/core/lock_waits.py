"""Leases that wait for a lock in the database, and the deadlocks that its server cannot see.

To the server, a session that holds a lock is merely idle. Only the pool knows that its task is
waiting on another connection.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from asyncpool.base.errors import PoolDeadlock
from asyncpool.base.handle import Proxy, lease_of
from asyncpool.base.stalls import Backend, StallProbe
from asyncpool.core.diagnosis import awaiting_place, frames_of
from asyncpool.core.state import State

if TYPE_CHECKING:
    from asyncpool.core.lease import Lease

Blockers: TypeAlias = Mapping[Backend, Sequence[Backend]]


class LockWaits:
    """Keeps `State.lock_waits` for the diagnoses, and fails one statement of each deadlock."""

    def __init__(self, state: State, probe: StallProbe[Any]) -> None:
        self._state = state
        self._probe = probe

    def could_deadlock(self, lease: Lease[Any]) -> bool:
        """Tell whether the task of a lease has another."""
        others = (other for other in self._state.bag.lent.values() if other is not lease)
        return any(other.task is lease.task and not other.is_dedicated for other in others)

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
        while (found := _find_deadlock(blockers, ours, blocked)) is not None:
            victim, holder = found
            del blocked[victim]
            if still_waits(victim):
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


def _find_deadlock(
    blockers: Blockers, ours: Mapping[Backend, Lease[Any]], blocked: Mapping[Lease[Any], Backend]
) -> tuple[Lease[Any], Lease[Any]] | None:
    """A blocked lease, and the lease of the same task for which it waits in the end."""
    waits_on: dict[Backend, Lease[Any]] = {}
    for backend in {each for ahead in blockers.values() for each in ahead} & ours.keys():
        holder = ours[backend]
        if not holder.in_flight and (lease := _lease_awaited(holder.task, blocked)) is not None:
            waits_on[backend] = lease

    def reachable(start: Backend) -> Iterator[Backend]:
        queue, seen = [start], {start}
        for backend in queue:
            yield backend
            if backend in waits_on and not _is_shared(ours[backend]):
                ahead: Sequence[Backend] = [blocked[waits_on[backend]]]
            else:  # a statement of ours that has been failed, or has ended, waits no longer
                is_free = backend in ours and ours[backend] not in blocked
                ahead = () if is_free else blockers.get(backend, ())
            queue += (each for each in dict.fromkeys(ahead) if each not in seen)
            seen.update(ahead)

    for backend, lease in waits_on.items():
        if backend in reachable(blocked[lease]) and not _is_shared(ours[backend]):
            return lease, ours[backend]
    return None


def _tasks_awaited(task: Any) -> list[Any]:
    """A task, then the one that it awaits directly or through `wait_for`, and so on."""
    tasks: list[Any] = []
    while isinstance(task, asyncio.Task) and task not in tasks:
        tasks.append(task)
        frames = list(frames_of(task.get_coro()))
        # Before Python 3.12, `wait_for` runs its argument in a task of its own.
        is_limited = frames and frames[-1].f_code is asyncio.wait_for.__code__
        task = frames[-1].f_locals.get("fut") if is_limited else getattr(task, "_fut_waiter", None)
    return tasks


def _lease_awaited(task: Any, leases: Mapping[Lease[Any], object]) -> Lease[Any] | None:
    """The one of `leases` on which `task` awaits a call. Having borrowed it does not show that."""
    for last in _tasks_awaited(task)[-1:]:
        for frame in frames_of(last.get_coro()):
            if frame.f_code.co_qualname == "Lease.track" and frame.f_locals["self"] in leases:
                lease: Lease[Any] = frame.f_locals["self"]
                return lease
    return None


def _is_shared(lease: Lease[Any]) -> bool:
    """Tell whether another task has been given the handle, and so may yet commit or release."""
    return any(
        issubclass(type(value), Proxy) and lease_of(value) is lease
        for task in asyncio.all_tasks().difference(_tasks_awaited(lease.task))
        for frame in frames_of(task.get_coro())
        for value in frame.f_locals.values()
    )
