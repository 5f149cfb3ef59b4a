"""One PostgreSQL transaction that never commits, used by one borrower at a time.

Each borrower's transaction, and each statement outside one, is a savepoint. Savepoints nest but
cannot interleave, so a borrower waits for another's transaction to end, unless it was started
from inside that transaction's block and may be what that block is waiting for.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import asyncpg

from asyncpool import PoolError, PoolTimeout
from asyncpool.testing.session_state import Borrower, SessionState, sets_for_transaction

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
_OWN_LOCKS = "SELECT FROM pg_catalog.pg_locks WHERE pid = pg_catalog.pg_backend_pid() AND locktype"
# A savepoint that has written holds a lock on an id of its own, beside the transaction's.
HAS_WRITTEN = f"SELECT EXISTS ({_OWN_LOCKS} = 'transactionid' OFFSET 1)"
# Only a rollback frees a transaction's advisory locks. This tells whether one would lose nothing.
_HAS_ONLY_LOCKED = f"""
    SELECT EXISTS ({_OWN_LOCKS} = 'advisory') AND NOT ({HAS_WRITTEN})
    AND NOT EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE is_holdable OFFSET 1)
    AND NOT EXISTS (SELECT FROM pg_catalog.pg_foreign_table)
"""

#: The transactions that the running code is inside of, those of its parent tasks included.
_inside: ContextVar[tuple[object, ...]] = ContextVar("asyncpool_test_transactions", default=())


class SharedSession:
    """Runs every borrower's statements on one asyncpg connection."""

    def __init__(self, conn: Any, timeout: float | None) -> None:
        self.conn = conn
        self._timeout = timeout
        self._state = SessionState(conn)
        self._open: list[Borrower] = []  # those in a transaction, the outermost first
        self._job: asyncio.Task[Any] | None = None
        self._statement: asyncio.Task[Any] | None = None
        self._changed = asyncio.Event()

    async def start(self) -> None:
        conn = self.conn
        # Behind a ROLLBACK in a script, the rest of that script would commit itself.
        is_own_session = conn.session.pooler != "transaction"
        can_lock = is_own_session and await conn.fetchval("SHOW transaction_read_only") == "off"
        if can_lock:
            await conn.execute("SET default_transaction_read_only = on")
        await conn.transaction().start()  # asyncpg 0.30 opens cursors only in one of its own
        if can_lock:
            await conn.execute("SET TRANSACTION READ WRITE")
        await conn.execute(_FORBID_COMMIT)
        await self._state.keep_objects()

    async def stop(self) -> None:
        if self._job is not None:
            self._job.cancel()
            await asyncio.wait([self._job])
        if not self.conn.is_closed():
            await self.conn.execute("ROLLBACK")

    def new_borrower(self) -> Borrower:
        return Borrower(self.conn.session.baseline.settings)

    def release(self, borrower: Borrower) -> None:
        """End a borrower's lease. The next job undoes what it left behind."""
        borrower.is_released = True
        self._wake()

    async def run(self, borrower: Borrower, statement: Work, texts: Sequence[str]) -> Any:
        """Run a borrower's statement, in its transaction or as one of its own."""
        if asyncio.current_task() is self._statement:  # one call that is made of others
            return await statement()
        may_start = asyncio.Event()

        async def cancellable() -> Any:
            await may_start.wait()
            self._statement = task
            borrower.texts += texts
            return await statement()

        async def work() -> Any:
            await self._state.switch_to(borrower)
            if borrower.transaction is not None:
                may_start.set()
                return await task
            if has_local_settings := sets_for_transaction(texts):
                await self._state.before_transaction(borrower)
            await self.conn.execute(_OPEN)
            may_start.set()
            try:
                result = await task
            except BaseException:
                await self._undo(borrower)
                raise
            # Inside another's transaction, a check would also fire that one's constraints.
            await self._commit(borrower, check_constraints=not self._open)
            if has_local_settings:
                await self._state.after_transaction(borrower, is_committed=True)
            return result

        task = asyncio.create_task(cancellable())
        try:
            return await self._exclusively(borrower, work)
        finally:
            task.cancel()

    async def begin(self, borrower: Borrower, readonly: bool) -> None:
        token = object()
        live = [other.transaction for other in self._open]
        _inside.set((*(outer for outer in _inside.get() if outer in live), token))

        async def work() -> None:
            await self._state.switch_to(borrower)
            await self._state.before_transaction(borrower)
            await self.conn.execute(_OPEN + "; SET TRANSACTION READ ONLY" * readonly)
            borrower.transaction = token
            self._open.append(borrower)

        await self._exclusively(borrower, work)

    async def end(self, borrower: Borrower, *, commit: bool) -> str:
        """End a borrower's transaction, and return the status that the server would."""

        async def work() -> str:
            is_committed = False
            with suppress(asyncpg.InFailedSQLTransactionError):
                await self._state.switch_to(borrower)
            try:
                with suppress(asyncpg.InFailedSQLTransactionError):
                    await (self._commit(borrower) if commit else self._undo(borrower))
                    is_committed = commit
            finally:
                self._open.remove(borrower)
                borrower.transaction = None
                await self._state.after_transaction(borrower, is_committed=is_committed)
            return "COMMIT" if is_committed else "ROLLBACK"

        status: str = await self._exclusively(borrower, work, is_ending=True)
        return status

    async def _commit(self, borrower: Borrower, *, check_constraints: bool = True) -> None:
        """End the innermost savepoint as COMMIT would: if that fails, it is rolled back."""
        try:
            self._require_transaction()
            if check_constraints:
                await self.conn.execute(_CHECK_CONSTRAINTS)
            if has_only_locked := await self.conn.fetchval(_HAS_ONLY_LOCKED):
                await self._state.save_settings()
            await self.conn.execute(_UNDO if has_only_locked else _KEEP)
        except BaseException:
            await self._undo(borrower)
            raise
        await self._state.after_savepoint(borrower, is_committed=True)

    async def _undo(self, borrower: Borrower) -> None:
        self._require_transaction()
        await self.conn.execute(_UNDO)
        await self._state.after_savepoint(borrower, is_committed=False)

    async def _exclusively(self, borrower: Borrower, work: Work, *, is_ending: bool = False) -> Any:
        try:
            async with asyncio.timeout(self._timeout or None):
                while self._job is not None or not self._may_run(borrower, is_ending):
                    await self._changed.wait()
        except TimeoutError:
            raise PoolTimeout(
                "inside rollback(), transactions run one at a time, and another one is still open. "
                "End it before waiting for work that was not started from inside its block"
            ) from None

        async def job() -> Any:
            self._require_transaction()
            if borrower.is_released:
                raise PoolError("the connection was released while this call was waiting")
            while self._open and self._open[-1].is_released:
                abandoned = self._open.pop()
                await self._undo(abandoned)
                await self._state.after_transaction(abandoned, is_committed=False)
            return await work()

        # Shielded, as a cancel that hit our own SQL would abort the whole test's transaction.
        self._job = asyncio.create_task(job())
        self._job.add_done_callback(self._job_done)
        return await asyncio.shield(self._job)

    def _may_run(self, borrower: Borrower, is_ending: bool) -> bool:
        innermost = next((one for one in reversed(self._open) if not one.is_released), borrower)
        return innermost is borrower or (not is_ending and innermost.transaction in _inside.get())

    def _job_done(self, job: asyncio.Task[Any]) -> None:
        self._job = None
        if not job.cancelled():
            job.exception()  # its caller may have gone
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _require_transaction(self) -> None:
        if not self.conn.is_in_transaction():
            raise PoolError(
                "the transaction of rollback() has ended, and the test's writes are gone: a "
                "script ran COMMIT or ROLLBACK. Send those as statements of their own"
            )
