"""What the pool needs from a driver to send many reads on one connection."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

FetchMethod: TypeAlias = Literal["fetch", "fetchrow", "fetchval"]
#: A read's rows, or None if it has to be sent again.
Rows: TypeAlias = list[Any] | None


class ReadBatch(Protocol):
    """Reads that go to the server together. It runs them in order, and stops at an error."""

    #: The bytes to send.
    size: int
    #: Whether query loggers or tracing are to see each read, through `observe`.
    is_observed: bool

    def add(
        self, method: FetchMethod, sql: str, args: Sequence[Any], settings: Mapping[str, Any] | None
    ) -> bool:
        """Encode a read, or return False if it has to take a plain lease."""

    async def send(self, on_reply: Callable[[int], object] | None, *, flush: bool) -> bool:
        """Send the reads and await the reply. `on_reply` is told how many bytes have come.

        With `flush`, the server sends each read's reply before it starts on the next.
        Returns False after an error that a plain lease may not meet, or would report better.
        """

    def has_input(self) -> bool:
        """Whether the server has sent something that `send` is about to take."""

    def answers(self) -> Iterator[tuple[Rows, float, int]]:
        """For each read that has finished: its rows, the server's time, and its bytes."""

    async def observe(
        self,
        method: FetchMethod,
        sql: str,
        args: Sequence[Any],
        get_rows: Callable[[], Awaitable[Rows]],
    ) -> Rows:
        """Await `get_rows()`, where loggers and tracing take it for the statement running."""
