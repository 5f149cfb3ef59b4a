"""A pooled psycopg connection: its baseline, and the way back to it."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from typing import Any
from weakref import WeakSet

import psycopg
from psycopg import errors, generators, pq
from psycopg.abc import PQGen
from psycopg.adapt import AdaptersMap
from psycopg.pq.abc import PGconn, PGresult

from asyncpool.drivers import postgres
from asyncpool.drivers.psycopg.link import ABORTED, ACTIVE, BROKEN, IDLE, IN_TRANSACTION, Link

_FAILED = int(pq.ExecStatus.FATAL_ERROR)
_DRIFT_CHECK = b"asyncpool_drift"
# A message is one transaction, which would wait if the borrower left it serializable deferrable.
_PLAIN_ISOLATION = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
# A statement's literals are read once, when it is prepared, and these decide how.
_LITERAL_SETTINGS = (b"TimeZone", b"DateStyle", b"IntervalStyle", b"standard_conforming_strings")
_has_literal = re.compile(rb"'|\$\w*\$").search


class AsyncConnection(psycopg.AsyncConnection[Any]):
    """psycopg's connection, waiting through a `Link`, with a commit that never fails quietly."""

    def __init__(self, pgconn: PGconn, *args: Any) -> None:
        super().__init__(pgconn, *args)
        self.session = Session(self)
        self.wait = self.session.link.wait  # type: ignore[method-assign]
        self._pool = None  # the attribute tells psycopg not to warn if a program exits with it open

    async def close(self) -> None:
        self._closed = True
        self.session.link.drop()

    async def _try_cancel(self, *, timeout: float = 5.0) -> None:
        link = self.session.link
        await link.settled()
        if self.pgconn.transaction_status == ACTIVE:
            try:
                await self.cancel_safe(timeout=link.patience)
            except psycopg.Error:
                link.drop()

    def _exec_command(self, command: Any, *args: Any, **kwargs: Any) -> PQGen[PGresult | None]:
        if command == b"DEALLOCATE ALL":
            self.session.drift_check_for = None
        elif command == b"COMMIT" and self.pgconn.transaction_status == ABORTED:
            return self._refuse_commit()
        return super()._exec_command(command, *args, **kwargs)

    def _refuse_commit(self) -> PQGen[None]:
        yield from super()._exec_command(b"ROLLBACK")
        raise postgres.aborted_transaction()


class _Names(OrderedDict[Any, bytes]):
    """psycopg's table of prepared statements, which tells the session of each new one."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __setitem__(self, key: Any, name: bytes) -> None:
        super().__setitem__(key, name)
        self._session.note_prepared(key[0], name)


class Session:
    """What the pool keeps beside one connection."""

    baseline: postgres.Baseline

    def __init__(self, conn: AsyncConnection) -> None:
        self.conn = conn
        self.pgconn = conn.pgconn
        self.link = Link(conn)
        self.init_texts: list[str] = []
        self.born_writable = False
        self.condemned_from = 0.0
        self.refused_write = False
        self.is_reset = False  # the audit of an open transaction did the reset as well

        # Set by a borrower's doings.
        self.is_altered = False
        self.blocks: list[Any] = []  # transaction(), pipeline() and copy(), entered and not left
        self.streams: WeakSet[AsyncGenerator[Any, None]] = WeakSet()
        self._own_literals: set[bytes] = set()  # statements prepared in its own time zone, say
        self._base_literals: list[bytes | None] | None = None
        conn._prepared._names = _Names(self)

        # The states of psycopg's statement cache that the drift check was last run and made for.
        self._cache_at_last_reset: object = None
        self.drift_check_for: object = None

        # libpq takes an error that comes between statements for a notice.
        self._last_words: psycopg.Error | None = None
        self._pass_notice_on = conn.pgconn.notice_handler
        conn.pgconn.notice_handler = self._on_notice

    def _on_notice(self, notice: PGresult) -> None:
        if notice.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) in (b"FATAL", b"PANIC"):
            reason = notice.get_error_message(self.pgconn._encoding)
            self._last_words = psycopg.OperationalError(f"the server is hanging up: {reason}")
        if self._pass_notice_on is not None:
            self._pass_notice_on(notice)

    def last_words(self) -> psycopg.Error | None:
        """The error with which the server ended the session, if that has been read."""
        self.pgconn.is_busy()  # which parses what has been read
        return self._last_words

    def record_statements(self) -> None:
        """Note what is executed, until `mark_baseline`."""
        cache = self.conn._prepared
        look_up = cache.get

        def get(query: Any, prepare: bool | None = None) -> Any:
            sent = (query.query, *filter(None, query.params or ()))
            self.init_texts += (bytes(text).decode("latin1") for text in sent)
            return look_up(query, prepare)

        cache.get = get  # type: ignore[method-assign]

    def mark_baseline(self, baseline: postgres.Baseline) -> None:
        conn = self.conn
        vars(conn._prepared).pop("get", None)
        self.init_texts = []
        self.baseline = baseline
        self._reset_sql = "; ".join([_PLAIN_ISOLATION, *baseline.reset_statements()]).encode()
        self._base_literals = self._literal_settings()
        self._adapters = conn.adapters
        self._attributes = dict(vars(conn))
        self._cache_limits = (conn.prepare_threshold, conn.prepared_max)
        self._callbacks = (self.pgconn.notice_handler, self.pgconn.notify_handler)

    def alter(self) -> None:
        """Give the borrower its own copies of the client's state, to change as it likes."""
        if not self.is_altered:
            self.is_altered = True
            conn = self.conn
            conn._adapters = AdaptersMap(self._adapters)
            conn._notice_handlers = list(conn._notice_handlers)
            conn._notify_handlers = list(conn._notify_handlers)

    def restore_client(self) -> None:
        conn, pgconn = self.conn, self.pgconn
        vars(conn).clear()
        vars(conn).update(self._attributes)
        conn.prepare_threshold, conn.prepared_max = self._cache_limits
        pgconn.notice_handler, pgconn.notify_handler = self._callbacks
        pgconn.untrace()
        pgconn.nonblocking = 1
        self.link.share(False)
        if self._own_literals:
            self.forget_statements(self._own_literals)
            self._own_literals.clear()
        self.is_altered = False

    def note_prepared(self, sql: bytes, name: bytes) -> None:
        """Keep a statement to this lease if the borrower's settings decided what it means."""
        if self._base_literals not in (None, self._literal_settings()) and _has_literal(sql):
            self._own_literals.add(name)
            self.alter()

    def _literal_settings(self) -> list[bytes | None]:
        return list(map(self.pgconn.parameter_status, _LITERAL_SETTINGS))

    @property
    def is_read_only(self) -> bool:
        names = (b"in_hot_standby", b"default_transaction_read_only")
        return b"on" in map(self.pgconn.parameter_status, names)

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing that the borrower began is still going on, a transaction aside."""
        conn = self.conn
        return not (
            self.blocks
            or conn.lock.locked()
            or self.link.settling
            or self.pgconn.transaction_status in (ACTIVE, BROKEN)
            or self.pgconn.pipeline_status
        )

    async def first_row(self, stream: AsyncGenerator[Any, None]) -> Any:
        """Start a stream. Leaving it early aborts the transaction, so ask now if that wrote."""
        async with self.conn.lock:
            can_ask = self.pgconn.transaction_status == IN_TRANSACTION and not self.conn._pipeline
            is_clean = can_ask and not await self.fetch(postgres.WRITES_QUERY)
        row = await anext(stream)
        self.link.had_work &= not is_clean
        return row

    async def come_to_rest(self) -> None:
        """End what the borrower left going, or the garbage collector would, in another's lease."""
        await self.link.settled()
        for stream in list(self.streams):
            await stream.aclose()
        while self.blocks:
            await self.blocks.pop().gen.aclose()
        async with self.conn.lock:  # held by a stream that the collector is closing
            if self.pgconn.transaction_status == ACTIVE:
                await self.link.discard_statement()
        self.conn._check_connection_ok()
        if not self.is_at_rest:
            raise RuntimeError("the borrower left a pipeline or a COPY unfinished")

    async def run(self, sql: str, values: list[str] | None = None) -> list[PGresult]:
        """Run the pool's own SQL, in no transaction but one that is open already."""
        encoding = self.pgconn._encoding
        send: Any = self.pgconn.send_query_params if values else self.pgconn.send_query
        arguments = [[value.encode(encoding) for value in values]] if values else []
        exchange = self._exchange(send, sql.encode(encoding), *arguments)
        results: list[PGresult] = await self.link.wait(exchange)
        return results

    def _attempt(self, send: Callable[..., None], *arguments: Any) -> PQGen[list[PGresult]]:
        send(*arguments)
        results: list[PGresult] = yield from generators.execute(self.pgconn)
        return results

    def _exchange(self, send: Callable[..., None], *arguments: Any) -> PQGen[list[PGresult]]:
        results = yield from self._attempt(send, *arguments)
        for result in results:
            if result.status == _FAILED:
                raise errors.error_from_result(result, encoding=self.pgconn._encoding)
        return results

    async def fetch(self, sql: str) -> list[list[str | None]]:
        [result] = await self.run(sql)
        encoding = self.pgconn._encoding

        def text(row: int, column: int) -> str | None:
            value = result.get_value(row, column)
            return None if value is None else value.decode(encoding)

        columns = range(result.nfields)
        return [[text(row, column) for column in columns] for row in range(result.ntuples)]

    async def reset(self, first: bytes = b"") -> list[PGresult]:
        """Return the server's session to the baseline, in one round trip as a rule.

        The statements in `first` go ahead in the same message, and so do their results.
        """
        cache, baseline, pgconn = self.conn._prepared, self.baseline, self.pgconn
        # The check is most of the work unless it is prepared, which pays once the cache is steady.
        state = (cache._prepared_idx, len(cache._names))
        was_steady, self._cache_at_last_reset = state == self._cache_at_last_reset, state
        is_prepared = state == self.drift_check_for
        check = b"EXECUTE " + _DRIFT_CHECK if is_prepared else self._drift_query()
        sql = b"%b%b; %b" % (first, self._reset_sql, check)
        results: list[PGresult] = await self.link.wait(self._attempt(pgconn.send_query, sql))
        if results[-1].status == _FAILED or results[-1].ntuples:
            if pgconn.transaction_status != IDLE:
                raise errors.error_from_result(results[-1], encoding=pgconn._encoding)
            await self.run(self._reset_sql.decode())
            await self._restore_prepared()
        elif was_steady and not is_prepared:
            await self._prepare_drift_check()
            self.drift_check_for = state
        if baseline.fixtures and await self.fetch(baseline.fixtures_query()):
            raise RuntimeError("the borrower changed the locks, cursors or temp objects of init")
        if backlog := self.conn._notifies_backlog:
            wanted = [notice for notice in backlog if notice.channel in baseline.channels]
            backlog.clear()
            backlog.extend(wanted)
        return results

    def _drift_query(self) -> bytes:
        names = [name.decode() for name in self.conn._prepared._names.values()]
        return self.baseline.prepared_drift_query(names).encode()

    async def _prepare_drift_check(self) -> None:
        if _DRIFT_CHECK.decode() in await self._prepared_on_server():
            await self.run(f"DEALLOCATE {_DRIFT_CHECK.decode()}")
        prepare = self._exchange(self.pgconn.send_prepare, _DRIFT_CHECK, self._drift_query())
        await self.link.wait(prepare)

    async def _prepared_on_server(self) -> dict[str, bool]:
        rows = await self.fetch(postgres.PREPARED_QUERY)
        return {str(name): from_sql == "t" for name, from_sql in rows}

    async def _restore_prepared(self) -> None:
        """Drop the statements that a borrower prepared in SQL, and forget those that it dropped."""
        self.drift_check_for = None
        present = await self._prepared_on_server()
        if not self.baseline.prepared <= present.keys():
            raise RuntimeError("a borrower dropped a statement that init had prepared")
        for name, from_sql in present.items():
            if from_sql and name not in self.baseline.prepared:
                await self.run(f"DEALLOCATE {postgres.identifier(name)}")
        names = self.conn._prepared._names
        for key, cached in list(names.items()):
            if present.get(cached.decode(), True):
                del names[key]

    def forget_statements(self, only: set[bytes] | None = None) -> None:
        """Have psycopg prepare its statements anew. It is safe in the middle of a lease."""
        cache = self.conn._prepared
        for key, name in list(cache._names.items()):
            if only is None or name in only:
                cache._to_flush.append(cache._names.pop(key))
