"""The state of a new MySQL session, and the commands that return to it.

Values are written as numbers or in hex, so they mean the same under any `sql_mode` and charset.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from asyncmy.constants import FIELD_TYPE
from asyncmy.errors import Error

from asyncpool.base.errors import ConfigError

#: Gives a statement's rows as text, and the type code of each column.
Fetch = Callable[[str], Awaitable[tuple[list[list[str]], list[int]]]]

_NAME = re.compile(r"@?\w+(\.\w+)?", re.A)
_NUMBER = re.compile(r"-?\d+(\.\d+)?", re.A)
_FLOATS = (FIELD_TYPE.FLOAT, FIELD_TYPE.DOUBLE)
_NUMBERS = (FIELD_TYPE.TINY, FIELD_TYPE.LONG, FIELD_TYPE.LONGLONG, FIELD_TYPE.NEWDECIMAL)
# asyncmy encodes and escapes by these, so they are set at every reset, whatever the server's are.
_PINNED = (
    *("character_set_client", "character_set_results", "collation_connection"),
    *("sql_mode", "autocommit"),
)
# Readings, and what follows from the variables above or from the database.
_NOT_SETTINGS = re.compile(
    r"timestamp|rand_seed.|identity|(last_)?insert_id|(warning|error)_count|in_transaction"
    r"|last_gtid|gtid_(seq_no|owned)|statement_id|pseudo_thread_id|(external|proxy)_user"
    r"|character_set_connection|(character_set|collation)_database|wsrep_gtid_seq_no"
)
AUTOCOMMIT_VARIABLE = "@@session.`autocommit`"
_USER_VARIABLES = (
    "SELECT variable_name FROM information_schema.user_variables",
    "SELECT variable_name FROM performance_schema.user_variables_by_thread WHERE thread_id = "
    "(SELECT thread_id FROM performance_schema.threads WHERE processlist_id = CONNECTION_ID())",
)
# Unlike any other session, one that has sql_select_limit = 0 gives no rows without this.
ALL_ROWS = " LIMIT 100000"


@dataclass(frozen=True, slots=True)
class Baseline:
    """What COM_RESET_CONNECTION clears and must not, or keeps and must not."""

    database: str | None
    role: str | None  # as SQL; None on a server without roles
    variables: Mapping[str, str]  # as SQL, both
    #: A condition that holds if a bare reset has left the database and the role as they should be.
    is_in_place: str


def check_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Turn `settings` into SQL for each variable and its value."""
    variables = {}
    for name, value in settings.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name.strip()):
            raise ConfigError(f"{name!r} is not the name of a MySQL variable")
        name = name.strip().lower()
        is_users = name.startswith("@")
        if isinstance(value, str) and (is_users or not _NUMBER.fullmatch(value.strip())):
            literal = f"_utf8mb4 X'{value.encode().hex()}'"
        elif isinstance(value, int):
            literal = str(int(value))
        elif isinstance(value, str) or (
            isinstance(value, float | Decimal) and math.isfinite(value)
        ):
            literal = str(Decimal(str(value)))
        else:
            raise ConfigError(
                f"setting {name!r} needs text or a number, not {type(value).__name__}"
            )
        variables[_user_variable(name[1:]) if is_users else _system_variable(name)] = literal
    return variables


def set_statement(variables: Mapping[str, str]) -> str:
    return "SET " + ", ".join(f"{name} = {value}" for name, value in variables.items())


async def read_variables(fetch: Fetch, names: Collection[str]) -> dict[str, str]:
    """Find the literals that would give these variables their present values."""
    columns = (f"{n}, HEX(CONCAT({n})), CHARSET({n}), COLLATION({n})" for n in names)
    [row], types = await fetch(f"SELECT {', '.join(columns)}{ALL_ROWS}")
    literals = {}
    for name, at in zip(names, range(0, len(row), 4), strict=True):
        digits, charset, collation = row[at + 1 : at + 4]
        if digits is None:
            literal = "NULL"
        elif types[at] in _FLOATS or types[at] in _NUMBERS:
            # Not the hex: as text, a switch is ON or OFF.
            literal = f"{float(row[at]):.17e}" if types[at] in _FLOATS else str(row[at])
        else:
            literal = f"_{charset} X'{digits}'"
            if not name.startswith("@@") and charset != "binary":
                literal += f" COLLATE {collation}"
        literals[name] = literal
    return literals


async def survey(
    fetch: Fetch, reset: Callable[[], Awaitable[None]], settings: Collection[str], ran_init: bool
) -> Baseline:
    """Find the baseline by what a bare `reset` takes away. The session is left that way."""
    session = await _shown(fetch, "SESSION VARIABLES")
    shared = await _shown(fetch, "GLOBAL VARIABLES")
    names = [
        _system_variable(name)
        for name, value in session.items()
        if value != shared.get(name) and not _NOT_SETTINGS.fullmatch(name)
    ]
    for query in _USER_VARIABLES:
        with contextlib.suppress(Error):  # one is MariaDB's, and the other MySQL's
            rows, _ = await fetch(query + ALL_ROWS)
            names += (_user_variable(name) for (name,) in rows)
            break
    pinned = [*map(_system_variable, _PINNED), *settings]
    names = list(dict.fromkeys([*names, *pinned]))
    [[database]], _ = await fetch("SELECT DATABASE()" + ALL_ROWS)
    role = await _role(fetch)
    if ran_init:
        await _refuse_fixtures(fetch)
    parts = ["DATABASE()", "@@collation_database", *(["CURRENT_ROLE()"] if role else [])]
    place = f"HEX(CONCAT_WS('/', {', '.join(f'QUOTE({part})' for part in parts)}))"
    [[here]], _ = await fetch(f"SELECT {place}{ALL_ROWS}")
    wanted = await read_variables(fetch, names)
    await reset()
    bare = await read_variables(fetch, names)
    variables = {name: value for name, value in wanted.items() if value != bare[name]}
    variables |= {name: wanted[name] for name in pinned}
    return Baseline(database, role, variables, f"{place} = '{here}'")


async def rows_written(fetch: Fetch) -> int | None:
    """Count the session's attempts to change a row, if the server does."""
    counts = await _shown(fetch, r"SESSION STATUS LIKE 'Handler%'")
    names = ("handler_write", "handler_update", "handler_delete")
    return sum(int(counts[name]) for name in names) if counts.keys() >= set(names) else None


async def fresh_starts(fetch: Fetch) -> dict[str, str]:
    """Count the session's ROLLBACK and BEGIN statements."""
    return await _shown(
        fetch, "SESSION STATUS WHERE variable_name IN ('Com_rollback', 'Com_begin')"
    )


async def _shown(fetch: Fetch, what: str) -> dict[str, str]:
    rows, _ = await fetch(f"SHOW {what}")
    return {name.lower(): value for name, value in rows}


async def _role(fetch: Fetch) -> str | None:
    try:
        [[role, version]], _ = await fetch("SELECT CURRENT_ROLE(), VERSION()" + ALL_ROWS)
    except Error:
        return None
    # MySQL gives a list that is already quoted, or NONE.
    return "NONE" if role is None else _identifier(role) if "MariaDB" in version else role


async def _refuse_fixtures(fetch: Fetch) -> None:
    counts = await _shown(fetch, "SESSION STATUS LIKE 'Com%'")

    def more(made: str, dropped: str) -> bool:
        return int(counts.get(made, 0)) > int(counts.get(dropped, 0))

    locks = 0
    with contextlib.suppress(Error):
        [[released]], _ = await fetch("SELECT RELEASE_ALL_LOCKS()" + ALL_ROWS)
        locks = int(released)
    has_tables = more("com_create_temporary_table", "com_drop_temporary_table")
    if locks or has_tables or more("com_prepare_sql", "com_dealloc_sql"):
        raise ConfigError(
            "init left a temporary table, a named lock or a PREPAREd statement, and MySQL's "
            'reset destroys those. Make it in the setup hook, or use reset="transaction"'
        )


def _identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _user_variable(name: str) -> str:
    return "@" + _identifier(name.lower())


def _system_variable(name: str) -> str:
    return "@@session." + ".".join(map(_identifier, name.split(".")))
