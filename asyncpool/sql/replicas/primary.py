"""What is known of the primary: which commits it had, and when."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from asyncpool.base.clock import NEVER
from asyncpool.core.engine import Engine
from asyncpool.drivers.postgres.replication import WalStatus
from asyncpool.sql.replicas.monitor import Monitor


@dataclass(slots=True, eq=False)
class Mark:
    """A state of the primary. Times are on the pool's clock, so no server's clock matters."""

    status: WalStatus
    seen_at: float  # its commits had all finished by then
    complete_at: float  # and it holds every commit that finished before then
    clock_offset: float  # turns a time on the primary's clock into ours, erring on the early side


class Primary(Monitor):
    """Turns the primary's answers into marks for the replicas to reach."""

    def __init__(self, engine: Engine, changed: Callable[[], None]) -> None:
        super().__init__(engine)
        self._changed = changed
        self.mark: Mark | None = None
        self.status_asked_at = -NEVER
        self._is_silent = self._has_no_connection = False

    @property
    def is_down(self) -> bool:
        """Whether it cannot be reached on a new connection either."""
        if not self.failures:
            return False
        if self.failures > 1:
            return self._is_silent or self._has_no_connection
        return self._is_silent and self.state.clock.now() > self.failed_at + self.silent_after / 2

    async def update(self) -> None:
        status = await self.wal_status()
        if status.is_standby:
            raise ConnectionError("the primary's URL leads to a standby")
        if self.entries_elsewhere(status):
            raise ConnectionError("the pool has connections to more than one primary")
        before, self.status, self._is_silent = self.status, status, False
        self.status_asked_at = self.asked_at
        is_unchanged = before and status.continues(before) and status.snapshot == before.snapshot
        if is_unchanged and self.mark is not None:
            self.mark.complete_at = self.asked_at
        else:
            asked_at = self.asked_at
            self.mark = Mark(status, self.state.clock.now(), asked_at, asked_at - status.clock)

    def updated(self) -> None:
        self._changed()

    def failed(self, error: BaseException) -> None:
        # One that only refuses this connection, for being full, is still taking commits.
        self._is_silent |= isinstance(error, TimeoutError)
        self._has_no_connection = not self.open_entries()
        if self.failures > 1:
            message = "cannot ask the primary which commits the replicas must have"
            self.state.warn_of_failure("replicas", message, error)
        self._changed()

    def connected(self, status: WalStatus) -> None:
        if not status.is_standby and self.mark and status.server != self.mark.status.server:
            # Writes now go to another server, and the old one may well go on answering.
            self.disconnect()
            self.mark = Mark(status, self.state.clock.now(), -NEVER, -NEVER)
            self._changed()
            self.ask()
