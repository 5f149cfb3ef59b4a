"""Beginning and ending transactions."""

from asyncpool.base.errors import UncommittedWork

READ_ONLY_TRANSACTION = "25006"
IN_FAILED_TRANSACTION = "25P02"
UNKNOWN_PREPARED_STATEMENT = "26000"

#: Gives a row if the open transaction has written anything.
WRITES_QUERY = "SELECT WHERE pg_catalog.txid_current_if_assigned() IS NOT NULL"


def transaction_modes(readonly: bool, isolation: str | None) -> str:
    """What follows BEGIN or SET TRANSACTION. `isolation` is one of the pool's own spellings."""
    modes = [f"ISOLATION LEVEL {isolation.replace('_', ' ')}"] if isolation else []
    return ", ".join([*modes, "READ ONLY"] if readonly else modes)


def aborted_transaction() -> UncommittedWork:
    return UncommittedWork(
        "the transaction was rolled back, not committed: a statement in it failed, and the error "
        "was caught. Let it propagate, or run that statement in a savepoint"
    )
