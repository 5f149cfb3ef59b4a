"""Runs each lease of a program on a new bare connection. This is the judge of what is right."""

import asyncio
import contextlib
import gc
from dataclasses import replace

from .outcome import CONNECTION_LOST, State, Status
from .program import Acquire, Call, Kill, Savepoint, Shortcut, Transaction
from .run import ApplicationError, Run


class BareRun(Run):
    """`refused` maps positions to the pool's errors there. Those steps fail here too, unrun."""

    def __init__(self, driver, database, program, refused):
        super().__init__(driver, database, program)
        self._refused = refused
        self._state = State()

    def opened(self):
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def borrow(self, lease):
        self._state = State(lease)
        conn = await self.driver.connect(self.database.url)
        try:
            settings = (self.program.settings or {}).items()
            init = [*(self.database.set(*each) for each in settings), *self.program.init]
            await self.driver.init(conn, self.database, init)
            if isinstance(lease, Transaction):
                async with self.driver.transaction(conn, lease):
                    await self.after_step(conn, None)
                    yield conn
            else:
                yield conn
                if self.driver.leaving_means_rollback:
                    self._state = State(lease, is_dead=self._state.is_dead)
        finally:
            await self.driver.close(conn)

    async def call(self, conn, call, endless=False):
        if conn is None:
            async with self.borrow(Shortcut(call)) as conn:
                await self.driver.start_shortcut(conn, call)
                result = await self.call(conn, call, endless)
                await self.driver.commit(conn)
                return result
        if not endless:
            return await self.driver.call(conn, call)
        # Some drivers leave a cancelled statement running. The pool promises to stop it.
        running = asyncio.create_task(self.driver.call(conn, call))
        gc.disable()  # collecting a bare SQLite cursor would block the loop until the call ends
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await self.driver.interrupt(conn, self.database, running)
            raise
        finally:
            gc.enable()

    async def perform(self, conn, step):
        refusal = self._refused.get(len(self.outcomes))
        if refusal is None or refusal.step != step:
            return await super().perform(conn, step)
        if conn is not None and self.driver.aborts_transaction(refusal.error):
            await self.driver.execute(conn, "select no_such_column", ())
        raise ApplicationError

    async def burst(self, burst):
        """Each different reading runs once, in a read-only transaction on a new connection."""
        answers = {}
        for reading in burst.steps:
            if reading.cancel_after is None and repr(reading) not in answers:
                lease = Transaction(settings=reading.settings, readonly=True)
                try:
                    async with self.borrow(lease) as conn:
                        answers[repr(reading)] = await self.driver.call(conn, reading)
                except Exception as error:
                    answers[repr(reading)] = error
        return [answers.get(repr(reading)) for reading in burst.steps]

    async def migrate(self, sql):
        async with self.borrow(Acquire()) as conn:
            await self.driver.script(conn, sql)

    async def swap(self):
        pass

    async def abandon(self, event):
        pass

    def note(self, outcome):
        super().note(replace(outcome, state=self._state))

    async def after_step(self, conn, outcome):
        """Ask now what the transaction holds, as an aborted or dead one can no longer say."""
        if conn is None:
            return
        state = self._state
        if outcome and (outcome.step == Kill() or outcome.error == CONNECTION_LOST):
            state = replace(state, is_dead=True)
        if outcome and outcome.step == Call("commit"):
            state = replace(state, has_written=False)
        if outcome and outcome.step == Call("rollback"):
            state = State(state.lease, is_dead=state.is_dead)
        if not state.is_dead:
            failed = outcome and outcome.error and not isinstance(outcome.step, Savepoint)
            status = await self.driver.status(conn, self.database, state.status, failed)
            stays_written = status is Status.ABORTED and state.has_written
            state = State(
                state.lease, status, has_written=status is Status.WRITTEN or stays_written
            )
        self._state = state
