"""Getting a connection on which to ask about stalled statements: a spare one, or else an extra."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Hashable
from typing import Any, Protocol

from asyncpool.base.stalls import StallProbe
from asyncpool.base.stats import CloseReason
from asyncpool.core.bag.entry import Entry
from asyncpool.core.job import Job
from asyncpool.core.lifecycle import Lifecycle
from asyncpool.core.state import State

_CONNECT_TIMEOUT = 10.0  # for a pool that has none


class Asker(Protocol):
    """Whom a look is for."""

    @property
    def query_timeout(self) -> float:
        """How long `on_connected` may take."""

    def on_connecting(self, look: Look) -> None:
        """An extra connection is being opened. If no other call follows, it got no answer."""

    def on_greeted(self, look: Look) -> None:
        """Its login is taking long, but the server answers."""

    async def on_connected(self, look: Look, other: Any) -> None:
        """Ask the questions. If that fails on a spare connection, an extra one is tried."""

    def on_doubt(self, look: Look) -> None:
        """The questions could not be asked, for another reason than silence."""

    def on_finished(self, look: Look) -> None:
        """Always the last call."""


class Look:
    """One attempt to ask the server at `address`."""

    def __init__(
        self,
        state: State,
        lifecycle: Lifecycle,
        probe: StallProbe[Any],
        address: Hashable,
        asker: Asker,
    ) -> None:
        self._state = state
        self._lifecycle = lifecycle
        self._probe = probe
        self._asker = asker
        self.address = address
        self.is_connecting = False
        self._job: Job | None = None  # that of the extra connection

    @property
    def is_on_spare(self) -> bool:
        return self._job is None

    def start(self, *, may_use_spare: bool) -> bool:
        """Returns False if it has to wait for another pool's extra connection to close."""
        state = self._state
        for entry in reversed(state.bag.idle.values()) if may_use_spare else ():
            if self._probe.address(entry.conn) == self.address:
                state.bag.reserve(entry, state.bag.checking, state.clock.now())
                limit = min(self._asker.query_timeout, state.config.validation_timeout or 1)
                work = self._asker.on_connected(self, entry.conn)
                state.start_job(entry, "look", work, limit, self._spare_done, self._finish)
                return True
        return self._start_extra()

    def cancel(self) -> None:
        """Give up on the extra connection. A spare one is the pool's to close."""
        if self._job is not None:
            self.is_connecting = False
            self._job.cancel()
            self._finish()

    def _spare_done(self, entry: Entry, error: BaseException | None) -> None:
        state = self._state
        if error is None:
            self._lifecycle.make_available(entry, state.clock.now())
        elif isinstance(error, TimeoutError | asyncio.CancelledError):
            self._lifecycle.retire(entry, CloseReason.PING_FAILED)
        else:
            self._lifecycle.retire(entry, CloseReason.INTERRUPTED)
        if error is None or isinstance(error, asyncio.CancelledError) or not self._start_extra():
            self._finish()

    def _start_extra(self) -> bool:
        state = self._state
        if state.share is not None and not state.share.budget.admit_extra(self):
            return False
        work = self._ask_on_extra()
        self._job = Job(state.clock, state.tasks, "look", work, None, self._extra_done, None)
        return True

    async def _ask_on_extra(self) -> None:
        state, config, asker = self._state, self._state.config, self._asker
        limit = config.connect_timeout or _CONNECT_TIMEOUT
        async with asyncio.timeout(limit):
            arguments = await config.connect_arguments()
        self.is_connecting = True
        asker.on_connecting(self)
        work = self._greet_after(min(asker.query_timeout, limit / 2))
        greeting = Job(state.clock, state.tasks, "look", work, None, lambda _: None, None)
        try:
            async with asyncio.timeout(limit):
                other = await self._probe.connect(self.address, arguments)
        except Exception as error:
            if self._probe.is_unanswered(error):
                return
            raise
        finally:
            self.is_connecting = False
            greeting.cancel()
        try:
            async with asyncio.timeout(max(asker.query_timeout, 1)):
                await asker.on_connected(self, other)
        except BaseException:
            self._lifecycle.drop(other)
            raise
        with contextlib.suppress(Exception):  # which must not undo the findings
            await self._lifecycle.close_unwanted(other)

    async def _greet_after(self, delay: float) -> None:
        """A login can hang on a healthy server: behind a catalog's lock, or in a pooler's queue."""
        await asyncio.sleep(delay)
        if await self._probe.greets(self.address):
            self._asker.on_greeted(self)

    def _extra_done(self, error: BaseException | None) -> None:
        if error is not None:
            self._asker.on_doubt(self)
            message = "cannot ask the server about a slow statement, which is left to run"
            self._state.warn_of_failure("look", message, error)
        self._finish()

    def _finish(self) -> None:
        if (share := self._state.share) is not None:
            share.budget.extras.pop(self, None)
        self._asker.on_finished(self)
