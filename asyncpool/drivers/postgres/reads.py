"""The SQL around a reader's statement, which runs alone in a read-only transaction.

A rollback undoes all that it did to the session, but for advisory locks and PREPARE. The session
reset sees to those. Where there is none, a statement that follows the rollback does.
"""

from __future__ import annotations

import functools

from asyncpool.base.config import Config
from asyncpool.drivers.postgres.baseline import Baseline
from asyncpool.drivers.postgres.quoting import literal, text_array
from asyncpool.drivers.postgres.session import PostgresSession

#: The SQLSTATE with which a read's ending says that the session cannot be put back.
CANNOT_UNDO = "AP001"


def read_ending(session: PostgresSession, config: Config) -> tuple[str, ...]:
    """The statements that follow a read. Sent together, they reach one session through a pooler."""
    if session.other_server or (config.reset == "session" and session.pooler != "transaction"):
        return ("ROLLBACK",)
    baseline = session.baseline
    if not baseline.needs_checking:
        return _usual_ending()
    return "ROLLBACK", _undo(baseline)


@functools.cache
def _usual_ending() -> tuple[str, ...]:
    return "ROLLBACK", _undo(Baseline({}))


def _undo(baseline: Baseline) -> str:
    steps = [f"PERFORM {call}" for call in baseline.unlock_calls]
    steps.append(
        "FOR made IN SELECT name FROM pg_catalog.pg_prepared_statement() "
        f"WHERE from_sql AND name <> ALL({text_array(baseline.prepared)}) "
        "LOOP EXECUTE pg_catalog.format('DEALLOCATE %I', made); END LOOP"
    )
    checks = [baseline.prepared_drift_query(())] if baseline.prepared else []
    if not baseline.unlock_calls:
        checks.append(baseline.locks_query())
    steps += (
        f"IF EXISTS ({check}) THEN RAISE 'the locks or prepared statements of init were changed' "
        f"USING ERRCODE = '{CANNOT_UNDO}'; END IF"
        for check in checks
    )
    return "DO " + literal(f"DECLARE made text; BEGIN {'; '.join(steps)}; END")
