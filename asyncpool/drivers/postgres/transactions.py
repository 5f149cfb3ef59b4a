"""Beginning and ending transactions."""

import functools
import re
from collections.abc import Iterable

from asyncpool.base.errors import UncommittedWork
from asyncpool.drivers.postgres.quoting import text_array

READ_ONLY_TRANSACTION = "25006"
UNKNOWN_PREPARED_STATEMENT = "26000"

#: Finds a COMMIT in a statement or a script. No server can be asked once the connection is lost.
find_commit = re.compile(r"^\s*end\b|(?:^|;|\n|\*/)\s*commit\b", re.IGNORECASE).search

_starts_query = re.compile(r"[\s(]*(select|with|values|show)\b", re.IGNORECASE).match

#: Gives a row if the open transaction has written anything.
WRITES_QUERY = "SELECT WHERE pg_catalog.txid_current_if_assigned() IS NOT NULL"


def is_plain_query(sql: str) -> bool:
    """Whether the text names no write, lock or setting. A function that it calls may have any."""
    return _starts_query(sql) is not None and _names_no_lock(sql)


@functools.lru_cache(maxsize=256)
def _names_no_lock(sql: str) -> bool:
    words = r"\b(insert|update|delete|merge|into|share|set_config)\b|advisory"
    return re.search(words, sql.lower()) is None


def work_query(statements: Iterable[str]) -> str:
    """Gives a row if the open transaction, which ran `statements`, may have work to lose.

    A write to a foreign table shows only as a lock. A pending NOTIFY does not show at all, so any
    function that could have sent one counts.
    """
    text = " ".join(statements).lower()
    if re.search(r"\b(pg_notify|notify|listen|unlisten|do|call)\b", text):
        return "SELECT"
    called = text_array(set(re.findall(r'(\w+)"?\s*\(', text)))
    return (
        f"{WRITES_QUERY} OR EXISTS (SELECT FROM pg_catalog.pg_locks "
        "JOIN pg_catalog.pg_foreign_table ON ftrelid = relation "
        "WHERE pid = pg_catalog.pg_backend_pid() AND mode LIKE '%Exclusive%') "
        "OR EXISTS (SELECT FROM pg_catalog.pg_proc WHERE oid >= 16384 AND provolatile = 'v' "
        f"AND pg_catalog.lower(proname) = ANY({called}))"
    )


def transaction_modes(readonly: bool, isolation: str | None, deferrable: bool) -> str:
    """What follows BEGIN or SET TRANSACTION. `isolation` is one of the pool's own spellings."""
    modes = [f"ISOLATION LEVEL {isolation.replace('_', ' ')}"] if isolation else []
    return ", ".join(modes + ["READ ONLY"] * readonly + ["DEFERRABLE"] * deferrable)


def aborted_transaction() -> UncommittedWork:
    return UncommittedWork(
        "the transaction was rolled back, not committed: a statement in it failed, and the error "
        "was caught. Let it propagate, or run that statement in a savepoint"
    )
