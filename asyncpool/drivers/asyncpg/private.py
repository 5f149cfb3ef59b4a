"""Every private name of asyncpg that the pool uses.

asyncpg has no hooks for a pool other than its own. These names give the pool what that one has
(listeners, the shared caches), a say before each statement, and the way to pipeline a reset.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
from collections.abc import Awaitable, Callable, Iterable, Sequence
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import asyncpg
from asyncpg import connect_utils
from asyncpg.protocol import protocol
from asyncpg.types import Type

if TYPE_CHECKING:
    from asyncpool.drivers.asyncpg.cache import StatementCache
    from asyncpool.drivers.asyncpg.session import Session

    Statement = protocol.PreparedStatementState[Any]
    DriverProtocol = protocol.Protocol[Any]
    PlainConnection = asyncpg.Connection[asyncpg.Record]

    class _Base(PlainConnection):
        _protocol: DriverProtocol | None
        _transport: asyncio.Transport
        _loop: asyncio.AbstractEventLoop
        _config: Any
        _addr: Any
        _params: Any
        _stmt_exclusive_section: Any
        _aborted: bool
        _top_xact: object
        _stmt_cache: StatementCache
        _listeners: dict[str, set[object]]
        _log_listeners: set[object]
        _termination_listeners: set[object]
        _query_loggers: set[object]

        def _check_open(self) -> None: ...
        def _maybe_gc_stmt(self, statement: Statement) -> None: ...
        async def _cleanup_stmts(self) -> None: ...
        def _cancel_current_command(self, *waiters: asyncio.Future[None]) -> None: ...
        def _get_statement(self, *args: Any, **options: Any) -> Awaitable[Statement]: ...
        def _execute(self, *args: Any, **options: Any) -> Awaitable[Any]: ...
        def _executemany(self, *args: Any, **options: Any) -> Awaitable[Any]: ...
        def _do_execute(self, *args: Any, **options: Any) -> Awaitable[Any]: ...
        async def _introspect_types(self, oids: Iterable[int], timeout: float | None) -> Any: ...
        async def _introspect_type(self, name: str, schema: str) -> Any: ...
        async def _copy_in(self, *args: Any) -> Any: ...
        async def _copy_out(self, *args: Any) -> Any: ...

else:
    _Base = asyncpg.Connection

_NAMES = {
    asyncpg.connection: "_ConnectionProxy",
    asyncpg.Connection: """_protocol _transport _loop _config _aborted _top_xact _stmt_cache
        _source_traceback _listeners _log_listeners _termination_listeners _query_loggers
        _check_open _maybe_gc_stmt _cleanup_stmts _cancel_current_command _get_statement _execute
        _executemany _do_execute _copy_in _copy_out _unwrap _drop_global_statement_cache
        _drop_global_type_cache _stmt_exclusive_section _Connection__execute _introspect_types
        _introspect_type _addr _params""",
    connect_utils: "_cancel",
    protocol: "NO_TIMEOUT",
    protocol.Protocol: "_wait_for_cancellation _on_waiter_completed",
    protocol.PreparedStatementState: "_get_parameters _get_attributes _init_types",
}


def check_names() -> None:
    for owner, names in _NAMES.items():
        if missing := [name for name in names.split() if not hasattr(owner, name)]:
            raise ImportError(
                f"asyncpool does not work with asyncpg {asyncpg.__version__}, which has no "
                f"{missing[0]}. Install a version from 0.30 to 0.32"
            )


check_names()

#: A real base class is the only thing that satisfies isinstance(conn, asyncpg.Connection).
ConnectionProxy: Any = asyncpg.connection._ConnectionProxy
NO_TIMEOUT: Any = protocol.NO_TIMEOUT
_FETCHES = ("fetch", "fetchrow", "fetchval")

#: For notifications by channel, and then for the log, termination and queries.
Listeners = tuple[dict[str, set[object]], set[object], set[object], set[object]]


#: As a codec is set for it: its OID, name and schema, the types that it is made of, and its kind.
FoundType = tuple[int, str, str, list[Any], str]


def _recording(method: str) -> Any:
    @functools.wraps(getattr(asyncpg.Connection, method))
    async def change_codec(self: Connection, typename: str, **options: Any) -> None:
        call = functools.partial(getattr(super(Connection, self), method), typename, **options)
        await call()
        self.session.codecs[options.get("schema", "public"), typename] = call

    return change_codec


class Connection(_Base):
    """The class that a pooled connection is given. It tells its session what it is about to do."""

    __slots__ = ()
    # A class can only be changed for one with the same slots, and asyncpg can spare this slot.
    session: Session = vars(asyncpg.Connection)["_source_traceback"]

    set_type_codec = _recording("set_type_codec")
    set_builtin_type_codec = _recording("set_builtin_type_codec")
    reset_type_codec = _recording("reset_type_codec")

    def is_in_transaction(self) -> bool:
        # asyncpg learns of a deferred BEGIN only from the reply to the first statement.
        if self._top_xact is not None and self._top_xact is self.session.deferred_transaction:
            return not self.session.pipeline.is_idle
        return self.session.protocol.is_in_transaction()

    async def execute(self, query: str, *args: object, timeout: float | None = None) -> str:
        if args:
            return await super().execute(query, *args, timeout=timeout)
        await self.session.runner.before(query, timeout, may_be_script=True)
        self.session.last_status = status = await super().execute(query, timeout=timeout)
        return status

    async def _execute(
        self,
        query: str,
        args: Sequence[Any],
        limit: int,
        timeout: float | None,
        *,
        return_status: bool = False,
        record_class: type | None = None,
        ignore_custom_codec: bool = False,
    ) -> Any:
        session = self.session
        # For a cached statement this skips asyncpg's layers, a fifth of a short query's time.
        is_plain = (
            timeout is None
            and _Base._execute is session.plain_execute
            and not (record_class or ignore_custom_codec)
            and not (self._query_loggers or self._stmt_exclusive_section._acquired)
        )
        if is_plain and (cached := session.runner.take_cached(query, args)) is not None:
            opening = session.pipeline.opening
            try:
                return await session.protocol.bind_execute(
                    cached.statement, args, "", limit, return_status, None
                )
            except asyncpg.OutdatedSchemaCacheError:
                await self.reload_schema_state()
                raise
            except asyncpg.PostgresError as error:
                if not await session.runner.can_retry(error, query, None, (args,), cached, opening):
                    raise
            return await super()._execute(query, args, limit, None, return_status=return_status)
        run = functools.partial(
            super()._execute,
            *(query, args, limit, timeout),
            return_status=return_status,
            record_class=record_class,
            ignore_custom_codec=ignore_custom_codec,
        )
        return await session.runner.run_cached(query, record_class, (args,), timeout, run)

    def _executemany(
        self, query: str, args: Any, timeout: float | None, **options: Any
    ) -> Awaitable[Any]:
        send = functools.partial(super()._executemany, query, args, timeout, **options)
        run = functools.partial(self.session.runner.run_batch, send, timeout)
        rows = args if isinstance(args, list | tuple) else None
        return self.session.runner.run_cached(
            query, options.get("record_class"), rows, timeout, run
        )

    def _do_execute(self, *args: Any, **options: Any) -> Awaitable[Any]:
        # asyncpg's own retry forgets the record class, and finds a generator's rows spent.
        return super()._do_execute(*args, retry=False, **options)

    def _get_statement(
        self, query: str, timeout: float | None, *, named: str | bool = False, **options: Any
    ) -> Awaitable[Statement]:
        if named:
            return self._prepare_named(query, timeout, named, options)
        if not self._stmt_cache.is_in_use:
            options["use_cache"] = False
        return super()._get_statement(query, timeout, named=named, **options)

    async def _prepare_named(
        self, query: str, timeout: float | None, name: str | bool, options: dict[str, Any]
    ) -> Statement:
        session = self.session
        is_used_once = options.pop("use_cache", True)  # a cursor or a COPY, which has no retry
        prepare = functools.partial(super()._get_statement, query, timeout, use_cache=False)
        if not is_used_once:
            await session.runner.check_scope(query, timeout)
        else:
            await session.runner.before(query, timeout)
            # With no name it needs no closing, unless a look-up of its types has replaced it.
            if self._stmt_cache.is_in_use and (made := await prepare(**options)).prepared:
                return made
        if isinstance(name, str):
            session.needs_awaited_reset = True
            session.named_statements.setdefault(name, None)
        made = await prepare(named=name, **options)
        if isinstance(name, str):
            session.named_statements[name] = made
        return made

    async def _introspect_types(self, oids: Iterable[int], timeout: float | None) -> Any:
        known, key = self.session.known_types, frozenset(oids)
        if known is not None and key in known:
            return known[key]
        pipeline = self.session.pipeline
        ending, pipeline.ending = pipeline.ending, b""  # it is for the statement that has the types
        found = await super()._introspect_types(key, timeout)
        pipeline.ending = ending
        if known is not None and all(row["kind"] != b"c" for row in found[0]):
            known[key] = found  # only a composite type can be altered
        return found

    async def _copy_in(self, query: str, source: object, timeout: float | None) -> Any:
        await self.session.runner.before(query, timeout)
        if self.session.pipeline.has_prefix:  # or the data would have to be kept, to send again
            await self.session.catch_up(timeout)
        try:
            return await super()._copy_in(query, source, timeout)
        except AttributeError:  # asyncpg's answer to being terminated while it sends
            self._check_open()
            raise

    async def _copy_out(self, query: str, output: object, timeout: float | None) -> Any:
        await self.session.runner.before(query, timeout)
        return await super()._copy_out(query, output, timeout)

    def _cancel_current_command(self, *waiters: asyncio.Future[None]) -> None:
        super()._cancel_current_command(*waiters)
        self.session.watch_cancel(waiters[0])

    def _unwrap(self) -> object:
        return self.session.listening_handle or self

    def _drop_global_statement_cache(self) -> None:
        for session in (self.session, *self.session.siblings):
            session.clear_statement_cache()

    def _drop_global_type_cache(self) -> None:
        for session in (self.session, *self.session.siblings):
            session.server.clear_type_cache()
            session.learned = None


@functools.cache
def _pooled_class(own: type) -> type:
    if own is asyncpg.Connection:
        return Connection
    return type(own.__name__, (own, Connection), {"__slots__": ()})


def adopt(conn: PlainConnection) -> Connection:
    """Change the class. A `connection_class` argument could be ignored by a user's `connect`."""
    conn = getattr(conn, "__wrapped__", conn)  # ddtrace's proxy; it traces the protocol object
    conn.__class__ = _pooled_class(cast(Any, type(conn)))
    return cast(Connection, conn)


def ignore_late_tls_answer(upgrade: Any) -> None:
    """Before 0.32, asyncpg logs an error if the server answers a TLS request that was cancelled."""
    if (answer := getattr(upgrade, "on_data", None)) is not None:  # else it is another protocol
        receive = upgrade.data_received
        upgrade.data_received = lambda data: answer.done() or receive(data)


def plain_execute(conn: Connection) -> object:
    """asyncpg's `_execute`, unless a subclass or a tracing library has added to its layers."""
    homes = (vars(asyncpg.connection), globals())
    for name in ("_execute", "_Connection__execute", "_do_execute", "_get_statement"):
        for method in (getattr(_Base, name), getattr(type(conn), name)):
            home = getattr(method, "__globals__", None)
            if not any(home is known for known in homes) or hasattr(method, "__wrapped__"):
                return None
    return _Base._execute


def can_bypass_layers(conn: Connection) -> bool:
    """Whether nothing would miss a read that goes through `fetch_through` and a spare protocol."""
    return (
        _Base._execute is conn.session.plain_execute
        and "bind_execute" not in vars(protocol.Protocol)  # where ddtrace puts its wrapper
        and not _overrides_fetches(cast(Any, type(conn)))
    )


@functools.cache
def _overrides_fetches(kind: type) -> bool:
    own = (base for base in kind.__mro__ if base is not asyncpg.Connection)
    return any(name in vars(base) for base in own for name in _FETCHES)


def are_fetches_traced() -> bool:
    """Whether a library, such as OpenTelemetry's, has wrapped the `fetch` family."""
    methods, home = vars(asyncpg.Connection), vars(asyncpg.connection)
    for name in _FETCHES:
        if type(methods[name]) is not FunctionType or methods[name].__globals__ is not home:
            return True
    return False


class _StandIn:
    """A connection with another `_execute`."""

    def __init__(self, conn: Connection, execute: Callable[..., Awaitable[Any]]) -> None:
        self._conn, self._execute = conn, execute

    def _check_open(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._conn, name)


def fetch_through(
    conn: Connection,
    method: str,
    execute: Callable[..., Awaitable[Any]],
    sql: str,
    args: Sequence[Any],
) -> Awaitable[object]:
    """Call a `fetch` method with its wrappers, and have `execute` run the statement."""
    bound = vars(asyncpg.Connection)[method].__get__(_StandIn(conn, execute), asyncpg.Connection)
    return cast("Awaitable[object]", bound(sql, *args))


def log_query(
    conn: Connection,
    loggers: Iterable[Any],
    sql: str,
    args: Sequence[Any],
    elapsed: float,
    error: BaseException | None,
) -> None:
    timeout = conn._config.command_timeout
    record = asyncpg.connection.LoggedQuery(
        sql, args, timeout, elapsed, error, conn._addr, conn._params
    )
    for logger in loggers:
        if logger.is_async:
            conn._loop.create_task(logger.cb(record))
        else:
            conn._loop.call_soon(logger.cb, record)


def spare_protocol(loop: Any) -> Any:
    """A protocol object that belongs to no connection, and has yet to log in."""
    login: Any = SimpleNamespace(user="", password=None, database="", server_settings=None)
    return protocol.Protocol("", loop.create_future(), login, asyncpg.Record, loop)


def parts(conn: Connection) -> tuple[DriverProtocol, asyncio.Transport]:
    assert conn._protocol is not None
    return conn._protocol, conn._transport


def replace_cache(conn: Connection, kind: Callable[..., StatementCache]) -> StatementCache:
    conn._stmt_cache.clear()
    size, lifetime = conn._config.statement_cache_size, conn._config.max_cached_statement_lifetime
    conn._stmt_cache = kind(conn, size, lifetime)
    return conn._stmt_cache


def parameter_types(statement: Statement) -> Sequence[Type]:
    return statement._get_parameters()


def has_columns(statement: Statement) -> bool:
    return bool(statement._get_attributes())


def close_if_unused(conn: Connection, statement: Statement) -> None:
    """Have the statement closed on the server, when the next one is prepared."""
    conn._maybe_gc_stmt(statement)


async def close_unused_statements(conn: Connection) -> None:
    await conn._cleanup_stmts()


def execute_unchecked(conn: Connection, query: str, args: Sequence[Any]) -> Awaitable[Any]:
    """Run a statement of the pool's own, whose effect on the session is known."""
    return super(Connection, conn)._execute(query, args, 0, None)


def execute_with(
    conn: Connection, query: str, bind: Callable[..., Awaitable[Any]], record_class: type
) -> Awaitable[Any]:
    """Find or prepare a statement. Gives the result of `bind(statement, timeout)`, and that."""
    return conn._do_execute(query, bind, None, record_class=record_class)


async def columns(conn: Connection, statement: Statement) -> Sequence[asyncpg.Attribute]:
    if forgotten := statement._init_types():
        types, _ = await conn._introspect_types(forgotten, None)
        conn.session.server.register_data_types(types)
    return statement._get_attributes()


async def find_type(conn: Connection, name: str, schema: str) -> FoundType:
    found = await conn._introspect_type(name, schema)
    if found["kind"] != b"c":
        return found["oid"], name, schema, [], "scalar"
    parts, _ = await conn._introspect_types([found["oid"]], None)
    return found["oid"], name, schema, parts, "composite"


def may_be_in_transaction(conn: Connection) -> bool:
    """Tell, without waiting, whether a transaction is or may be open."""
    if conn._top_xact is None:
        return conn.session.protocol.is_in_transaction()
    return conn.is_in_transaction() or conn.is_closed()


def is_as_lent(conn: Connection, baseline: Listeners) -> bool:
    """Whether the connection is open, with no `Transaction` and with just these listeners."""
    now = conn._listeners, conn._log_listeners, conn._termination_listeners, conn._query_loggers
    is_open = not conn._aborted and conn.session.protocol.is_connected()
    return is_open and conn._top_xact is None and now == baseline


def set_transaction(conn: Connection, outermost: object) -> None:
    """Give asyncpg the `Transaction` that it takes to be open, and makes savepoints inside."""
    conn._top_xact = outermost


def listeners(conn: Connection) -> Listeners:
    return conn._listeners, conn._log_listeners, conn._termination_listeners, conn._query_loggers


def set_listeners(conn: Connection, to: Listeners) -> None:
    """Give the connection copies of these."""
    channels, *others = to
    conn._listeners = {name: set(calls) for name, calls in channels.items()}
    conn._log_listeners, conn._termination_listeners, conn._query_loggers = map(set, others)


async def wait_for_cancellation(driver_protocol: DriverProtocol) -> None:
    await driver_protocol._wait_for_cancellation()


async def request_cancel(conn: Connection) -> None:
    """Send a cancel request of which asyncpg's protocol object knows nothing."""
    key: Any = conn.session.protocol
    await cast(Any, connect_utils)._cancel(
        loop=conn._loop,
        addr=conn._addr,
        params=conn._params,
        backend_pid=key.backend_pid,
        backend_secret=key.backend_secret,
    )


def feign_rollback(driver_protocol: Any) -> None:
    """Have asyncpg write a ROLLBACK, and answer it. Nothing else ends its transaction status."""
    query = driver_protocol.query("ROLLBACK", None)
    waiter = query.send(None)
    # This would run on the loop's next turn, and cancel the timeout of the next statement.
    waiter.remove_done_callback(driver_protocol._on_waiter_completed)
    driver_protocol.data_received(b"C\0\0\0\15ROLLBACK\0Z\0\0\0\5I")
    with contextlib.suppress(StopIteration):
        query.send(None)


def terminate(conn: Connection) -> None:
    """Drop the connection, in whatever state it and its loop are."""
    if conn._loop.is_closed():
        conn._aborted = True
    futures = [each for each in gc.get_referents(conn._protocol) if type(each) is asyncio.Future]
    try:
        conn.terminate()
    except asyncpg.InternalClientError:  # it objects if it has been cut off already
        conn._aborted = True
    for future in futures:
        if future.done() and not future.cancelled():
            future.exception()  # a COPY that is still sending fails without reading its reply
    if not conn._loop.is_closed():
        conn._transport.abort()  # asyncpg 0.30 leaves it open after a close() that was cut short
