"""All that the pool uses of asyncmy's insides.

asyncmy offers no session reset, no way to keep a connection after a cancellation and no optional
TLS. Each takes access to its socket or its receive buffer.
"""

from __future__ import annotations

import asyncio
import contextlib
import operator
import re
import ssl
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, Protocol

import asyncmy
from asyncmy import connection, errors
from asyncmy.charset import charset_by_name
from asyncmy.constants import CLIENT, CR

from asyncpool.base.errors import ConfigError

# An error packet, whose header asyncmy may have consumed.
_ERROR_PACKET = re.compile(rb"(?:...[\0-\2])?\xff(..)#\w{5}(.*)", re.S)


class Result(Protocol):
    rows: tuple[tuple[Any, ...], ...] | None
    description: tuple[tuple[Any, ...], ...] | None
    message: bytes | None
    has_next: bool
    unbuffered_active: bool

    async def _finish_unbuffered_query(self) -> None: ...


class _Input(Protocol):
    """The bytes received. `buffer[pos:length]` is unread, and may move at any await."""

    buffer: bytearray
    pos: int
    length: int
    eof: bool
    transport: asyncio.Transport | None  # set until the socket has closed
    _read_waiter: asyncio.Future[None] | None
    _drain_waiter: asyncio.Future[None] | None
    _closed_waiter: asyncio.Future[None]


class Connection(Protocol):
    """`asyncmy.Connection`, whose own stubs leave most of this untyped."""

    server_capabilities: int
    server_status: int
    _affected_rows: int
    _charset: str
    _client_flag: int
    _connected: bool
    _encoding: str
    _init_command: str | None
    _local_infile: bool
    _next_seq_id: int
    _proto: _Input
    _result: Result | None
    _secure: bool
    _ssl_context: ssl.SSLContext | None
    _stmt_cache: dict[str, object]
    _transport: asyncio.Transport | None

    def character_set_name(self) -> str: ...
    def close(self) -> None: ...
    def cursor(self, cursor: type | None = None) -> Any: ...
    def thread_id(self) -> int: ...
    async def autocommit(self, value: bool) -> None: ...
    async def begin(self) -> None: ...
    async def commit(self) -> None: ...
    async def connect(self) -> object: ...
    async def ensure_closed(self) -> None: ...
    async def next_result(self) -> int: ...
    async def ping(self, reconnect: bool) -> None: ...
    async def prepare(self, query: str) -> Any: ...
    async def query(self, sql: str) -> int: ...
    async def read_packet(self) -> object: ...
    async def rollback(self) -> None: ...
    async def _execute_command(self, command: int, sql: str | bytes) -> None: ...
    async def _fill_buffer(self, need: int) -> None: ...
    async def _request_authentication(self) -> object: ...


def _require(owner: object, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ConfigError(
            f"this version of asyncmy has no {missing[0]}, which asyncpool needs: "
            "pip install 'asyncmy>=0.2.17,<0.4'"
        )


_require(connection, "_MySQLProtocol")
_require(asyncmy.Connection, "_close_on_cancel", "_execute_command", "_fill_buffer")
_require(asyncmy.Connection, "_request_authentication")
_require(connection.MySQLResult, "_finish_unbuffered_query", "unbuffered_active", "has_next")

#: The result that a connection or a cursor read last.
result_of: Callable[[object], Result | None] = operator.attrgetter("_result")
encoding_of: Callable[[Connection], str] = operator.attrgetter("_encoding")


async def connect(conn: Connection, optional_tls: ssl.SSLContext | None) -> None:
    """Connect, and decide on TLS once the server has said whether it offers any."""
    authenticate = conn._request_authentication

    async def choose_tls_and_authenticate() -> object:
        # These are made with each object, so they cannot be checked at import.
        _require(conn, *Connection.__annotations__)
        _require(conn._proto, *_Input.__annotations__)
        if not conn.server_capabilities & CLIENT.SSL:
            if conn._client_flag & CLIENT.SSL:  # asyncmy would report a garbled handshake
                raise errors.OperationalError(2026, "TLS is required; the server does not offer it")
        elif optional_tls and not conn._ssl_context and not conn._secure:
            conn._ssl_context = optional_tls
            conn._client_flag |= CLIENT.SSL
        return await authenticate()

    vars(conn)["_request_authentication"] = choose_tls_and_authenticate
    try:
        await conn.connect()
    finally:
        del vars(conn)["_request_authentication"]


def failed_at(conn: Connection, tls: ssl.SSLContext) -> bool:
    """Tell whether a connect ended in the handshake for `tls`."""
    return conn._ssl_context is tls and not conn._secure


def watch_sql(conn: Connection, before_send: Callable[[str], None]) -> Callable[[], None]:
    """Call `before_send` with the text of each command. Returns the function that stops that."""
    vars(conn).pop("_execute_command", None)
    send = conn._execute_command

    async def report_and_send(command: int, sql: str | bytes) -> None:
        before_send(sql if isinstance(sql, str) else sql.decode(conn._encoding, "replace"))
        await send(command, sql)

    def stop() -> None:
        if conn._execute_command is report_and_send:  # or it has a later borrower's
            del vars(conn)["_execute_command"]

    vars(conn)["_execute_command"] = report_and_send
    return stop


def intercept_command(conn: Connection, send: Callable[..., Awaitable[None]]) -> bool:
    """Have `send` called in place of `send_command`, unless `watch_sql` is in force."""
    return vars(conn).setdefault("_execute_command", send) is send


def swap_interceptor(conn: Connection, send: object) -> object:
    """Put `send`, or None, in place of what intercepts commands, and return that."""
    earlier = vars(conn).pop("_execute_command", None)
    if send is not None:
        vars(conn)["_execute_command"] = send
    return earlier


def send_command(conn: Connection, command: int, sql: str | bytes) -> Awaitable[None]:
    return conn._execute_command(command, sql)


def count_reply(conn: Connection) -> None:
    """Tell asyncmy that the first packet of the answer to its command has been taken."""
    conn._next_seq_id += 1


def record_sql(conn: Connection) -> None:
    """Keep all SQL that is sent from now until `take_recorded_sql`."""
    watch_sql(conn, vars(conn).setdefault("_asyncpool_sql", []).append)


def take_recorded_sql(conn: Connection) -> list[str]:
    del vars(conn)["_execute_command"]
    return list(vars(conn).pop("_asyncpool_sql"))


def watch(conn: Connection, on_cancel: Callable[[], None], on_close: Callable[[], None]) -> None:
    """`on_cancel` replaces asyncmy's response, which is to hang up and let the statement run."""
    vars(conn)["_close_on_cancel"] = on_cancel
    conn._proto._closed_waiter.add_done_callback(lambda _: on_close(), context=Context())


def has_init_command(conn: Connection) -> bool:
    return conn._init_command is not None


def allows_local_files(conn: Connection) -> bool:
    return bool(conn._local_infile)


def count_cached_statements(conn: Connection) -> int:
    return len(conn._stmt_cache)


def is_closed(conn: Connection) -> bool:
    return conn._transport is None or conn._transport.is_closing() or conn._proto.eof


def waiter_of(conn: Connection) -> object:
    """What asyncmy awaits to read or write, if anything. Each wait has a new one."""
    return conn._proto._read_waiter or conn._proto._drain_waiter


def has_unread_input(conn: Connection) -> bool:
    return conn._proto.length > conn._proto.pos


def may_be_sending_file(conn: Connection) -> bool:
    """Tell whether the last statement may be a LOAD DATA LOCAL. asyncmy 0.2 does not say."""
    return bool(vars(conn).get("_expected_local_infile", conn._local_infile))


def is_read_timeout(error: BaseException) -> bool:
    return isinstance(error, errors.OperationalError) and str(error).endswith("(read timeout)')")


def add_servers_reason(conn: Connection, error: BaseException) -> None:
    """Add to an error what the server said as it hung up, which asyncmy leaves unread."""
    received = conn._proto
    if found := _ERROR_PACKET.fullmatch(received.buffer, received.pos, received.length):
        reason = f"{found[2].decode(errors='replace')} ({int.from_bytes(found[1], 'little')})"
        if reason not in error.args[1]:
            error.args = (error.args[0], f"{error.args[1]}: {reason}")


def open_transport(conn: Connection) -> asyncio.Transport:
    transport = conn._transport
    if transport is None or transport.is_closing() or conn._proto.eof:
        error = errors.OperationalError(CR.CR_SERVER_GONE_ERROR, "MySQL server has gone away")
        add_servers_reason(conn, error)
        raise error
    return transport


async def wait_for_input(conn: Connection) -> None:
    open_transport(conn)
    conn._proto._read_waiter = waiter = asyncio.get_running_loop().create_future()
    await waiter


def wait_for_reply(conn: Connection) -> Awaitable[None]:
    """`wait_for_input` with a statement under way: a cancellation or `read_timeout` stops that."""
    return conn._fill_buffer(conn._proto.length - conn._proto.pos + 1)


def take_replies(conn: Connection, count: int) -> list[bytes] | None:
    """Consume and return `count` packets, or None until all have come."""
    received = conn._proto
    buffer, at, end = received.buffer, received.pos, received.length
    replies = []
    for _ in range(count):
        start, at = at + 4, at + 4 + int.from_bytes(buffer[at : at + 3], "little")
        if at > end:
            return None
        replies.append(bytes(buffer[start:at]))
    received.pos = at
    return replies


def skip_input(conn: Connection, marker: bytes) -> bool:
    """Discard what has been received, and tell whether it ended with `marker`."""
    received = conn._proto
    found = received.buffer.endswith(marker, received.pos, received.length)
    received.pos = received.length if found else max(received.pos, received.length - len(marker))
    return found


async def skip_rows(result: Result) -> None:
    await result._finish_unbuffered_query()


def forget_result(conn: Connection) -> None:
    if conn._result is not None:
        conn._result.unbuffered_active = False  # or it closes the connection when it is collected
        conn._result = None


def forget_session(conn: Connection) -> None:
    conn._result = None
    conn._affected_rows = 0
    conn._stmt_cache.clear()


def use_charset(conn: Connection, name: str) -> None:
    """The client's half of `set_charset`, which sends nothing."""
    conn._charset, conn._encoding = name, charset_by_name(name).encoding
    caches: Any = conn  # asyncmy 0.3 keeps each column's decoder here
    caches._text_meta_cache, caches._last_text_meta = {}, None


def abort(conn: Connection) -> None:
    """Close without waiting, even if asyncmy has begun a TLS shutdown that waits for the server."""
    if conn._proto and conn._proto.transport:  # the first is None if there never was a socket
        with contextlib.suppress(RuntimeError):  # its loop is closed
            conn._proto.transport.abort()
    conn._transport, conn._connected = None, False
    conn.close()
