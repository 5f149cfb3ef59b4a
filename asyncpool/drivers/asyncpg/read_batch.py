"""Many reads in one request.

    BEGIN READ ONLY; read; finish; ROLLBACK AND CHAIN; read; finish; ... ROLLBACK; Sync

Each read's settings go just ahead of it. `finish` frees the advisory locks that a rollback would
keep, and gives the server's time for the read. Why no read can get another's rows or state:

- Only a statement that the server has described as giving rows is sent. None of those can end a
  transaction block or start a COPY, so each is answered by exactly one completion or one error.
- There is one Sync, at the end. After an error, or a cancel, the server skips everything up to it,
  so nothing runs behind a rollback that did not happen.
- An error may have been a neighbour's doing, so it is never passed on. The read is sent again.

To asyncpg the batch is one request of its own, so that it handles cancelling, notices and a lost
connection as usual, and the pipeline puts any deferred reset in front.
"""

from __future__ import annotations

import struct
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import asyncpg

from asyncpool.base.batch import FetchMethod, Rows
from asyncpool.drivers.asyncpg import messages, private
from asyncpool.drivers.asyncpg.cache import Cached
from asyncpool.drivers.asyncpg.transcoder import Transcoder
from asyncpool.drivers.postgres.plans import Effect
from asyncpool.drivers.postgres.settings import in_settable_order, setting_texts
from asyncpool.drivers.sockets import has_input

_STATEMENTS = {
    b"asyncpool_begin": "BEGIN READ ONLY",
    b"asyncpool_set": "SELECT WHERE pg_catalog.set_config($1, $2, true) IS NULL",
    b"asyncpool_finish": "SELECT pg_catalog.timestamptz_mi(pg_catalog.clock_timestamp(), "
    "pg_catalog.now()), pg_catalog.pg_advisory_unlock_all()",
    b"asyncpool_next": "ROLLBACK AND CHAIN",
    b"asyncpool_end": "ROLLBACK",
}
_PREPARE = b"".join(messages.parse(name, sql) for name, sql in _STATEMENTS.items())
_BEGIN = messages.execute(b"asyncpool_begin")
_FINISH = messages.execute(b"asyncpool_finish", binary=True)
_BETWEEN = _FINISH + messages.execute(b"asyncpool_next")
_END = _FINISH + messages.execute(b"asyncpool_end")

_header = struct.Struct("!BI").unpack_from
_microseconds = struct.Struct("!11xq").unpack_from  # in the row of `finish`
_ROW, _ERROR = b"DE"
_COMPLETIONS = b"Cs"  # the second ends a `fetchrow` that has its row
_MOST_BYTES_KEPT = 16 * 1024  # a transcoder holds on to its last reply
# A timeout or a deadlock has taken too long to be met a second time.
_FINAL_ERRORS = ("57014", "55P03", "40P01")


class AsyncpgReadBatch:
    """A `ReadBatch` on a connection that `can_batch`."""

    __slots__ = (
        *("size", "is_observed", "_session", "_spares", "_loggers", "_found", "_requests"),
        *("_reads", "_reply", "_ending", "_sql"),
    )

    def __init__(
        self, conn: private.Connection, spares: deque[Transcoder], ending: Sequence[str]
    ) -> None:
        """`ending` is a read's: ROLLBACK, and more if the pool has no session reset."""
        self._ending = ending
        self._session = conn.session
        self._spares = spares
        # A copy, as the connection may have another borrower by the time that a read is logged.
        self._loggers = tuple(private.listeners(conn)[-1])
        self.is_observed = bool(self._loggers) or private.are_fetches_traced()
        self.size = 0
        self._found: dict[object, Cached | None] = {}
        self._requests: list[bytes] = []
        self._reads: list[tuple[Transcoder, int, int]] = []  # with its settings' count and its size
        self._reply = bytearray()

    def add(
        self, method: FetchMethod, sql: str, args: Sequence[Any], settings: Mapping[str, Any] | None
    ) -> bool:
        try:
            texts = in_settable_order(setting_texts(settings)) if settings else {}
            # A custom setting cannot change which prepared statement to use.
            key = (sql, *[pair for pair in texts.items() if "." not in pair[0]]) if texts else sql
            cached = self._found.get(key)
            if cached is None:
                cached = self._found[key] = self._find(sql, texts)
            if cached is None or (cached.checks and not cached.fits((args,))):
                return False
            ahead = self._set_locally(texts) if texts else b""
            transcoder = self._spares.pop() if self._spares else Transcoder()
            request = transcoder.encode(cached.statement, args, 0 if method == "fetch" else 1)
        except Exception:  # a plain lease will say what is wrong
            return False
        self._requests.append(ahead + request)
        size = len(ahead) + len(request)
        self._reads.append((transcoder, len(texts), size))
        self.size += size
        self._sql = sql
        return True

    def _find(self, sql: str, settings: Mapping[str, str]) -> Cached | None:
        session = self._session
        assert session.plans is not None
        if session.plans.effects.of(sql) not in (Effect.NONE, Effect.UNKNOWN):
            return None
        key = (sql, session.protocol.get_record_class(), False)
        if not settings:
            cached = session.statements.find(key)
        elif (scope := session.plans.scope_with(settings)) and "client_encoding" not in settings:
            cached = session.statements.find_in(scope, key)
        else:
            return None
        return cached if cached is not None and cached.gives_rows() else None

    def _set_locally(self, settings: Mapping[str, str]) -> bytes:
        encoding = self._session.encoding.name
        return b"".join(
            messages.execute(b"asyncpool_set", (name.encode(encoding), value.encode(encoding)))
            for name, value in settings.items()
        )

    async def send(self, on_reply: Callable[[int], object] | None, *, flush: bool) -> bool:
        session, pipeline, reply = self._session, self._session.pipeline, self._reply
        if not pipeline.is_idle:  # then the next bytes may not be the start of a message
            return False

        def receive(data: bytes) -> None:
            reply.extend(data)
            if on_reply is not None:
                on_reply(len(reply))

        start = _BEGIN if session.statements.has_batch_statements else _PREPARE + _BEGIN
        undo = map(messages.statement, self._ending[1:])
        between = _BETWEEN + messages.FLUSH if flush else _BETWEEN
        pipeline.ahead = b"".join([start, between.join(self._requests), _END, *undo])
        session.read_ending = self._ending
        private.set_transaction(session.conn, session)  # a failure now leads to `rollback`
        pipeline.on_data = receive
        self._requests.clear()
        try:
            await session.protocol.close_portal("", None)  # the least request that has a Sync
        except asyncpg.PostgresError as error:
            session.statements.has_batch_statements = False  # a function may have dropped them
            if error.sqlstate in _FINAL_ERRORS or session.conn.is_closed():
                vars(error)["query"] = self._sql
                raise
            return False
        finally:
            pipeline.ahead, pipeline.on_data = b"", None
        session.statements.has_batch_statements, session.read_ending = True, ()
        private.set_transaction(session.conn, None)
        return True

    def has_input(self) -> bool:
        session = self._session
        return session.pipeline.is_ready or session.conn.is_closed() or has_input(session.fileno)

    def answers(self) -> Iterator[tuple[Rows, float, int]]:
        reply, self._reply = self._reply, bytearray()
        ends, last_rows = _completions(reply)
        view = memoryview(reply)
        before = 0  # the statement that began this read's transaction
        for transcoder, settings, size in self._reads:
            before += settings
            if before + 2 >= len(ends):
                break
            start, end = ends[before], ends[before + 1]
            rows = transcoder.decode(view[start:end])
            if end - start <= _MOST_BYTES_KEPT:
                self._spares.append(transcoder)
            yield rows, _microseconds(reply, last_rows[before + 2])[0] / 1e6, size + end - start
            before += 3

    async def observe(
        self,
        method: FetchMethod,
        sql: str,
        args: Sequence[Any],
        get_rows: Callable[[], Awaitable[Rows]],
    ) -> Rows:
        conn, rows = self._session.conn, None

        async def execute(query: str, *_: object, **__: object) -> Rows:
            nonlocal rows
            if query != sql:  # a wrapper has rewritten it, which only a plain lease can follow
                return None
            began = time.monotonic()
            try:
                rows = await get_rows()
            except BaseException as error:
                private.log_query(conn, self._loggers, sql, args, time.monotonic() - began, error)
                raise
            if rows is not None:
                private.log_query(conn, self._loggers, sql, args, time.monotonic() - began, None)
            return rows

        await private.fetch_through(conn, method, execute, sql, args)
        return rows


def can_batch(conn: private.Connection) -> bool:
    """Whether the session is one that the pool fully knows, and nothing wraps asyncpg's inside."""
    session = conn.session
    return (
        session.plans is not None
        and session.can_defer_begin()
        and not session.plans.needs_check(Effect.NONE)
        and session.server.get_text_codec() is session.encoding
        and private.can_bypass_layers(conn)
    )


def _completions(reply: bytearray) -> tuple[list[int], list[int]]:
    """For each statement that completed: where its reply ends, and where the last row starts."""
    ends, last_rows = [], []
    at = last_row = 0
    length = len(reply)
    while at + 5 <= length:
        kind, size = _header(reply, at)
        if kind == _ROW:
            last_row = at
        elif kind in _COMPLETIONS and at + size < length:
            ends.append(at + size + 1)
            last_rows.append(last_row)
        elif kind == _ERROR:
            break
        at += size + 1
    return ends, last_rows
