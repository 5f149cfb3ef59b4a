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
_names_lock = re.compile(r"\b(insert|update|delete|merge|into|share)\b|;\s*\S").search
_called = re.compile(r'\b(\w++)"?\s*+\(').findall
# Keywords, types and functions of the server's own that often stand before a parenthesis.
_TAKE_NO_LOCK = frozenset(
    """select from join on using where and or not in exists any all as by having over filter group
    when then else between like ilike union intersect except distinct lateral values array row limit
    offset cast coalesce nullif greatest least extract numeric varchar timestamp count sum avg min
    max array_agg string_agg json_agg jsonb_agg json_build_object jsonb_build_object row_number rank
    lower upper length concat substring trim abs round now date_trunc to_char to_tsvector to_tsquery
    unnest generate_series current_setting pg_backend_pid""".split()  # noqa: SIM905
)

#: Gives a row if the open transaction has written anything.
WRITES_QUERY = "SELECT WHERE pg_catalog.txid_current_if_assigned() IS NOT NULL"


@functools.lru_cache(maxsize=256)
def is_plain_query(sql: str) -> bool:
    """Whether the text names no write or lock, and no function that might have one inside."""
    if not _starts_query(sql) or _names_lock(text := sql.lower()):
        return False
    return _TAKE_NO_LOCK.issuperset(_called(text))


def work_query(statements: Iterable[str]) -> str:
    """Gives a row if the open transaction, which ran `statements`, may have work to lose.

    A write to a foreign table shows only as a lock. A pending NOTIFY does not show at all, so any
    function that could have sent one counts.
    """
    text = " ".join(statements).lower()
    if re.search(r"\b(pg_notify|notify|listen|unlisten|do|call)\b", text):
        return "SELECT"
    called = text_array(set(_called(text)))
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
