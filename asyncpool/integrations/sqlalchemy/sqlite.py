"""SQLAlchemy's aiosqlite dialect, on borrowed connections."""

from __future__ import annotations

import functools
import sqlite3
import weakref
from collections.abc import Callable, Iterable
from time import monotonic
from types import SimpleNamespace
from typing import Any

from sqlalchemy.dialects.sqlite import aiosqlite as base
from sqlalchemy.util import await_

from asyncpool.integrations.sqlalchemy.checkout import Borrowed

_Function = tuple[str, int, Callable[..., Any], dict[str, Any]]


class _Functions:
    """SQLAlchemy's SQL functions on one connection. They fail for any other borrower."""

    def __init__(self) -> None:
        self._borrower: Callable[[], Any] = lambda: None

    def serve(self, handle: Any) -> None:
        self._borrower = weakref.ref(handle)

    def install(self, session: Any, functions: Iterable[_Function]) -> None:
        """Add them to the baseline, as far as SQLite and `init` have not got their own."""
        present = {row[0] for row in session.own("PRAGMA function_list")}
        for name, count, function, options in functions:
            if name not in present:
                arguments = (session.raw, name, count, functools.partial(self._call, function))
                create = functools.partial(
                    sqlite3.Connection.create_function, *arguments, **options
                )
                create()
                session._baseline_registered[name, count] = create

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        handle = self._borrower()
        if handle is None or handle._lease.conn is None:
            raise LookupError("this function is SQLAlchemy's")
        return function(*args)


class _Cursor(base.AsyncAdapt_aiosqlite_cursor):
    __slots__ = ()

    _adapt_connection: _Connection

    def execute(self, operation: Any, parameters: Any = None) -> Any:
        return self._adapt_connection.patiently(super().execute, operation, parameters)

    def executemany(self, operation: Any, seq_of_parameters: Any) -> Any:
        return self._adapt_connection.patiently(super().executemany, operation, seq_of_parameters)


class _Connection(Borrowed, base.AsyncAdapt_aiosqlite_connection):
    _cursor_cls: Any = _Cursor

    def patiently(self, run: Callable[..., Any], *args: Any) -> Any:
        """Wait for the write lock for `acquire_timeout`, as `Pool.transaction` does."""
        conn, limit, began = self.lease.conn, self.lease.timeout, monotonic()
        if conn is None:
            raise self.lease.released_error()

        def check(refusal: BaseException) -> None:
            if limit is not None and monotonic() - began >= max(limit, conn.session.busy_timeout):
                raise refusal

        conn.check_patience = check
        try:
            return run(*args)
        finally:
            conn.check_patience = None

    def rollback(self) -> None:
        if self.lease.conn is not None:  # else the pool has taken it back, and rolled back
            super().rollback()


class Dialect(base.SQLiteDialect_aiosqlite):
    """Registers SQLAlchemy's functions once for each connection, not at each checkout."""

    supports_statement_cache = True

    def on_connect(self) -> Callable[[Any], None]:
        functions: list[_Function] = []

        def note(name: str, count: int, function: Callable[..., Any], **options: Any) -> None:
            functions.append((name, count, function, options))

        recorder: Any = SimpleNamespace(create_function=note)
        super().on_connect()(recorder)

        def provide_functions(connection: Any) -> None:
            conn = connection.lease.conn
            if conn not in _installed:
                new = _Functions()
                job = functools.partial(new.install, conn.session, functions)
                await_(connection.lease.call(lambda conn: conn.in_thread(job)))
                _installed[conn] = new
            _installed[conn].serve(connection.driver_connection)

        return provide_functions

    def adapt(self, pool: Any, lease: Any, handle: Any) -> Borrowed:
        """Wrap a borrowed connection for SQLAlchemy."""
        connection = _Connection(self.dbapi, handle)
        connection.lease = lease
        return connection


_installed: weakref.WeakKeyDictionary[Any, _Functions] = weakref.WeakKeyDictionary()
