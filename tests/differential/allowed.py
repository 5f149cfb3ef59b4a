"""The only ways in which a pool may differ from a new bare connection, each with its reason.

`got` is the pool's outcome, and `right` the bare connection's.

Three more need no rule, because the programs steer clear of them:

- If a connection dies during a commit, no client knows the outcome. Here it dies before the commit
  or in one of its triggers, so the work is always lost.
- A pool lends a connection that answered a millisecond ago without another look. Here a lease
  starts a little later than that after a kill.
- asyncpg truncates 19.99 for an integer column, but the server rounds it for a statement that was
  prepared while the column was numeric. Here no column goes from fractions to integers.
"""

from .program import Acquire, Block, Call, Migrate, Shortcut, Swap, Transaction
from .run import CONNECTION_LOST, Status

UNCOMMITTED_WORK = "UncommittedWork"

# How PostgreSQL refuses a statement that was prepared for an earlier schema.
_OUTDATED = (
    "0A000",  # the columns of its result have changed
    "42804",  # a parameter no longer has its column's type
    "42883",  # nor the type that an operator or a function takes
    "42704",  # a parameter's type was dropped
    "XX000",  # the same, as "cache lookup failed for type"
    "OutdatedSchemaCacheError",  # asyncpg's own, when a composite type has changed
)


def agree(got, right):
    """Tell whether the pool's outcome is an acceptable one."""
    if must_report_loss(right):
        return _reports_loss(got, right)
    if _may_report_loss(right) and _reports_loss(got, right):
        return True
    return got == right or _is_emptied_setting(got, right) or _fails_twice_over(got, right)


def ends_comparison(got, right, earlier):
    """Tell whether the pool may succeed where the bare connection fails, and part ways with it."""
    if str(right.error).endswith("26000"):
        return True  # the borrower deallocated a statement that the bare driver had cached
    # Nothing tells a client that a column was retyped. A prepared statement goes on taking
    # arguments of the old type, which the server converts.
    was_retyped = any(
        isinstance(outcome.step, Migrate) and "alter column n type" in outcome.step.sql
        for outcome in earlier
    )
    return was_retyped and got.error is None and str(right.error).endswith("DataError 22000")


def may_refuse(got, right, earlier, refused):
    """Tell whether the pool may fail this call, provided that it then has no effect.

    `earlier` are the outcomes before it, and `refused` the positions of those excused so far.
    """
    if got.error == UNCOMMITTED_WORK:
        # Some errors make SQLite roll back. Going on would commit half of a transaction.
        return right.state.status is Status.ABORTED
    if isinstance(got.step, Call) and got.error and _sqlite_refuses(got.step.sql, right.state):
        return "Refusal(" in got.error
    if got.error is not None and got.error.endswith("26000"):
        return _has_deallocated_in_a_function(right, earlier)
    # Keeping statements prepared has this price, in the drivers' own pools too.
    is_outdated = got.error is not None and got.error.endswith(_OUTDATED)
    return is_outdated and _is_first_error_since_migration(earlier, refused)


def _sqlite_refuses(sql, state):
    is_shortcut = isinstance(state.lease, Shortcut)
    if sql == "pragma foreign_keys = off":
        # There it would do nothing, and the DROP TABLE that it was meant for would cascade.
        return is_shortcut or state.status is not Status.IDLE
    # SQLite cannot reset these counters, and a lease that never writes would see another's.
    return "last_insert_rowid()" in sql and (is_shortcut or getattr(state.lease, "readonly", False))


def _has_deallocated_in_a_function(right, earlier):
    """The server does not report that, and its error aborts the transaction, so none can retry."""
    if right.state.status is Status.IDLE:
        return False
    for outcome in reversed(earlier):
        if isinstance(outcome.step, Acquire | Transaction) or str(outcome.error).endswith("26000"):
            return False
        if outcome.step == Call("execute", "select forget()") and outcome.error is None:
            return True
    return False


def _is_first_error_since_migration(earlier, refused):
    is_same_connection = True
    for position, outcome in reversed(list(enumerate(earlier))):
        step = outcome.step
        is_own_migration = isinstance(step, Call) and step.sql.startswith("alter table")
        if (isinstance(step, Migrate) or is_own_migration) and outcome.error is None:
            return True
        if isinstance(step, Swap):
            is_same_connection = not is_same_connection
        elif position in refused and is_same_connection:
            return False
    return False


def must_report_loss(right):
    """Success means committed, even where the driver rolls back in silence."""
    state = right.state
    # asyncpg's `execute("commit")` is not silent: it returns "ROLLBACK".
    if right.value != "None" or not state.has_written:
        return False
    if isinstance(right.step, Acquire):
        return True
    if isinstance(right.step, Transaction) and state.is_dead:
        return True
    return _is_ending(right.step) and state.status is Status.ABORTED


def _is_ending(step):
    return isinstance(step, Block) or step == Call("commit")


def _may_report_loss(right):
    """A pool cannot always ask whether there was work to lose, and then assumes that there was."""
    state = right.state
    if not _is_ending(right.step):
        return False
    if state.is_dead:
        return right.error in (None, CONNECTION_LOST)
    if isinstance(right.step, Acquire) and state.status is Status.UNSURE:
        return right.error is None
    # When SQLite rolls back by itself, the savepoints go too.
    is_silent = right.error is None or "no such savepoint" in right.error
    return state.status is Status.ABORTED and is_silent


def _reports_loss(got, right):
    errors = (UNCOMMITTED_WORK, CONNECTION_LOST) if right.state.is_dead else (UNCOMMITTED_WORK,)
    return got.error in errors


def _fails_twice_over(got, right):
    """Given bad arguments in an aborted transaction, asyncpg's cache decides which is reported."""
    codes = {str(outcome.error).split()[-1] for outcome in (got, right)}
    return any(codes == {"25P02", other} for other in ("22000", "TypeError", "InternalClientError"))


def _is_emptied_setting(got, right):
    """PostgreSQL cannot forget a custom setting. After a reset it reads as '', not as NULL."""
    reads_it = isinstance(got.step, Call) and "current_setting('app." in got.step.sql
    return reads_it and got.value is not None and got.value.replace("''", "None") == right.value
