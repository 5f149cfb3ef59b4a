"""Running a borrower's statements as a new connection would, whatever is cached."""

from __future__ import annotations

import functools
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import asyncpg

from asyncpool.drivers.asyncpg.batch import cancellable
from asyncpool.drivers.asyncpg.cache import Cached, is_encoding_error
from asyncpool.drivers.postgres.plans import Effect
from asyncpool.drivers.postgres.transactions import find_commit, is_plain_query, work_query

if TYPE_CHECKING:
    from asyncpool.drivers.asyncpg.session import Session

Result = TypeVar("Result")

# A pipelined reset would find these too, but by failing, which the server logs.
_needs_awaited_reset = re.compile(r"\b(prepare|deallocate|discard|idle_session_timeout)\b", re.I)
_drops_statements = re.compile(r"\b(deallocate|discard)\s+(prepare\s+)?all\b", re.I)
_MOST_TEXTS = 256
_END = Effect.END
_ORDINARY = (Effect.UNKNOWN, Effect.NONE)
_MAY_SET = (Effect.SET, Effect.CHANGE, Effect.SCRIPT)


class Runner:
    """Every statement of a borrower passes through `before`, `take_cached` or `run_cached`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._protocol = session.protocol
        self._pipeline = session.pipeline
        self._statements = session.statements
        self._record_class = session.protocol.get_record_class()
        self._transaction_texts: set[str] = set()
        self.commits_sent = 0
        #: Whether a statement that was not in the cache has run since the last reset.
        self.needs_guards = False

    async def before(
        self, sql: str, timeout: float | None, may_be_script: bool = False, is_cached: bool = False
    ) -> None:
        """Make the session fit to run `sql`, and take note of what that may do."""
        if self._session.cancel_watch is not None:
            await self._session.wait_for_cancel(timeout)
        plans = self._session.plans
        effect = None if plans is None else plans.effects.of(sql, may_be_script)
        if effect not in _ORDINARY and find_commit(sql):
            self.commits_sent += 1
        if plans is None or effect is None:
            return self._remember(sql)
        if effect is _END:
            return plans.note(effect, sql)
        self._remember(sql)
        if plans.needs_check(effect):
            await self.check_scope(sql, timeout)
        plans.note(effect, sql)
        self.needs_guards |= not is_cached and effect is not Effect.CONTROL
        if effect in _MAY_SET and _needs_awaited_reset.search(sql):
            self._session.needs_awaited_reset = True
            if _drops_statements.search(sql):
                self._statements.clear()

    async def check_scope(self, sql: str, timeout: float | None) -> None:
        """The first half of `before`, for a statement that is only being prepared."""
        await self._session.wait_for_cancel(timeout)
        plans = self._session.plans
        if plans is None or self._pipeline.is_aborted:
            return
        if plans.needs_check(effect := plans.effects.of(sql)):
            await plans.check(effect, functools.partial(self._session.fetch, timeout=timeout))
            self._statements.enter(plans.scope)

    def _remember(self, sql: str) -> None:
        if not self._protocol.is_in_transaction():
            self._transaction_texts.clear()
        if len(self._transaction_texts) < _MOST_TEXTS:
            self._transaction_texts.add(sql)

    def take_cached(self, sql: str, args: Sequence[Any]) -> Cached | None:
        """The start of `run_cached`, without awaiting, if the statement can be sent at once."""
        plans = self._session.plans
        if plans is None or self._session.cancel_watch is not None:
            return None
        cached = self._statements.find((sql, self._record_class, False))
        if cached is None or (cached.checks and not cached.fits((args,))):
            return None
        if not plans.note_if_ordinary(sql):
            return None
        if self._protocol.is_in_transaction():
            self._remember(sql)
        return cached

    async def run_cached(
        self,
        sql: str,
        record_class: type | None,
        rows: Sequence[Sequence[Any]] | None,
        timeout: float | None,
        run: Callable[[], Awaitable[Result]],
    ) -> Result:
        """Await `run`, which finds `sql` in the cache or prepares it, and then executes it.

        `rows` are the arguments for each execution, or None if they can only be read once.
        """
        await self.before(sql, timeout, is_cached=True)
        cached = self._statements.find((sql, record_class or self._record_class, False))
        opening = self._pipeline.opening
        self.needs_guards |= cached is None
        try:
            if rows is not None and (cached is None or cached.fits(rows)):
                return await run()
            with self._statements.bypassed():
                return await run()
        except asyncpg.PostgresError as error:
            if not await self.can_retry(error, sql, record_class, rows, cached, opening):
                raise
        return await run()

    async def can_retry(
        self,
        error: asyncpg.PostgresError,
        sql: str,
        record_class: type | None,
        rows: Sequence[Sequence[Any]] | None,
        cached: Cached | None,
        opening: Sequence[bytes],
    ) -> bool:
        """`cached` and `opening` are what the cache and the pipeline held before the attempt."""
        key = (sql, record_class or self._record_class, False)
        if not await self._statements.forget_if_outdated(error, key, cached) or rows is None:
            return False
        is_unsent = is_encoding_error(error) and len(rows) == 1
        if is_unsent or not self._session.conn.is_in_transaction():
            return True
        if not opening or not self._pipeline.is_aborted:
            return False
        self._pipeline.defer_restart(opening)  # nothing else had run in it
        return True

    async def run_batch(
        self, send: Callable[[], Awaitable[Result]], timeout: float | None
    ) -> Result:
        # Unaware of a deferred BEGIN, asyncpg would end a failed batch with ROLLBACK.
        is_unaware = (
            self._session.conn.is_in_transaction() and not self._protocol.is_in_transaction()
        )
        if is_unaware or self._pipeline.is_holding or self._pipeline.opening:
            await self._session.catch_up(timeout)
        return await cancellable(send(), self._session.abort)

    @property
    def may_hold_locks(self) -> bool:
        """Whether the open transaction shows any sign of being more than plain queries."""
        texts = self._transaction_texts
        return len(texts) >= _MOST_TEXTS or not all(map(is_plain_query, texts))

    async def may_have_work(self) -> bool:
        """Whether rolling back the open transaction may lose more than its reads."""
        if len(self._transaction_texts) >= _MOST_TEXTS:
            return True
        try:
            return bool(await self._session.fetch(work_query(self._transaction_texts)))
        except asyncpg.PostgresError:  # it has failed, or the role may not look
            return True
