"""What the write queue needs from a driver to commit several callers' statements together."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(slots=True, eq=False)
class Write:
    """One call of `Pool.execute` or its family. The driver fills in what becomes of it."""

    is_cancelled: Callable[[], bool] = lambda: False
    has_started: bool = False
    must_run_alone: bool = False
    #: Whether `result` or `error` is final. Until then, it has had no effect and may be run again.
    is_done: bool = False
    result: Any = None
    error: BaseException | None = None

    def outcome(self) -> Any:
        """Return its result, or raise its error."""
        if self.error is None:
            return self.result
        try:
            raise self.error
        finally:
            self.error = None  # its traceback holds this frame


class GroupCommit(Protocol):
    """Runs writes in one transaction, each with the outcome that it would have had alone."""

    def new_write(self, operation: object, sql: str, args: Any, /) -> Write | None:
        """Describe a call of one of the connector's methods, or return None if it runs alone."""

    async def run(self, conn: Any, first: Any, others: deque[Any], /) -> None:
        """Run `first`, then as many of `others` as may join it, and commit.

        Each is popped from the left as it starts. The caller may pop from the right meanwhile.
        If `first` is not done afterwards, it must be run alone. An error raised here is its own.
        """

    def call_when_idle(self, conn: Any, callback: Callable[[], None], /) -> None:
        """Call back once a `run` that was cancelled has stopped, and `is_done` can be trusted."""
