"""Runs a program, on a pool or on bare connections, and notes what each step gave."""

import asyncio
import contextlib
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from .program import (
    Abandon,
    Acquire,
    Call,
    Cancel,
    Inspect,
    Kill,
    Migrate,
    Savepoint,
    Shortcut,
    Swap,
    Timeout,
    Transaction,
)

HANG_TIMEOUT = 20
POLL_INTERVAL = 0.002
CONNECTION_LOST = "connection lost"


class ApplicationError(Exception):
    """What a borrower's own code raises."""


class Status(Enum):
    """What a bare connection says of its transaction."""

    IDLE = auto()
    READING = auto()
    UNSURE = auto()  # it may hold work that does not show as a write
    WRITTEN = auto()
    ABORTED = auto()


@dataclass(frozen=True)
class State:
    """What was known of the bare connection before a step."""

    lease: object = None
    status: Status = Status.IDLE
    has_written: bool = False
    is_dead: bool = False


@dataclass(frozen=True)
class Outcome:
    """What a step gave. For a block, that is how it ended."""

    step: object
    value: str | None = None
    error: str | None = None
    message: str = field(default="", compare=False)
    state: State = field(default=State(), compare=False)

    def __str__(self):
        return f"{self.error}: {self.message}" if self.error else f"{self.value:.600}"


class Run:
    """What the two ways of running a program have in common."""

    def __init__(self, driver, database, program):
        self.driver, self.database, self.program = driver, database, program
        self.outcomes = []
        self._last_error = None
        self._lease_timeout = None

    async def run(self):
        await self.database.rebuild(self.program.schema)
        async with self.opened():
            for event in (*self.program.events, Inspect()):
                try:
                    async with asyncio.timeout(HANG_TIMEOUT):
                        await self._event(event)
                except TimeoutError:
                    self.outcomes.append(Outcome(event, error="hangs"))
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


class PooledRun(Run):
    """Runs every lease on one pool, with no pause between them."""

    @contextlib.asynccontextmanager
    async def opened(self):
        # With two connections a bystander always holds one, so a lease's connection is no
        # matter of timing.
        swaps = Swap() in self.program.events
        self.pool = self.driver.create_pool(
            self.database.url,
            max_size=1 + swaps,
            close_timeout=1,
            settings=self.program.settings,
            init=self._init if self.program.init or self.driver.needs_init else None,
        )
        async with self.pool:
            self._held = await self.pool.acquire() if swaps else None
            try:
                yield
            finally:
                if swaps:
                    await self.pool.release(self._held)

    async def _init(self, conn):
        await self.driver.init(conn, self.database, self.program.init)

    def borrow(self, lease):
        return self.driver.borrow(self.pool, lease)

    async def call(self, conn, call, endless=False):
        if conn is None:
            return await self.driver.shortcut(self.pool, call)
        return await self.driver.call(conn, call)

    async def migrate(self, sql):
        await self.pool.execute(sql)

    async def swap(self):
        held, self._held = self._held, await self.pool.acquire()
        await self.pool.release(held)

    async def abandon(self, event):
        async def read():
            async with self.borrow(Transaction() if event.in_transaction else Acquire()) as conn:
                await self.call(conn, event.call)

        reader = asyncio.create_task(read())
        for _ in range(event.turns):
            await asyncio.sleep(0)
        reader.cancel()
        await asyncio.gather(reader, return_exceptions=True)


class BareRun(Run):
    """Runs each lease on a new connection.

    `refused` maps positions to errors of the pool's. The calls there fail here too, unrun.
    """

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
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await self.driver.interrupt(conn, self.database, running)
            raise

    async def perform(self, conn, step):
        refusal = self._refused.get(len(self.outcomes))
        if refusal is None or refusal.step != step:
            return await super().perform(conn, step)
        if conn is not None and self.driver.aborts_transaction(refusal.error):
            await self.driver.execute(conn, "select no_such_column", ())
        raise ApplicationError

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
