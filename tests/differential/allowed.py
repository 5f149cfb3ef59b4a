"""The only ways in which a pool may differ from a new bare connection, each with its reason.

`got` is the pool's outcome, `right` the bare connection's, and `earlier` the pool's before them.

A few more need no rule, because the programs steer clear of them:

- If a connection dies during a commit, no client knows the outcome. Here it dies before the commit
  or in one of its triggers, so the work is always lost.
- A pool lends a connection that answered a millisecond ago without another look. Here a lease
  starts a little later than that after a kill.
- asyncpg truncates 19.99 for an integer column, but the server rounds it for a statement that was
  prepared while the column was numeric. Here no column goes from fractions to integers.
- A bare connection's own caches go stale when its session changes. Here no statement runs on both
  sides of a change within one lease, and none changes a setting and also relies on it.
- On psycopg, a function's NOTIFY in a transaction that is left open is dropped unreported, as the
  server shows nothing of it. Here no function notifies.
"""

import itertools

from .outcome import CONNECTION_LOST, Status
from .program import Acquire, Block, Call, Migrate, Reading, Savepoint, Shortcut, Swap, Transaction

UNCOMMITTED_WORK = "UncommittedWork"
_NO_SUCH_STATEMENT = "26000"
_IN_ABORTED_TRANSACTION = "25P02"
_BAD_ARGUMENT = ("DataError 22000", "TypeError", "InternalClientError", "ApplicationError")
_OUTDATED_STATEMENT = (
    "0A000",  # the columns of its result have changed
    "42804",  # a parameter no longer has its column's type
    "42883",  # nor the type that an operator or a function takes
    "XX000",  # a parameter's type was dropped: "cache lookup failed for type"
    "OutdatedSchemaCacheError",  # asyncpg's own, when a composite type has changed
)


# Another outcome of one step


def agree(got, right):
    """Tell whether the pool's outcome is an acceptable one."""
    losses = (UNCOMMITTED_WORK, CONNECTION_LOST) if right.state.is_dead else (UNCOMMITTED_WORK,)
    if must_report_loss(right):
        return got.error in losses
    return (
        got == right
        or (got.error in losses and _may_report_loss(right))
        or _is_emptied_setting(got, right)
        or _has_two_reasons_to_fail(got, right)
        or _would_commit_a_read(got)
    )


def must_report_loss(right):
    """Success means committed, even where the driver rolls back in silence."""
    state = right.state
    # asyncpg's `execute("commit")` is not silent: it returns "ROLLBACK".
    if right.value != "None" or not state.has_written:
        return False
    if isinstance(right.step, Acquire) or (isinstance(right.step, Transaction) and state.is_dead):
        return True
    return _is_ending(right.step) and state.status is Status.ABORTED


def _may_report_loss(right):
    """A pool cannot always ask whether there was work to lose, and then assumes that there was."""
    state = right.state
    if not _is_ending(right.step):
        return False
    if state.is_dead:
        return right.error in (None, CONNECTION_LOST)
    if state.status is Status.ABORTED:  # when SQLite rolls back by itself, the savepoints go too
        return right.error is None or "no such savepoint" in right.error
    return state.status is Status.UNSURE and isinstance(right.step, Acquire) and not right.error


def _is_emptied_setting(got, right):
    """PostgreSQL cannot forget a custom setting. After a reset it reads as '', not as NULL."""
    reads_it = "current_setting('app." in _sql(got)
    return reads_it and got.value is not None and got.value.replace("''", "None") == right.value


def _would_commit_a_read(got):
    """On MySQL, a reader refuses whatever would end its transaction."""
    is_refused = isinstance(got.step, Reading) and _failed(got, "1792")
    return is_refused and _sql(got) == "set autocommit = 1"


def _has_two_reasons_to_fail(got, right):
    """Given bad arguments in an aborted transaction, asyncpg's cache decides which is reported."""
    return any(
        _failed(one, _IN_ABORTED_TRANSACTION) and _failed(other, _BAD_ARGUMENT)
        for one, other in ((got, right), (right, got))
    )


# An error in place of a step, which must then have had no effect


def may_refuse(got, right, earlier, refused):
    """Tell whether the pool may fail this step. `refused` holds the positions excused so far."""
    state = right.state
    if got.error == UNCOMMITTED_WORK:
        # Some errors make SQLite roll back. Going on would commit half of a transaction.
        return state.status is Status.ABORTED
    if "Refusal(" in str(got.error):
        return _would_mislead_on_sqlite(_sql(got), state)
    if _failed(got, _NO_SUCH_STATEMENT):
        # The server does not report a function's DEALLOCATE, and the error aborts the
        # transaction, so there can be no second try.
        return state.status is not Status.IDLE and _is_first_error_since_deallocate(earlier)
    # Keeping statements prepared has this price, in the drivers' own pools too.
    return _failed(got, _OUTDATED_STATEMENT) and _is_first_error_since_migration(earlier, refused)


def _would_mislead_on_sqlite(sql, state):
    is_shortcut = isinstance(state.lease, Shortcut)
    if sql == "pragma foreign_keys = off":
        # There it would do nothing, and the DROP TABLE that it was meant for would cascade.
        return is_shortcut or state.status is not Status.IDLE
    # A lease that cannot have written would read another's counters.
    return "last_insert_rowid()" in sql and (is_shortcut or getattr(state.lease, "readonly", False))


def _is_first_error_since_deallocate(earlier):
    for outcome in _this_lease_backwards(earlier):
        if _failed(outcome, _NO_SUCH_STATEMENT):
            return False
        if _sql(outcome) == "select forget()" and not outcome.error:
            return True
    return False


def _is_first_error_since_migration(earlier, refused):
    is_same_connection = True
    for position, outcome in reversed(list(enumerate(earlier))):
        migrates = isinstance(outcome.step, Migrate) or _sql(outcome).startswith("alter table")
        if migrates and not outcome.error:
            return True
        if isinstance(outcome.step, Swap):
            is_same_connection = not is_same_connection
        elif position in refused and is_same_connection:
            return False
    return False


# A difference that lasts, so that the rest of the program cannot be compared


def may_part_ways(driver, got, right, earlier):
    """Tell whether the two runs may go their own ways from here."""
    if _failed(right, _NO_SUCH_STATEMENT):
        return True  # the borrower deallocated a statement that only the bare driver tripped over
    if _failed(right, "DataError 22000") and not got.error:
        # Nothing tells a client that a column was retyped. A prepared statement goes on taking
        # arguments of the old type, which the server converts.
        return any("alter column n type" in _sql(each) and not each.error for each in earlier)
    # psycopg sends DEALLOCATE ALL after these if it has cached anything, on any connection. That
    # takes the borrower's own PREPAREd statements along.
    sees_prepared = _prepares(got) or "pg_prepared_statements" in _sql(got)
    if driver.name == "psycopg" and sees_prepared:
        pairs = itertools.combinations(_this_lease_backwards(earlier), 2)
        return any(_prepares(first) and _makes_psycopg_deallocate(then) for then, first in pairs)
    return False


def _makes_psycopg_deallocate(outcome):
    if isinstance(outcome.step, Savepoint):
        return outcome.error is not None
    return outcome.step == Call("rollback") or _sql(outcome).startswith(("alter", "discard"))


def _prepares(outcome):
    return _sql(outcome).startswith(("prepare", "select remember()"))


# Reading outcomes


def _sql(outcome):
    return getattr(outcome.step, "sql", "")


def _failed(outcome, codes):
    return outcome.error is not None and outcome.error.endswith(codes)


def _is_ending(step):
    return isinstance(step, Block) or step == Call("commit")


def _this_lease_backwards(earlier):
    return itertools.takewhile(
        lambda outcome: not isinstance(outcome.step, Acquire | Transaction), reversed(earlier)
    )
