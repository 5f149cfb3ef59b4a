"""The class that a pooled asyncpg connection is given."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import asyncpg

from asyncpool.drivers.asyncpg.batch import run_batch

_EXECUTE_LAYERS = ("_execute", "_Connection__execute", "_do_execute", "_get_statement")


def plain_execute(conn: Any) -> object:
    """asyncpg's `_execute`, unless a subclass or a tracing library has added to its layers."""
    base = type(conn).__base__
    for name in _EXECUTE_LAYERS:
        method = getattr(base, name)
        home = getattr(method, "__globals__", None)
        if home is not vars(asyncpg.connection) or hasattr(method, "__wrapped__"):
            return None
    return getattr(base, _EXECUTE_LAYERS[0])


@functools.cache
def pooled(base: Any) -> type:
    """`base`, with the hooks that asyncpg offers only to its own pool."""

    class Connection(base):  # type: ignore[misc]
        __slots__ = ()
        # asyncpg keeps this slot for a pool, and reads it only in the methods replaced below.
        session: Any = vars(asyncpg.Connection)["_proxy"]

        def is_in_transaction(self) -> bool:
            # asyncpg learns of a deferred BEGIN only from the reply to the first statement.
            if self._top_xact is not None and self._top_xact is self.session.deferred_transaction:
                return not self.session.wire.is_quiet
            return bool(self._protocol.is_in_transaction())

        def _unwrap(self) -> object:
            return self.session.listening_handle or self

        def _drop_global_statement_cache(self) -> None:
            for session in self.session.siblings:
                session.conn._drop_local_statement_cache()

        def _drop_global_type_cache(self) -> None:
            for session in self.session.siblings:
                session.server.clear_type_cache()

        def _cancel_current_command(self, *args: object) -> None:
            super()._cancel_current_command(*args)
            self.session.watch_cancel()

        def _get_unique_id(self, prefix: str) -> Any:
            name = super()._get_unique_id(prefix)
            if prefix == "stmt":
                self.session.note_statement(name)
            return name

        async def _execute(
            self,
            query: str,
            args: Any,
            limit: int,
            timeout: float | None,
            *,
            return_status: bool = False,
            **options: Any,
        ) -> Any:
            # For a cached statement, this skips four coroutines that have nothing to do.
            protocol = self._protocol
            if (
                timeout is None
                and base._execute is self.session.plain_execute
                and not (self._query_loggers or self._stmt_exclusive_section._acquired)
                and not (options and any(options.values()))
                and (state := self._stmt_cache.get((query, protocol.get_record_class(), False)))
            ):
                try:
                    return await protocol.bind_execute(state, args, "", limit, return_status, None)
                except asyncpg.OutdatedSchemaCacheError:
                    await self.reload_schema_state()
                    raise
                except asyncpg.InvalidCachedStatementError:  # refused before it ran
                    self._drop_global_statement_cache()
                    if protocol.is_in_transaction():
                        raise
            options["return_status"] = return_status
            return await super()._execute(query, args, limit, timeout, **options)

        async def _executemany(self, query: str, rows: Any, *args: Any, **kwargs: Any) -> Any:
            await self.session.finish_begin()
            if isinstance(rows, Iterator):
                # asyncpg starts over if its cached statement is outdated, and these rows cannot.
                for state in list(self._stmt_cache.iter_statements()):
                    if state.query == query:
                        self._drop_local_statement_cache()
            return await run_batch(self, super()._executemany(query, rows, *args, **kwargs))

    def recording(method: str) -> Callable[..., Awaitable[None]]:
        async def change_codec(self: Any, typename: str, **options: Any) -> None:
            call = functools.partial(getattr(base, method), self, typename, **options)
            await call()
            self.session.codecs[options.get("schema", "public"), typename] = call

        return functools.wraps(getattr(base, method))(change_codec)

    for method in ("set_type_codec", "set_builtin_type_codec", "reset_type_codec"):
        setattr(Connection, method, recording(method))
    Connection.__name__ = Connection.__qualname__ = base.__name__
    return Connection
