"""Errors for statements that SQLite would accept, but that would not do what they seem to."""

import sqlite3

from asyncpool.base.errors import PoolError


class Refusal(PoolError, sqlite3.ProgrammingError):
    """The statement was not run."""


def ignored_pragma(value: str) -> Refusal:
    return Refusal(
        f"SQLite ignores PRAGMA foreign_keys = {value} inside a transaction. Put it before BEGIN, "
        "or first in a script for pool.execute(), or use "
        f'pool.transaction(settings={{"foreign_keys": "{value}"}})'
    )


def undone_pragma(name: str, value: str) -> Refusal:
    return Refusal(
        f"PRAGMA {name} = {value} would be undone as soon as this call returns its connection. "
        f'Put it first in the script that needs it, or give settings={{"{name}": "{value}"}} to '
        "pool.transaction() or create_pool()"
    )


def old_counter(name: str) -> Refusal:
    return Refusal(
        f"{name}() cannot tell of a write from another call to the pool. Use RETURNING, or call "
        "it inside the pool.transaction() that writes"
    )


def lasting_change(what: str) -> Refusal:
    return Refusal(f"a reader cannot run {what}, which may write to a file or cannot be undone")
