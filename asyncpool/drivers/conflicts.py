"""Recognizing the errors with which a database asks for a transaction to be run again."""

# serialization_failure and deadlock_detected.
_SQLSTATES = ("40001", "40P01")
# A deadlock, a row that has changed since the snapshot, and a conflict in group replication.
_MYSQL_CODES = (1213, 1020, 3101)
_SQLITE_BUSY_SNAPSHOT = 517
_SQLITE_CORRUPT, _SQLITE_NOTADB = 11, 26
_LONGEST_CHAIN = 8
# Where a standby raises a conflict with recovery. Its message may be in another language.
_RECOVERY_FUNCTIONS = (
    *("ProcessInterrupts", "ProcessRecoveryConflictInterrupt", "CheckRecoveryConflictDeadlock"),
)


def is_conflict(error: BaseException | None) -> bool:
    """Tell whether `error` is a serialization failure or a deadlock, or was raised from one.

    This needs no connector, as a web request's error may have come from any pool.
    """
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            break
        if isinstance(error, BaseExceptionGroup):
            return all(map(is_conflict, error.exceptions))
        is_mysql = any(kind.__name__ == "MySQLError" for kind in type(error).__mro__)
        if (
            getattr(error, "sqlstate", None) in _SQLSTATES
            or (is_mysql and error.args and error.args[0] in _MYSQL_CODES)
            or getattr(error, "sqlite_errorcode", None) == _SQLITE_BUSY_SNAPSHOT
        ):
            return True
        error = error.__cause__
    return False


def is_recovery_conflict(error: BaseException) -> bool:
    """Tell whether a PostgreSQL standby cancelled a statement to go on replaying."""
    if getattr(error, "sqlstate", None) not in _SQLSTATES:
        return False
    diagnosis = getattr(error, "diag", None)  # psycopg's
    function = getattr(error, "server_source_function", diagnosis and diagnosis.source_function)
    return function in _RECOVERY_FUNCTIONS or "conflict with recovery" in str(error)


def is_corruption(error: BaseException) -> bool:
    """Tell whether SQLite found its file damaged, as it would on any other connection."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (_SQLITE_CORRUPT, _SQLITE_NOTADB)
