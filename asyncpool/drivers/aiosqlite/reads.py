"""A reader's statement. `query_only` refuses writes, and the authorizer what gets past that."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from typing import Any

from asyncpool.drivers.aiosqlite.statements import Statements


def read(
    statements: Statements, sql: str, parameters: Any, take: Callable[[sqlite3.Cursor], Any]
) -> Any:
    """Run one statement in the connection's thread, and return what `take` reads."""
    cursor, session = statements.raw.cursor(), statements.session
    session.is_reading = True
    try:
        return take(statements.execute(cursor, sql, parameters))
    finally:
        session.is_reading = False
        cursor.close()
