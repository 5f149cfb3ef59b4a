"""One PostgreSQL transaction that never commits, in which all borrowers take turns.

Each borrower's transaction, and each statement outside one, is a savepoint. Savepoints nest but
cannot interleave, so a borrower waits for another's transaction to end, unless it was started
from inside that transaction's block and may be what that block is waiting for.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any

import asyncpg

from asyncpool import PoolError, PoolTimeout
from asyncpool.drivers import postgres

Work = Callable[[], Awaitable[Any]]

_OPEN = "SAVEPOINT asyncpool_test"
_KEEP = "RELEASE asyncpool_test"
_UNDO = f"ROLLBACK TO asyncpool_test; {_KEEP}"
# A held cursor is run to its end by COMMIT, so this makes a real one fail.
_FORBID_COMMIT = (
    "DECLARE asyncpool_test CURSOR WITH HOLD FOR "
    "SELECT ('rollback() forbids this COMMIT' || pg_catalog.random())::int"
)
# What a commit would check, and then each constraint's own timing again.
_CHECK_CONSTRAINTS = """
    SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED;
    DO $$ DECLARE name text; BEGIN
        FOR name IN SELECT pg_catalog.format('%s.%I', connamespace::regnamespace, conname)
            FROM pg_catalog.pg_constraint WHERE condeferrable AND NOT condeferred
            AND pg_catalog.has_schema_privilege(connamespace, 'USAGE')
            AND NOT pg_catalog.pg_is_other_temp_schema(connamespace)
        LOOP EXECUTE 'SET CONSTRAINTS ' || name || ' IMMEDIATE'; END LOOP;
    END $$
"""

#: The transactions that the running code is inside of, those of its parent tasks included.
_inside: ContextVar[tuple[object, ...]] = ContextVar("asyncpool_test_transactions", default=())


class Guest:
    """What one lease would have had in a session of its own."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self.settings = self.settings_before_transaction = settings
        self.texts: list[str] = []  # that may name custom settings, which no catalog lists
        self.transaction: object = None  # a token, new for each
        self.has_left = False


class SharedSession:
    """Runs the guests' statements on one borrowed asyncpg connection."""

    def __init__(self, conn: Any, timeout: float | None) -> None:
        self.conn = conn
        self.baseline: Mapping[str, str] = conn.session.baseline.settings
        self._timeout = timeout
        self._open: list[Guest] = []  # those in a transaction, the outermost first
        self._tenant: Guest | None = None  # whose settings are in force
        self._job: asyncio.Task[Any] | None = None
        self._statement: asyncio.Task[Any] | None = None
        self._changed = asyncio.Event()

    async def start(self, *, pgbouncer: bool) -> None:
        conn = self.conn
        # Behind a ROLLBACK in a script, the rest of that script would commit itself.
        can_lock = not pgbouncer and await conn.fetchval("SHOW transaction_read_only") == "off"
        if can_lock:
            await conn.execute("SET default_transaction_read_only = on")
        await conn.transaction().start()
        await conn.execute("SET TRANSACTION READ WRITE; " * can_lock + _FORBID_COMMIT)

    async def stop(self) -> None:
        if self._job is not None:
            self._job.cancel()
            await asyncio.wait([self._job])
        if not self.conn.is_closed():
            await self.conn.execute("ROLLBACK")

    def leave(self, guest: Guest) -> None:
        """End a guest's lease. The next job rolls back what it left open."""
        guest.has_left = True
        self._wake()

    async def run(self, guest: Guest, statement: Work) -> Any:
        """Run a guest's statement, in its transaction or as one of its own."""
        if asyncio.current_task() is self._statement:  # one call that is made of others
            return await statement()
        may_start = asyncio.Event()

        async def cancellable() -> Any:
            await may_start.wait()
            self._statement = task
            return await statement()

        async def work() -> Any:
            await self._move_in(guest)
            if guest.transaction is not None:
                may_start.set()
                return await task
            await self.conn.execute(_OPEN)
            may_start.set()
            try:
                result = await task
                # Inside another's transaction, a check would also fire that one's constraints.
                await self.conn.execute(_KEEP if self._open else f"{_CHECK_CONSTRAINTS}; {_KEEP}")
            except BaseException:
                await self._undo()
                raise
            return result

        task = asyncio.create_task(cancellable())
        try:
            return await self._in_turn(guest, work)
        finally:
            task.cancel()

    async def begin(self, guest: Guest, readonly: bool) -> None:
        token = object()
        live = [other.transaction for other in self._open]
        _inside.set((*(outer for outer in _inside.get() if outer in live), token))

        async def work() -> None:
            if self._tenant is guest:
                await self._note_settings(guest)
            await self._move_in(guest)
            await self.conn.execute(_OPEN + "; SET TRANSACTION READ ONLY" * readonly)
            guest.settings_before_transaction, guest.transaction = guest.settings, token
            self._open.append(guest)

        await self._in_turn(guest, work)

    async def end(self, guest: Guest, *, commit: bool) -> str:
        """End a guest's transaction, and return the status that the server would."""

        async def work() -> str:
            is_kept = False
            try:
                await self._move_in(guest)
                if commit:
                    await self.conn.execute(f"{_CHECK_CONSTRAINTS}; {_KEEP}")
                    is_kept = True
            except asyncpg.InFailedSQLTransactionError:
                pass
            finally:
                self._open.remove(guest)
                self._tenant = guest.transaction = None
                guest.settings = guest.settings_before_transaction
                if not is_kept:
                    await self._undo()
            return "COMMIT" if is_kept else "ROLLBACK"

        status: str = await self._in_turn(guest, work, is_ending=True)
        return status

    async def _in_turn(self, guest: Guest, work: Work, *, is_ending: bool = False) -> Any:
        try:
            async with asyncio.timeout(self._timeout or None):
                while self._job is not None or not self._is_turn_of(guest, is_ending):
                    await self._changed.wait()
        except TimeoutError:
            raise PoolTimeout(
                "inside rollback(), transactions take turns, and another one is still open. "
                "End it before waiting for work that was not started from inside its block"
            ) from None

        async def job() -> Any:
            self._require_transaction()
            if guest.has_left:
                raise PoolError("the connection was released while this call waited for its turn")
            while self._open and self._open[-1].has_left:
                self._open.pop()
                self._tenant = None
                await self._undo()
            return await work()

        # Shielded, as a cancel that hit our own SQL would abort the whole test's transaction.
        self._job = asyncio.create_task(job())
        self._job.add_done_callback(self._job_done)
        return await asyncio.shield(self._job)

    def _is_turn_of(self, guest: Guest, is_ending: bool) -> bool:
        innermost = next((other for other in reversed(self._open) if not other.has_left), guest)
        return innermost is guest or (not is_ending and innermost.transaction in _inside.get())

    def _job_done(self, job: asyncio.Task[Any]) -> None:
        self._job = None
        if not job.cancelled():
            job.exception()  # its caller may have gone
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _move_in(self, guest: Guest) -> None:
        """Replace the last guest's settings with this one's."""
        last = self._tenant
        if last is guest:
            return
        if last is not None and not last.has_left:
            await self._note_settings(last)
        again = postgres.settings_statement(guest.settings) if guest.settings else ""
        self._tenant = None
        await self.conn.execute(f"RESET ALL; SET SESSION AUTHORIZATION DEFAULT; {again}")
        self._tenant = guest

    async def _note_settings(self, guest: Guest) -> None:
        found = await postgres.survey(self.conn.fetch, None, [*guest.settings, *guest.texts])
        guest.settings = found.settings

    async def _undo(self) -> None:
        self._require_transaction()
        await self.conn.execute(_UNDO)

    def _require_transaction(self) -> None:
        if not self.conn.is_in_transaction():
            raise PoolError(
                "the transaction of rollback() has ended, and the test's writes are gone: a "
                "script ran COMMIT or ROLLBACK. Send those as statements of their own"
            )
