"""What the pool knows about PostgreSQL itself, whichever driver speaks to it.

All the SQL made here is ASCII and names its schema, so it means the same whatever a borrower did
to `client_encoding`, `standard_conforming_strings` or `search_path`.
"""

from asyncpool.drivers.postgres.baseline import BEGIN_RESET, Baseline, survey
from asyncpool.drivers.postgres.quoting import identifier, literal
from asyncpool.drivers.postgres.settings import (
    check_options,
    local_settings,
    setting_texts,
    settings_statement,
)
from asyncpool.drivers.postgres.transactions import (
    READ_ONLY_TRANSACTION,
    UNKNOWN_PREPARED_STATEMENT,
    WRITES_QUERY,
    aborted_transaction,
    transaction_modes,
    work_query,
)

__all__ = [
    "BEGIN_RESET",
    "READ_ONLY_TRANSACTION",
    "UNKNOWN_PREPARED_STATEMENT",
    "WRITES_QUERY",
    "Baseline",
    "aborted_transaction",
    "check_options",
    "identifier",
    "literal",
    "local_settings",
    "setting_texts",
    "settings_statement",
    "survey",
    "transaction_modes",
    "work_query",
]
