"""What the pool keeps beside an asyncpg connection, and the way back to its baseline."""

from __future__ import annotations

import asyncio
import functools
import logging
import warnings
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextvars import Context
from typing import TYPE_CHECKING, Any

import asyncpg

from asyncpool.drivers import postgres
from asyncpool.drivers.asyncpg import messages, private
from asyncpool.drivers.asyncpg.cache import StatementCache
from asyncpool.drivers.asyncpg.cancel import finish_cancel
from asyncpool.drivers.asyncpg.pipeline import Pipeline
from asyncpool.drivers.asyncpg.runner import Runner
from asyncpool.drivers.postgres.plans import DISCARD_PLANS, HAS_TEMP, TEMP_QUERY, Effect, Plans
from asyncpool.drivers.postgres.session import PostgresSession

if TYPE_CHECKING:
    from asyncpool.drivers.asyncpg.setup import Learned

Codecs = dict[tuple[str, str], functools.partial[Awaitable[None]]]

# The least that the server can be asked. It takes no snapshot.
_NOTHING = "SHOW transaction_isolation"
_REPORTED_SETTINGS = """application_name DateStyle default_transaction_read_only IntervalStyle
    is_superuser search_path session_authorization standard_conforming_strings TimeZone""".split()  # noqa: SIM905


class Session(PostgresSession):
    """One connection's state: what its borrower has done, and how to undo that."""

    # With over thirty attributes in its dict, CPython would read each one more slowly.
    __slots__ = (
        *("conn", "siblings", "protocol", "server", "fileno", "pipeline", "statements", "runner"),
        *("cancel_watch", "plain_execute", "awaited_because", "needs_awaited_reset", "codecs"),
        "learned",
    )

    def __init__(
        self,
        conn: private.Connection,
        siblings: Collection[Session],
        cancel_timeout: float,
        on_disconnect: Callable[[], None],
    ) -> None:
        self.conn = conn
        self.siblings = siblings
        self.cancel_timeout = cancel_timeout
        self._on_disconnect = on_disconnect
        self.protocol, transport = private.parts(conn)
        self.server = conn.get_settings()
        self.fileno: int = transport.get_extra_info("socket").fileno()
        self.pipeline = Pipeline(self.protocol, transport, self)
        self.statements = private.replace_cache(conn, StatementCache)
        self.runner = Runner(self)
        self.cancel_watch: asyncio.Task[None] | None = None
        self.init_texts = []
        self.plain_execute = private.plain_execute(conn)
        #: What the server said of types, kept once `PrivateStatements` has asyncpg forget them.
        self.known_types: dict[frozenset[int], Any] | None = None
        #: What `Setup` has found out, until the schema is reloaded.
        self.learned: Learned | None = None
        #: Why resets and BEGINs are not pipelined, or None if they are.
        self.awaited_because: str | None = "the connection is not ready"
        #: Whether `pipeline.reset` serves, awaited or not. The server runs it four times as fast.
        self.has_prepared_reset = False

        # Set by what a borrower does.
        self.deferred_transaction: object = None
        self._deferred_isolation: str | None = None
        self._runs_functions = False
        self.last_status = ""
        self.needs_awaited_reset = False
        self.listening_handle: object = None
        self.codecs: Codecs = {}  # for each type, the last call that set its codec
        self.named_statements: dict[str, private.Statement | None] = {}
        conn.session = self

    @property
    def announced_pid(self) -> int:
        return self.protocol.get_server_pid()

    def reported(self, name: str) -> str | None:
        return getattr(self.server, name, None)

    def clear_statement_cache(self) -> None:
        self.statements.clear()

    def abort(self) -> None:
        self.pipeline.stop_timer()
        private.terminate(self.conn)

    # The pool's own SQL, which query loggers do not see.

    async def run(self, sql: str, timeout: float | None = None) -> str:
        await self.wait_for_cancel(timeout)
        return await self.protocol.query(sql, timeout)

    async def fetch(self, sql: str, timeout: float | None = None) -> list[list[str | None]]:
        await self.wait_for_cancel(timeout)
        # Half a notification may have come. If so, a reply that is known shows where frames start.
        is_aligned = self.pipeline.is_ready or bool(self.pipeline.opening)
        captured = bytearray()
        self.pipeline.on_data = captured.extend
        try:
            await self.protocol.query(sql if is_aligned else f"{_NOTHING}; {sql}", timeout)
        finally:
            self.pipeline.on_data = None
        reply = captured if is_aligned else captured.partition(messages.frame(b"C", b"SHOW\0"))[2]
        return messages.rows(bytes(reply), self.server.get_text_codec().name)

    async def catch_up(self, timeout: float | None = None) -> None:
        """Have all that was deferred sent, and wait for the answer."""
        await self.run(_NOTHING, timeout)

    def can_defer_begin(self) -> bool:
        is_cancelling = self.cancel_watch is not None and self.is_cancelling
        is_open = self.protocol.is_connected()
        return is_open and self.pipeline.is_idle and not (self.awaited_because or is_cancelling)

    def defer_begin(
        self, isolation: Any, statements: Sequence[bytes], begin: bytes = messages.BEGIN
    ) -> None:
        """Have BEGIN and `statements` go ahead of the next message."""
        # asyncpg's own object, so that conn.transaction() inside makes a savepoint. It is never
        # started, and only its isolation is read.
        if self.deferred_transaction is None or isolation != self._deferred_isolation:
            self.deferred_transaction = self.conn.transaction(isolation=isolation)
            self._deferred_isolation = isolation
        self.pipeline.defer_begin(statements, begin)
        private.set_transaction(self.conn, self.deferred_transaction)

    def enter_scope(self, settings: Mapping[str, str]) -> bool:
        """Take note of a transaction's settings, and say whether the plans must be discarded."""
        if self.plans is None:
            return False
        before, discards = self.plans.scope, self.plans.begin(settings)
        if self.plans.scope is not before:
            self.statements.enter(self.plans.scope)
        return discards

    def settings_messages(self, settings: Mapping[str, str]) -> list[bytes]:
        """`enter_scope`, and the statements for `defer_begin` that apply the settings."""
        if not settings:
            return []
        sql, values = postgres.local_settings(settings)
        encoding = self.server.get_text_codec().name
        statements = [messages.statement(sql, [value.encode(encoding) for value in values])]
        if self.enter_scope(settings):
            statements.append(messages.statement(DISCARD_PLANS))
        return statements

    def try_rollback(self) -> bool:
        """Roll back without awaiting the reply, or return False if it has to be awaited.

        The session is then idle, and all that follows on it runs after the rollback. The locks stay
        until the message is sent: call `pipeline.send_rollback` within a turn of the loop.
        """
        pipeline = self.pipeline
        if self.awaited_because or self.is_cancelling or not pipeline.is_ready:
            return False
        # The rollback may bring back an encoding, which asyncpg must know for the next arguments.
        if not self.protocol.is_connected() or self.server.get_text_codec() is not self.encoding:
            return False
        if not pipeline.is_idle:
            pipeline.defer_rollback()
        if self.plans is not None:
            self.plans.note(Effect.END, "")
        private.set_transaction(self.conn, None)
        return True

    # Cancellation.

    @property
    def is_cancelling(self) -> bool:
        return self.cancel_watch is not None and not self.cancel_watch.done()

    def watch_cancel(self, sent: asyncio.Future[None]) -> None:
        """Follow a cancel that asyncpg has begun. `sent` is done once the server has it."""
        watch = finish_cancel(self, sent, is_read=bool(self.read_ending))
        self.cancel_watch = asyncio.get_running_loop().create_task(watch, context=Context())

    async def wait_for_cancel(self, timeout: float | None = None) -> None:
        """Wait until any cancelled statement has ended, and raise if the connection has."""
        if self.cancel_watch is not None:
            if not self.cancel_watch.done():
                async with asyncio.timeout(timeout):
                    await asyncio.wait([self.cancel_watch])
            self.cancel_watch = None
        if self.conn.is_closed():
            raise asyncpg.InterfaceError("connection is closed")

    # What the pipeline hears.

    def on_report(self) -> None:
        if self.plans is not None:
            self.plans.note_reports(self.reported)

    def on_finding(self, reason: str) -> None:
        """Act on what a reset has found, by giving a row or by failing."""
        assert self.plans is not None
        if reason.startswith(messages.RAN_PLPGSQL):
            self._runs_functions = True
            return
        self.plans.always_checks = True
        if not reason.startswith(HAS_TEMP):
            self.awaited_because, self.has_prepared_reset = reason, False

    def on_connection_lost(self) -> None:
        if self.cancel_watch is not None:
            self.cancel_watch.cancel()
        self._on_disconnect()

    # The baseline, and the way back to it.

    def note_query(self, query: asyncpg.connection.LoggedQuery) -> None:
        self.init_texts += (query.query, repr(query.args))

    def mark_baseline(self) -> None:
        self.encoding = self.server.get_text_codec()
        self.baseline_codecs, self.codecs = self.codecs, {}
        self.baseline_reports = _shared_reports(tuple(map(self.reported, _REPORTED_SETTINGS)))
        self._baseline_listeners = private.listeners(self.conn)
        private.set_listeners(self.conn, self._baseline_listeners)
        self.named_statements.clear()
        self.needs_awaited_reset = False
        self.statements.enter(self.plans.scope if self.plans else ())

    def restore_listeners(self) -> None:
        self.listening_handle = None
        now, baseline = private.listeners(self.conn), self._baseline_listeners
        if now == baseline or self.conn.is_closed():
            return
        private.set_listeners(self.conn, baseline)
        channels = [name for name, calls in now[0].items() if calls - baseline[0].get(name, set())]
        if channels or now[1] - baseline[1]:
            subject = ", ".join(map(repr, channels)) or "log messages"
            message = f"a connection was released with an active listener for {subject}"
            try:
                warnings.warn(f"{message}, which is removed", asyncpg.InterfaceWarning, 1)
            except asyncpg.InterfaceWarning:  # a filter must not stop the release
                logging.getLogger("asyncpool").warning(message)

    def try_reset(self, whole_session: bool) -> bool | asyncio.Future[None]:
        """Have the reset go ahead of the next message, or alone, if that is all that it takes."""
        conn, pipeline, plans = self.conn, self.pipeline, self.plans
        self.listening_handle = None
        if not private.is_as_lent(conn, self._baseline_listeners):
            self.restore_listeners()
            if not private.is_as_lent(conn, self._baseline_listeners):
                return False
        if not pipeline.is_idle or (self.cancel_watch is not None and self.is_cancelling):
            return False
        if not whole_session or self.pooler == "transaction":
            if plans is not None:
                plans.end_lease()
            return True
        if plans is None or not self.has_prepared_reset or self.needs_awaited_reset or self.codecs:
            return False
        if plans.checks_left <= 0:
            return False  # it is to be replaced
        # asyncpg would encode the next borrower's arguments before hearing of the reset.
        if self.server.get_text_codec() is not self.encoding:
            return False
        self._defer_reset(plans)
        return pipeline.send_reset() if self.awaited_because else True

    def _defer_reset(self, plans: Plans) -> None:
        pipeline, scope = self.pipeline, plans.scope
        if plans.reset():
            pipeline.defer_reset(pipeline.reset.discarding)
        elif self.runner.needs_guards or self._runs_functions:
            pipeline.defer_reset(pipeline.reset.guarded)
        else:
            pipeline.defer_reset(pipeline.reset.usual)
        self.runner.needs_guards = False
        if plans.scope is not scope:
            self.statements.enter(plans.scope)

    def prepare_reset(self) -> None:
        # While a borrower runs, the reset's statements must exist: their loss is the only sign
        # of a DEALLOCATE ALL inside a function.
        self.pipeline.prepare_reset()
        self.has_prepared_reset = True

    async def reset(self) -> None:
        """The awaited reset. It takes one round trip, unless it finds more to do."""
        plans, baseline = self.plans, self.baseline
        assert plans is not None
        is_usual = self.pipeline.is_idle and self.server.get_text_codec() is self.encoding
        if is_usual and self.has_prepared_reset and not self.needs_awaited_reset:
            self._defer_reset(plans)
            return await self.catch_up()
        discards = plans.reset()
        self.statements.enter(plans.scope)
        cached = [each.name for each in self.statements.iter_statements() if not each.closed]
        statements = (
            postgres.BEGIN_RESET,
            "SET LOCAL statement_timeout = 0",
            f"{TEMP_QUERY}; {DISCARD_PLANS}" if discards else plans.missed_query,
            *baseline.reset_statements(),
            "COMMIT",
            baseline.prepared_drift_query(cached),
        )
        rows = await self.fetch("; ".join(statements))
        if any(rows):  # only the last query gives a row with no columns
            plans.always_checks = True
            if not discards:
                await self.run(DISCARD_PLANS)
        if [] in rows or self.named_statements:
            await self._restore_prepared(cached)
        await self.check_init_objects()
        if self.has_prepared_reset and (self.needs_awaited_reset or [] in rows):
            self.prepare_reset()
            await self.catch_up()

    async def _restore_prepared(self, cached: Collection[str]) -> None:
        """Drop the statements that a borrower named, and forget those that it dropped."""
        named, self.named_statements = self.named_statements, {}
        for statement in filter(None, named.values()):
            statement.attach()  # or asyncpg would close the name later, when it may be another's
        await private.close_unused_statements(self.conn)
        if not await self.drop_prepared(named.__contains__) >= set(cached):
            self.statements.clear()

    async def restore_codecs(self) -> None:
        for schema, name in list(self.codecs):
            await self.conn.reset_type_codec(name, schema=schema)
            if (schema, name) in self.baseline_codecs:
                await self.baseline_codecs[schema, name]()
        self.codecs.clear()
        self.statements.enter_codecs("")


@functools.lru_cache(maxsize=8)
def _shared_reports(values: tuple[str | None, ...]) -> dict[str, str | None]:
    return dict(zip(_REPORTED_SETTINGS, values, strict=True))
