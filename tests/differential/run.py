"""Walks through a program, and notes what each step gave."""

import asyncio
import contextlib

from .outcome import CONNECTION_LOST, HANGS, Outcome
from .program import (
    Abandon,
    Acquire,
    Burst,
    Call,
    Cancel,
    Inspect,
    Kill,
    Migrate,
    Reading,
    Savepoint,
    Shortcut,
    Swap,
    Timeout,
    Transaction,
)

HANG_TIMEOUT = 30
POLL_INTERVAL = 0.002


class ApplicationError(Exception):
    """What a borrower's own code raises."""


class Run:
    """A subclass supplies `opened`, `borrow`, `call`, `burst`, `migrate`, `swap` and `abandon`."""

    def __init__(self, driver, database, program):
        self.driver, self.database, self.program = driver, database, program
        self.outcomes = []
        self._last_error = None
        self._lease_timeout = None
        self._answer = None  # to the reading that is being noted

    async def run(self):
        await self.database.rebuild(self.program.schema)
        async with self.opened():
            for event in (*self.program.events, Inspect()):
                try:
                    async with asyncio.timeout(HANG_TIMEOUT):
                        await self._event(event)
                except TimeoutError:
                    self.outcomes.append(Outcome(event, error=HANGS))
                    break
        return self.outcomes

    async def _event(self, event):
        match event:
            case Acquire() | Transaction():
                with contextlib.suppress(Exception):
                    await self._observe(event, self._lease(event))
            case Shortcut(step):
                await self._step(None, step, catches=True)
            case Migrate():
                await self._step(None, event, catches=True)
            case Inspect():
                await self._observe(event, self.database.contents())
            case Kill():
                await self._kill()
            case Swap():
                await self._observe(event, self.swap())
            case Abandon():
                await self.abandon(event)
            case Burst():
                await self._burst(event)

    async def _burst(self, burst):
        for reading, answer in zip(burst.steps, await self.burst(burst), strict=True):
            if reading.cancel_after is None:
                self._answer, self._last_error = answer, None
                await self._step(None, reading, catches=True)

    async def _lease(self, lease):
        async with asyncio.timeout(None) as self._lease_timeout, self.borrow(lease) as conn:
            await self._block(conn, lease)

    async def _savepoint(self, conn, block):
        async with self.driver.savepoint(conn):
            await self.after_step(conn, None)
            await self._block(conn, block)

    async def _block(self, conn, block):
        for step in block.steps:
            await self._step(conn, step, block.catches)
        if block.raises:
            raise ApplicationError

    async def _step(self, conn, step, catches):
        """Run a step of a lease, or one that stands alone if `conn` is None."""
        # The pool may raise where the driver rolls back in silence. Catching that keeps the
        # two runs in step.
        catches = catches or isinstance(step, Savepoint) or step == Call("commit")
        for _ in range(step.times if isinstance(step, Call) else 1):
            try:
                await self._observe(step, self.perform(conn, step))
            except Exception:
                await self.after_step(conn, self.outcomes[-1])
                if not catches:
                    raise
            else:
                await self.after_step(conn, self.outcomes[-1])

    async def perform(self, conn, step):
        match step:
            case Reading():
                if isinstance(self._answer, BaseException):
                    raise self._answer
                return self._answer
            case Call():
                return await self.call(conn, step)
            case Cancel(call):
                return await self._expire_once_running(self._lease_timeout, conn, call)
            case Timeout(call):
                async with asyncio.timeout(None) as timeout:
                    return await self._expire_once_running(timeout, conn, call)
            case Migrate(sql, through_pool):
                return await (self.migrate(sql) if through_pool else self.database.migrate(sql))
            case Savepoint():
                return await self._savepoint(conn, step)
            case Kill():
                return await self._kill()

    async def _kill(self):
        await self.database.kill()
        for _ in range(4):  # lets the loop read each socket's last message, and then its end
            await asyncio.sleep(POLL_INTERVAL)

    async def _expire_once_running(self, timeout, conn, call):
        async def watch():
            while not has_ended:
                if await self.database.is_stalled():
                    return timeout.reschedule(0)
                await asyncio.sleep(POLL_INTERVAL)

        while await self.database.is_stalled():  # the last one may not have been stopped yet
            await asyncio.sleep(POLL_INTERVAL)
        has_ended, watcher = False, asyncio.create_task(watch())
        try:
            return await self.call(conn, call, endless=True)
        finally:
            has_ended = True
            await watcher

    async def _observe(self, step, work):
        try:
            value = await work
        except Exception as error:
            if self.driver.is_connection_lost(error):
                name = CONNECTION_LOST
            elif error is self._last_error:
                name = "the same error"
            else:
                name = self.driver.error_name(error)
            self._last_error = error
            self.note(Outcome(step, error=name, message=repr(error)))
            raise
        self.note(Outcome(step, value=repr(value)))

    def note(self, outcome):
        self.outcomes.append(outcome)

    async def after_step(self, conn, outcome):
        pass
