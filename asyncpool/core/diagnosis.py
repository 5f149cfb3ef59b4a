"""Working out who holds what, and saying why a borrower got nothing. Only ever done on demand."""

from __future__ import annotations

import asyncio
import gc
import os
import sys
import traceback
from collections.abc import Iterator
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, GeneratorType
from typing import TYPE_CHECKING, Any

from asyncpool.base.events import describe, text_of
from asyncpool.base.stats import Holder
from asyncpool.core.state import State, ask

if TYPE_CHECKING:
    from asyncpool.core.lease import Lease

_GROUPS_SHOWN = 5
_SUMMARY_LIFE = 0.1
_LIBRARIES = frozenset(
    {"asyncpool", "asyncpg", "aiosqlite", "psycopg", "asyncmy", "sqlalchemy", "anyio"}
    | sys.stdlib_module_names
)
_AWAITABLE_WRAPPERS = ("coroutine_wrapper", "async_generator_asend", "async_generator_athrow")


def place_of(code: CodeType, line: int | None) -> str:
    return f"{os.path.basename(code.co_filename)}:{line or code.co_firstlineno}"


def holder_of(state: State, lease: Lease[Any], now: float | None = None) -> Holder:
    task = lease.task
    if isinstance(task, str | None):
        name, awaiting = task or "", None
    else:
        name, awaiting = task.get_name(), None if task.done() else awaiting_place(task)
    chain = state.lock_waits.get(lease) if lease.in_flight else None
    return Holder(
        held_for=(now or state.clock.now()) - lease.since,
        in_transaction=ask(state.connector.in_transaction, lease.conn),
        label=None if lease.label is None else text_of(lease.label),
        task=name,
        borrowed_at=lease.borrowed_at,
        awaiting=awaiting,
        blocked_by=chain[0][0] if chain else None,
        lock_wait=None if chain is None else _lock_wait(chain),
    )


def _lock_wait(chain: list[tuple[int, Lease[Any] | None]]) -> str:
    """Name the session in the way and, if that one waits too, the last in the chain."""
    names = [
        f"pid {pid} (borrowed at {lease.borrowed_at})" if lease and lease.entry else f"pid {pid}"
        for pid, lease in chain[:1] + chain[1:][-1:]
    ]
    return "waiting for a lock" + " behind " * bool(names) + ", which waits for ".join(names)


def holders_of(state: State) -> list[Holder]:
    """Every lease that is out, the longest held first."""
    now = state.clock.now()  # once, or their times would not keep their order
    return [holder_of(state, lease, now) for lease in list(state.bag.lent.values())]


class Explainer:
    """Describes in a few lines why a pool is stuck."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._summary = ""
        self._summary_key: object = None

    def explain(self, headline: str) -> str:
        state = self._state
        text = (
            f"{state.config.name}: {headline} ({self.counts()}, max_size {state.config.max_size})"
        )
        if state.connect_error is not None:
            text += f"\n  last connect error: {describe(state.connect_error)}"
        if sum(lease.is_dedicated for lease in state.bag.lent.values()) >= state.config.max_size:
            text += "\n  listen() and lock() have taken all of the pool; raise max_size"
        text += self._holders()
        if state.share is not None and state.share.is_held_back:
            text += state.share.budget.explain()
        return text

    def counts(self) -> str:
        bag = self._state.bag
        counts = f"{len(bag.lent)} in use, {len(bag.idle)} idle"
        for purpose in ("connecting", "checking", "resetting", "closing"):
            if count := len(getattr(bag, purpose)):
                counts += f", {count} {purpose}"
        return f"{counts}, {len(bag.waiters)} waiting"

    def cause(self) -> str:
        """The main reason why there is no connection to give."""
        state, bag = self._state, self._state.bag
        if bag.paused:
            return "the pool is suspended"
        if len(bag.lent) >= state.config.max_size:
            return "all connections are busy"
        if state.connect_error is not None:
            return "cannot connect to the database"
        if state.share is not None and state.share.is_held_back and not bag.connecting:
            return "its group has reached max_total"
        if bag.connecting or bag.checking:
            return "the database has not answered yet"
        return "all connections are busy" if bag.entries else "no connection is open yet"

    def _holders(self) -> str:
        # Thousands of waiters can time out together, and one look at the holders does for all.
        state, counters = self._state, self._state.counters
        leases = counters.cache_hits + counters.shared_hits + counters.handoffs
        key = (leases, len(state.bag.lent), state.clock.now() // _SUMMARY_LIFE)
        if key != self._summary_key:
            self._summary, self._summary_key = _summarize(holders_of(state)), key
        return self._summary


def _summarize(holders: list[Holder]) -> str:
    groups: dict[str, list[float]] = {}
    for holder in holders:
        groups.setdefault(holder.whereabouts, []).append(holder.held_for)
    ranked = sorted(groups.items(), key=lambda group: -sum(group[1]))
    text = "".join(
        f"\n  {len(times)} held {'up to ' * (len(times) > 1)}{max(times):.1f}s{whereabouts}"
        for whereabouts, times in ranked[:_GROUPS_SHOWN]
    )
    if rest := sum(len(times) for _, times in ranked[_GROUPS_SHOWN:]):
        text += f"\n  {rest} more elsewhere: see pool.holders()"
    return text


def awaiting_place(task: Any) -> str:
    """The innermost line of the application's own code in a task's stack."""
    if asyncio._get_running_loop() and task is asyncio.current_task():
        # A coroutine that is running does not show what it awaits.
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
    else:
        frames = list(frames_of(task.get_coro()))
    if not frames:
        return "an unknown place"
    frame = min(reversed(frames), key=_distance_from_application)
    return place_of(frame.f_code, frame.f_lineno)


def _distance_from_application(frame: FrameType) -> int:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in _LIBRARIES:
        return 2
    # An application can be installed too, so libraries are a second choice, not ruled out.
    return int(f"-packages{os.sep}" in frame.f_code.co_filename)


def frames_of(awaitable: object) -> Iterator[FrameType]:
    return (frame for _, frame in links_of(awaitable))


def links_of(awaitable: object) -> Iterator[tuple[object, FrameType]]:
    """Each coroutine in a chain of awaits, with its frame. `Task.get_stack` stops at the first."""
    while awaitable is not None:
        link, frame = awaitable, None
        if isinstance(awaitable, CoroutineType):
            frame, awaitable = awaitable.cr_frame, awaitable.cr_await
        elif isinstance(awaitable, AsyncGeneratorType):
            frame, awaitable = awaitable.ag_frame, awaitable.ag_await
        elif isinstance(awaitable, GeneratorType):
            frame, awaitable = awaitable.gi_frame, awaitable.gi_yieldfrom
        elif type(awaitable).__name__ in _AWAITABLE_WRAPPERS:
            # These show what they wrap to the garbage collector alone.
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        else:
            return
        if frame is not None:
            yield link, frame
