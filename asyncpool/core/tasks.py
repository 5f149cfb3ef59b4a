"""What a task is waiting for, and whether anything else could use its connection meanwhile.

asyncio has no public way to tell. Where its private names are missing, nothing is found.
"""

from __future__ import annotations

import asyncio
import gc
import itertools
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import Context
from typing import TYPE_CHECKING, Any

from asyncpool.base.handle import Proxy, lease_of
from asyncpool.core.diagnosis import frames_of, links_of

if TYPE_CHECKING:
    from asyncpool.core.lease import Lease

# How many references are followed. A handle from `async with` may be in an attribute or a queue;
# one from `await` may also be deep inside a SQLAlchemy session.
_SCOPED_DEPTH, _UNSCOPED_DEPTH = 4, 16
_TIMER_DEPTH = 3
_MOST_OBJECTS, _MOST_FOR_EACH_ROOT = 30_000, 4
# By way of these, every task can reach nearly everything.
_OPAQUE = (
    *(type, types.ModuleType, Context, asyncio.AbstractEventLoop, asyncio.Task),
    *(types.FrameType, types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType),
)


def await_chains(task: Any, above: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Each run of tasks, from `task` on, in which every one waits for the next to finish."""
    if isinstance(task, asyncio.Task) and not task.done() and task not in above:
        yield (chain := (*above, task))
        for child in _awaited_by(task):
            yield from await_chains(child, chain)


def _awaited_by(task: asyncio.Task[Any]) -> list[Any]:
    for frame in list(frames_of(task.get_coro()))[-1:]:
        if frame.f_code is asyncio.wait_for.__code__:  # which makes a task before Python 3.12
            return _gathered(frame.f_locals.get("fut"))
        if frame.f_globals is asyncio.TaskGroup.__aexit__.__globals__:
            return list(getattr(frame.f_locals.get("self"), "_tasks", ()))
    return _gathered(getattr(task, "_fut_waiter", None))


def _gathered(future: Any) -> list[Any]:
    children = getattr(future, "_children", None)
    if children is None or future.done():
        return [future]
    return [each for child in children for each in _gathered(child)]


def lease_awaited(task: Any) -> Lease[Any] | None:
    """The lease on which `task` itself awaits a call. Having borrowed one does not show that."""
    for frame in frames_of(task.get_coro()):
        if frame.f_code.co_qualname == "Lease.track":
            lease: Lease[Any] = frame.f_locals["self"]
            return lease
    return None


class HandleSearch:
    """Finds out who has a lease's handle. The tasks other than `suspects` are searched once."""

    def __init__(self, suspects: Iterable[Any]) -> None:
        self._suspects = set(suspects)
        self._found: dict[bool, set[Any]] = {}  # by `Lease.is_scoped`

    def is_shared(self, lease: Lease[Any], waiting: Collection[Any]) -> bool:
        """Whether a timer, or a task other than `waiting`, has the handle and may yet commit."""
        is_scoped = lease.is_scoped
        if is_scoped not in self._found:
            roots = _timers() + _variables(asyncio.all_tasks() - self._suspects)
            self._found[is_scoped] = _leases_reached(roots, is_scoped)
        if lease in self._found[is_scoped]:
            return True
        return lease in _leases_reached(_variables(self._suspects.difference(waiting)), is_scoped)


def _timers() -> list[Any]:
    found = _reachable(gc.get_referents(asyncio.get_running_loop()), _TIMER_DEPTH, _is_container)
    return [each for each in found if type(each).__name__ == "TimerHandle"]


def _variables(tasks: Iterable[Any]) -> list[Any]:
    """The values of the tasks' local variables, and of the globals that their code names."""
    coroutines, frames = [], {}
    for task in tasks:
        for coroutine, frame in links_of(task.get_coro()):
            coroutines.append(coroutine)
            frames[id(frame.f_code)] = frame
    # Before Python 3.13, f_locals leaves a copy in the frame, which keeps the values alive.
    values = [each for each in gc.get_referents(*coroutines) if not issubclass(type(each), _OPAQUE)]
    values += gc.get_referents(*[each for each in values if type(each) is types.CellType])
    for frame in frames.values():
        values += map(frame.f_globals.get, frame.f_code.co_names)
    return list({id(each): each for each in values}.values())


def _leases_reached(roots: list[Any], is_scoped: bool) -> set[Any]:
    # The pool keeps the handles of its transactions, and the wrappers of `await` keep theirs.
    own = "asyncpool." if is_scoped else "asyncpool.core."

    def is_open(kind: type) -> bool:
        return not issubclass(kind, _OPAQUE) and not str(kind.__module__).startswith(own)

    found = _reachable(roots, _SCOPED_DEPTH if is_scoped else _UNSCOPED_DEPTH, is_open)
    return {lease_of(each) for each in found if issubclass(type(each), Proxy)}


def _is_container(kind: type) -> bool:
    return kind in (dict, list, set)


def _reachable(roots: list[Any], depth: int, is_open: Callable[[type], bool]) -> list[Any]:
    """`roots` and what they refer to, the nearest first. It runs none of their code."""
    seen: dict[int, Any] = {}
    level: Iterable[Any] = roots
    most = _MOST_OBJECTS + _MOST_FOR_EACH_ROOT * len(roots)
    for _ in range(depth):
        new = {id(each): each for each in level if id(each) not in seen}
        seen |= new
        kinds = {id(kind): kind for kind in map(type, new.values())}  # one may be unhashable
        opened = {key for key, kind in kinds.items() if is_open(kind)}
        beyond = (_referents(each) for each in new.values() if id(type(each)) in opened)
        tracked = filter(gc.is_tracked, itertools.chain.from_iterable(beyond))
        level = itertools.islice(tracked, max(most - len(seen), 0))
    return list(seen.values())


def _referents(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:  # not all of its module
        return [*(value.__closure__ or ()), *(value.__defaults__ or ())]
    return gc.get_referents(value)
