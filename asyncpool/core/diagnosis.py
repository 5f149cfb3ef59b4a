"""Working out who holds what, and saying why a borrower got nothing. Only ever done on demand."""

from __future__ import annotations

import asyncio
import gc
import os
import sys
import traceback
from collections.abc import Iterator
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any

from asyncpool.base.events import describe, text_of
from asyncpool.base.stats import Holder
from asyncpool.core.bag.entry import Loan
from asyncpool.core.state import Runtime

_GROUPS_SHOWN = 5
_SUMMARY_LIFE = 0.1
_PLUMBING = frozenset(
    {"asyncpool", "asyncpg", "aiosqlite", "psycopg", "asyncmy", "sqlalchemy", "anyio"}
    | sys.stdlib_module_names
)
_AWAITABLE_WRAPPERS = ("coroutine_wrapper", "async_generator_asend", "async_generator_athrow")


def borrowed_at(loan: Loan) -> str:
    lines = (line for start, end, line in loan.code.co_lines() if start <= loan.offset < end)
    return _place(loan.code, next(lines, None))


def holder_of(runtime: Runtime, loan: Loan) -> Holder:
    task = loan.task
    return Holder(
        held_for=runtime.clock.now() - loan.since,
        in_transaction=runtime.in_transaction(loan.conn),
        label=None if loan.label is None else text_of(loan.label),
        task="" if task is None else task.get_name(),
        borrowed_at=borrowed_at(loan),
        awaiting=None if task is None or task.done() else _awaiting(task),
    )


def holders_of(runtime: Runtime) -> list[Holder]:
    """Every lease that is out, the longest held first."""
    loans = sorted(runtime.bag.loans(), key=lambda loan: loan.since)
    return [holder_of(runtime, loan) for loan in loans]


class Explainer:
    """Describes a pool's plight in a few lines."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._summary = ""
        self._summary_key: object = None

    def explain(self, headline: str) -> str:
        runtime, bag = self._runtime, self._runtime.bag
        counts = f"{bag.in_use} in use, {len(bag.idle)} idle"
        for purpose in ("connecting", "checking", "resetting", "closing"):
            if count := len(getattr(bag, purpose)):
                counts += f", {count} {purpose}"
        text = (
            f"{runtime.config.name}: {headline} "
            f"({counts}, {len(bag.waiters)} waiting, max_size {runtime.config.max_size})"
        )
        if runtime.connect_error is not None:
            text += f"\n  last connect error: {describe(runtime.connect_error)}"
        return text + self._holders()

    def cause(self) -> str:
        """The main reason why there is no connection to give."""
        runtime, bag = self._runtime, self._runtime.bag
        if bag.paused:
            return "the pool is suspended"
        if bag.in_use >= runtime.config.max_size:
            return "all connections are busy"
        if runtime.connect_error is not None:
            return "cannot connect to the database"
        if bag.connecting or bag.checking:
            return "the database has not answered yet"
        return "all connections are busy" if bag.entries else "no connection is open yet"

    def _holders(self) -> str:
        # Thousands of waiters can time out together, and one look at the holders does for all.
        runtime, counters = self._runtime, self._runtime.counters
        leases = counters.cache_hits + counters.shared_hits + counters.handoffs
        key = (leases, runtime.bag.in_use, runtime.clock.now() // _SUMMARY_LIFE)
        if key != self._summary_key:
            self._summary, self._summary_key = _summarize(holders_of(runtime)), key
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


def _awaiting(task: Any) -> str:
    """The innermost line of the application's own code in a task's stack."""
    if asyncio._get_running_loop() and task is asyncio.current_task():
        # A coroutine that is running does not show what it awaits.
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
    else:
        frames = list(_frames(task.get_coro()))
    if not frames:
        return "an unknown place"
    frame = min(reversed(frames), key=_distance_from_application)
    return _place(frame.f_code, frame.f_lineno)


def _distance_from_application(frame: FrameType) -> int:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in _PLUMBING:
        return 2
    # An application can be installed too, so libraries are a second choice, not ruled out.
    return int(f"-packages{os.sep}" in frame.f_code.co_filename)


def _frames(awaitable: object) -> Iterator[FrameType]:
    """Follow a chain of awaits inwards. `Task.get_stack` stops at its first link."""
    while awaitable is not None:
        frame = None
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
            yield frame


def _place(code: CodeType, line: int | None) -> str:
    return f"{os.path.basename(code.co_filename)}:{line or code.co_firstlineno}"
