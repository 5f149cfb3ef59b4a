"""What a pool needs from a driver to tell a slow statement from one whose server has gone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from asyncpool.base.config import Arguments

Conn = TypeVar("Conn")


class Backend(NamedTuple):
    """A session, as its server knows it."""

    server: Hashable
    pid: int


@dataclass
class Findings:
    """What a server said of some connections. One that it said nothing of is left alone."""

    #: The connections for which it is doing nothing, each with a clause that says so.
    lost: dict[Any, str] = field(default_factory=dict)
    #: The sessions that wait for a lock, each with those in its way, if they are known.
    blockers: dict[Backend, list[Backend]] = field(default_factory=dict)


class StallProbe(ABC, Generic[Conn]):
    """Asks about busy connections by way of an `other`. Synchronous methods must not block."""

    @abstractmethod
    def progress(self, conn: Conn) -> object:
        """None unless `conn` waits for its server, and then a value that changes as data moves."""

    @abstractmethod
    def bytes_received(self, conn: Conn) -> int:
        """How much has come from the server. 0 if that is not known."""

    @abstractmethod
    def address(self, conn: Conn) -> Hashable:
        """Where the socket leads."""

    @abstractmethod
    def backend(self, conn: Conn) -> Backend | None:
        """None if that is not known, as behind a pooler that shares sessions."""

    @abstractmethod
    async def connect(self, address: Any, arguments: Arguments) -> Conn:
        """Log in and run nothing, as a pooler may queue statements. The connector closes it."""

    @abstractmethod
    def is_unanswered(self, error: BaseException) -> bool:
        """Tell whether a connect failed for lack of an answer. A refusal is an answer."""

    @abstractmethod
    async def inspect(self, other: Conn, conns: Sequence[Conn]) -> Findings:
        """Ask what the server is doing for each of `conns`."""

    @abstractmethod
    def connection_error(self, message: str) -> Exception:
        """Make the error that the driver raises for a connection lost in mid-statement."""

    @abstractmethod
    async def end_session(self, other: Conn, conn: Conn) -> None:
        """Have the server end the session of a connection that was dropped, to free its locks."""

    async def greets(self, address: Any) -> bool:
        """Tell whether the server answers what comes before a login. Asked if a login hangs."""
        return False

    async def cancel_lock_wait(self, other: Conn, conn: Conn) -> bool:
        """Cancel the statement of `conn` if it still waits for a lock, and say whether it did."""
        return False

    def is_cancellation(self, error: BaseException) -> bool:
        """Tell whether `cancel_lock_wait` makes a statement raise this."""
        return False
