"""The client's half of a pooled asyncpg connection: its baseline, and what has strayed from it."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection
from contextvars import Context
from typing import Any

from asyncpool.drivers import postgres
from asyncpool.drivers.asyncpg.connection import pooled
from asyncpool.drivers.asyncpg.tap import PlainTap, Tap
from asyncpool.drivers.asyncpg.wire import Wire, frame

_QUOTE = re.compile(r"'|\$\w*\$")
_LISTENER_SETS = ("_log_listeners", "_termination_listeners", "_query_loggers")
_REPORTED_SETTINGS = """application_name DateStyle default_transaction_read_only IntervalStyle
    is_superuser search_path session_authorization standard_conforming_strings TimeZone"""

# A statement's literals are read once, when it is prepared, and these decide how.
LITERAL_SETTINGS = ("TimeZone", "DateStyle", "IntervalStyle", "standard_conforming_strings")

Codecs = dict[tuple[str, str], Callable[[], Awaitable[None]]]


class Session:
    """What the pool keeps beside one connection."""

    baseline: postgres.Baseline
    reset_sql: str

    def __init__(self, conn: Any, siblings: Collection[Session], cancel_limit: float) -> None:
        self.conn = conn
        self.siblings = siblings
        self.server = conn.get_settings()
        self.fileno: int = conn._transport.get_extra_info("socket").fileno()
        self.wire: Wire | None = None
        self.tap: Tap = PlainTap(conn._protocol)  # the wire, once there is one
        conn._transport.set_protocol(self.tap)
        self.plain_execute: object = None  # asyncpg's `_execute`, if it is safe to skip
        self.init_texts: list[str] = []
        self.born_writable = False
        self.condemned_from = 0.0

        # Set by a borrower's doings.
        self.deferred_transaction: object = None
        self.needs_plain_reset = False
        self.refused_write = False
        self.has_listeners = False
        self.listening_handle: object = None
        self.codecs: Codecs = {}  # for each type, the last call that set its codec
        self.named_statements: list[Any] = []
        self.has_own_literals = False
        self.statements_with_own_literals: set[str] = set()
        self._base_literals = self._literal_settings()

        self.cancel_limit = cancel_limit
        self._cancel_timer: asyncio.TimerHandle | None = None
        # The class is changed, not passed to connect(), which a user's own function may ignore.
        conn.__class__ = pooled(conn.__class__)
        conn.session = self

    def note_query(self, query: Any) -> None:
        self.init_texts += (query.query, repr(query.args))

    def mark_baseline(self) -> None:
        conn = self.conn
        self.encoding = self.server.get_text_codec()
        self._base_literals = self._literal_settings()
        self._base_codecs, self.codecs = self.codecs, {}
        self._base_channels = {name: set(calls) for name, calls in conn._listeners.items()}
        self._base_listeners = {name: set(getattr(conn, name)) for name in _LISTENER_SETS}
        self._base_reports = b"".join(
            frame(b"S", f"{name}\0{getattr(self.server, name)}\0".encode())
            for name in _REPORTED_SETTINGS.split()
            if hasattr(self.server, name)
        )

    @property
    def is_read_only(self) -> bool:
        names = ("in_hot_standby", "default_transaction_read_only")
        return any(getattr(self.server, name, "off") == "on" for name in names)

    async def run(self, sql: str) -> str:
        """Run the pool's own SQL, out of sight of query loggers and tracing."""
        self.conn._check_open()
        status: str = await self.conn._protocol.query(sql, None)
        return status

    async def gives_row(self, sql: str) -> bool:
        return await self.run(sql) != "SELECT 0"

    async def fetch(self, sql: str) -> list[Any]:
        conn = self.conn
        state = await conn._get_statement(sql, None, use_cache=False, ignore_custom_codec=True)
        rows: list[Any] = await conn._protocol.bind_execute(state, (), "", 0, False, None)
        return rows

    async def finish_begin(self) -> None:
        """Send a deferred BEGIN. Unaware of it, asyncpg would end a failed batch with ROLLBACK."""
        if self.conn.is_in_transaction() and not self.conn._protocol.is_in_transaction():
            await self.run("SHOW transaction_isolation")  # takes no snapshot

    def drop_listeners(self) -> None:
        conn = self.conn
        conn._listeners = {name: set(calls) for name, calls in self._base_channels.items()}
        for name, listeners in self._base_listeners.items():
            setattr(conn, name, set(listeners))
        self.has_listeners, self.listening_handle = False, None

    def report_baseline(self) -> None:
        """Tell asyncpg now what the server will report once the deferred reset has run."""
        if self.wire is not None and self.wire.is_resetting:
            self.conn._protocol.data_received(self._base_reports)

    async def restore_codecs(self) -> None:
        for schema, name in list(self.codecs):
            await self.conn.reset_type_codec(name, schema=schema)
            if (schema, name) in self._base_codecs:
                await self._base_codecs[schema, name]()
        self.codecs.clear()

    def cached_statements(self) -> dict[str, str]:
        states = self.conn._stmt_cache.iter_statements()
        return {state.name: state.query for state in states if not state.closed}

    def note_statement(self, name: str) -> None:
        if self.has_own_literals or self._literal_settings() != self._base_literals:
            self.has_own_literals = True
            self.statements_with_own_literals.add(name)

    def forget_own_literals(self) -> None:
        """Uncache the statements whose literals were read in the borrower's own time zone."""
        for state in list(self.conn._stmt_cache.iter_statements()):
            if state.name in self.statements_with_own_literals and _QUOTE.search(state.query):
                state.mark_closed()
                self.conn._maybe_gc_stmt(state)
        self.has_own_literals = False
        self.statements_with_own_literals.clear()

    def _literal_settings(self) -> list[str | None]:
        return [getattr(self.server, name, None) for name in LITERAL_SETTINGS]

    def forget_statements(self) -> dict[bytes, bytes]:
        known = {name.encode(): sql.encode() for name, sql in self.cached_statements().items()}
        self.conn._drop_local_statement_cache()
        return known

    async def restore_prepared(self) -> None:
        """Drop the statements that a borrower named, and forget those that it dropped."""
        for state in self.named_statements:
            state.attach()  # or asyncpg would close the name later, when it may be another's
        named = {state.name for state in self.named_statements}
        self.named_statements.clear()
        await self.conn._cleanup_stmts()
        present = dict(await self.fetch(postgres.PREPARED_QUERY))
        if not self.baseline.prepared <= present.keys():
            raise RuntimeError("a borrower dropped a statement that init had prepared")
        if not self.cached_statements().keys() <= present.keys():
            self.conn._drop_local_statement_cache()
        for name, from_sql in present.items():
            if (from_sql or name in named) and name not in self.baseline.prepared:
                await self.run(f"DEALLOCATE {postgres.identifier(name)}")

    def watch_cancel(self) -> None:
        """Bound the wait for a cancel, which asyncpg would keep up for ever on a silent network."""

        def check() -> None:
            if self.conn._cancellations:
                self.conn.terminate()

        self.stop_timer()
        loop = asyncio.get_running_loop()
        self._cancel_timer = loop.call_later(self.cancel_limit, check, context=Context())

    def stop_timer(self) -> None:
        if self._cancel_timer is not None:
            self._cancel_timer.cancel()
