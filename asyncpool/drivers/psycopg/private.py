"""Every name of psycopg's that its documentation does not promise. They are checked on import."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import _AsyncGeneratorContextManager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Protocol

import psycopg
from psycopg import _preparing, errors, generators, pq, waiting
from psycopg.abc import Buffer, PQGen
from psycopg.adapt import AdaptersMap
from psycopg.pq.abc import PGresult

if TYPE_CHECKING:
    from asyncpool.drivers.psycopg.pipeline import Prefix
    from asyncpool.drivers.psycopg.statements import Statements

__all__ = ["generators"]

Connection = psycopg.AsyncConnection[Any]

#: The type of what `transaction`, `pipeline` and `copy` return.
BlockType = _AsyncGeneratorContextManager
#: What an exchange waits for, and is told is ready.
READ, WRITE = int(waiting.WAIT_R), int(waiting.WAIT_W)
WAIT_TO_READ = waiting.WAIT_R
#: An exchange that yields this goes on at once.
PAUSE = waiting.WAIT_W

_PREPARED, _UNPREPARED = _preparing.Prepare.YES, _preparing.Prepare.NO
_is_query = re.compile(rb"\s*(?:select|insert|update|delete|with)\b", re.I).match
# A script, a stray parameter, or a way to see the extended protocol's portal or its later clock.
_needs_simple_protocol = re.compile(rb"[;$]|pg_cursor|statement_timestamp", re.I).search
_ONLY_BEGIN = frozenset(
    f"{owner}._{name}_gen"
    for owner, names in {
        "BaseConnection": "commit rollback set_autocommit set_isolation_level set_read_only",
        "BaseTransaction": "enter",
    }.items()
    for name in names.split()
)


class Query(Protocol):
    """A statement as psycopg sends it."""

    query: bytes
    params: Sequence[Any] | None
    types: tuple[int, ...]


class Hooked(psycopg.AsyncConnection[Any]):
    """Tells `hooks` of its own and its cursors' statements, which no public callback does."""

    hooks: Statements
    prefix: Prefix
    _pool = None  # with this attribute, psycopg does not warn if a program exits with it open

    def _exec_command(self, command: Any, *args: Any, **kwargs: Any) -> PQGen[PGresult | None]:
        if self.prefix.takes(command):
            yield from self.prefix.begin(command)
            return None
        try:
            self.hooks.before_command(command)
        except Exception:
            yield from super()._exec_command(b"ROLLBACK")
            raise
        return (yield from super()._exec_command(command, *args, **kwargs))

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        cursor = super().cursor(*args, **kwargs)
        cursor.__class__ = _hooked_cursor(cursor.__class__)
        return cursor

    async def _try_cancel(self, *, timeout: float = 5.0) -> None:
        await self.stop_statement()

    async def stop_statement(self) -> None:
        """psycopg asks for this when a stream or a COPY is left early."""
        await super()._try_cancel()


@lru_cache(maxsize=32)
def _hooked_cursor(base: Any) -> Any:
    def start_query(self: Any, query: object = None) -> PQGen[None]:
        first: PQGen[None] | None = self._conn.hooks.before_statement(query)
        start: PQGen[None] = base._start_query(self, query)
        return start if first is None else _one_after_another(first, start)

    def execute_gen(
        self: Any, query: object, params: object = None, prepare: Any = None, binary: Any = None
    ) -> PQGen[None]:
        gen: PQGen[None] = base._execute_gen(self, query, params, prepare=prepare, binary=binary)
        self._conn.prefix.carrier = gen
        return gen

    def maybe_prepare_gen(
        self: Any, query: Query, prepare: bool | None = None, binary: bool | None = None
    ) -> PQGen[None]:
        """psycopg's own steps, in one write with the prefix if the statement allows that."""
        conn, results = self._conn, None
        if conn.prefix.is_reset_due or conn.prefix.opening:
            state, name = self._get_prepared(query, prepare)
            if state is _PREPARED:
                send = partial(self._send_query_prepared, name, query, binary=binary)
                results = yield from conn.prefix.send(send)
            elif state is _UNPREPARED and _fits_pipeline(query):
                send = partial(self._execute_send, query, force_extended=True, binary=binary)
                results = yield from conn.prefix.send(send)
            if results is not None:
                key = conn._prepared.maybe_add_to_cache(query, state, name)
                conn._prepared.validate(key, state, name, results)
                self._check_results(results)
                self._set_results(results)
                return
            yield from conn.prefix.make_way()
        yield from base._maybe_prepare_gen(self, query, prepare=prepare, binary=binary)

    def convert_query(self: Any, text: object, params: object = None) -> Query:
        query: Query = base._convert_query(self, text, params)
        self._conn.hooks.on_send(query)
        return query

    def check_results(self: Any, results: list[PGresult]) -> None:
        self._conn.hooks.on_results(results)
        base._check_results(self, results)

    members = {
        "__slots__": (),
        "__module__": base.__module__,
        "_start_query": start_query,
        "_execute_gen": execute_gen,
        "_maybe_prepare_gen": maybe_prepare_gen,
        "_convert_query": convert_query,
        "_check_results": check_results,
    }
    return type(base.__name__, (base,), members)


def _fits_pipeline(query: Query) -> bool:
    """A pipeline takes no COPY, and no script or other text that needs the simple protocol."""
    text = bytes(query.query).rstrip(b"; \t\r\n")
    return bool(_is_query(text)) and bool(query.types or not _needs_simple_protocol(text))


def _one_after_another(first: PQGen[None], second: PQGen[None]) -> PQGen[None]:
    yield from first
    yield from second


def only_begins(gen: PQGen[Any]) -> bool:
    """Whether an exchange, outside any transaction, sends nothing or starts with BEGIN."""
    return getattr(gen, "__qualname__", None) in _ONLY_BEGIN


def is_entering_pipeline(conn: Connection) -> bool:
    return conn._pipeline is not None and not conn._pipeline.level


def queue_command(conn: Connection, sql: str) -> PQGen[Any]:
    """Put a statement in the open pipeline."""
    return conn._exec_command(sql.encode())


def begin_statement(conn: Connection) -> str:
    """BEGIN, with the connection's isolation level and modes."""
    return conn._get_tx_start_command().decode()


def set_autocommit(conn: Connection, value: bool) -> None:
    """Unlike the public method, this does not wait, so it also works in a cancelled task."""
    conn._autocommit = value


def mark_closed(conn: Connection) -> None:
    """Keep `broken` false for a connection that was closed on purpose."""
    conn._closed = True


def error_from(result: PGresult, encoding: str) -> psycopg.Error:
    return errors.error_from_result(result, encoding=encoding)


def replace_pipeline_exit(conn: Connection, leave: Callable[[], None]) -> None:
    """After a cancellation psycopg fails to leave a pipeline, and its error would replace that."""
    if (pipeline := conn._pipeline) is None:
        return

    def exit_level(error: BaseException | None) -> None:
        pipeline.level -= 1
        if not pipeline.level:
            leave()

    vars(pipeline)["_exit"] = exit_level


def copy_adapters_and_handlers(conn: Connection) -> None:
    """Replace the attributes that psycopg changes in place by copies."""
    conn._adapters = AdaptersMap(conn.adapters)
    conn._notice_handlers = list(conn._notice_handlers)
    conn._notify_handlers = list(conn._notify_handlers)


def count_notify_handlers(conn: Connection) -> int:
    return len(conn._notify_handlers)


def keep_notifications(conn: Connection, channels: Collection[str]) -> None:
    """Drop the unread notifications of other channels. Before 3.2.4, psycopg keeps none."""
    backlog: deque[psycopg.Notify] | None = vars(conn).get("_notifies_backlog")
    if backlog:
        wanted = [notification for notification in backlog if notification.channel in channels]
        backlog.clear()
        backlog.extend(wanted)


def buffer_row(copy: psycopg.AsyncCopy, row: Sequence[Any]) -> Buffer:
    """Add a row to a COPY's buffer, and return the buffer if it is full."""
    return copy.formatter.write_row(row)


def prepared_names(conn: Connection) -> dict[Any, bytes]:
    """psycopg's cache of prepared statements: their names, by key."""
    return conn._prepared._names


def statements_to_drop(conn: Connection) -> deque[bytes | None]:
    """Those that psycopg has taken out of its cache, and has yet to tell the server of."""
    return conn._prepared._to_flush


def set_cache_key(conn: Connection, key: Callable[[Query], Hashable]) -> None:
    """Decide which executions share a prepared statement."""
    vars(conn._prepared)["key"] = key


def _check_names() -> None:
    pgconn: Any = pq.PGconn.connect_start(b"-")  # not a connection string, so nothing is opened
    conn = psycopg.AsyncConnection(pgconn)
    needed: dict[Any, str] = {
        conn: "_adapters _autocommit _closed _exec_command _get_tx_start_command _notice_handlers "
        "_notify_handlers _pipeline _prepared _try_cancel",
        getattr(conn, "_prepared", None): "_names _to_flush key maybe_add_to_cache validate",
        psycopg.AsyncCursor: "_check_results _conn _convert_query _execute_gen _execute_send "
        "_get_prepared _maybe_prepare_gen _send_query_prepared _set_results _start_query",
        psycopg.AsyncPipeline(conn): "_exit level",
        errors: "error_from_result",
        generators: "copy_from execute fetch send",
    }
    missing = [
        name for of, names in needed.items() for name in names.split() if not hasattr(of, name)
    ]
    if missing:
        raise ImportError(
            f"asyncpool cannot work with psycopg {psycopg.__version__}, which has no "
            f"{', '.join(missing)}. Upgrade asyncpool, or install psycopg 3.2 or 3.3"
        )


_check_names()
