"""The state of a new MySQL session, and the SQL that returns to it.

Values are written as numbers or in hex, so they mean the same under any `sql_mode` and charset.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from asyncmy.constants import COMMAND, FIELD_TYPE
from asyncmy.errors import Error

from asyncpool.base.errors import ConfigError
from asyncpool.drivers.asyncmy import private
from asyncpool.drivers.asyncmy.connect import parse_charset
from asyncpool.drivers.asyncmy.private import Connection

_NAME = re.compile(r"@?\w+(\.\w+)?", re.A)
_NUMBER = re.compile(r"-?\d+(\.\d+)?", re.A)
_FLOATS = (FIELD_TYPE.FLOAT, FIELD_TYPE.DOUBLE)
_NUMBERS = (FIELD_TYPE.TINY, FIELD_TYPE.LONG, FIELD_TYPE.LONGLONG, FIELD_TYPE.NEWDECIMAL)
_WRONG_KIND_OF_VARIABLE, _READ_ONLY_IN_SESSION = 1238, 1621
_MAX_PREFIXED = 2**20  # a longer command takes more time to send than the wait would
# asyncmy has one encoding for both directions.
_CHARSETS = ("character_set_client", "character_set_results")
# asyncmy encodes and escapes by these, so they are set at every reset, whatever the server's are.
_PINNED = (*_CHARSETS, "collation_connection", "sql_mode", "autocommit")
# Readings, and what follows from the variables above or from the database.
_NOT_SETTINGS = re.compile(
    r"timestamp|rand_seed.|identity|(last_)?insert_id|(warning|error)_count|in_transaction"
    r"|last_gtid|gtid_(seq_no|owned)|statement_id|pseudo_thread_id|(external|proxy)_user"
    r"|character_set_connection|(character_set|collation)_database|wsrep_gtid_seq_no"
)
# MariaDB's list, and that of Oracle's MySQL.
_USER_VARIABLE_LISTS = (
    "information_schema.user_variables",
    "performance_schema.user_variables_by_thread WHERE thread_id = PS_CURRENT_THREAD_ID()",
)
_USER_VARIABLE = re.compile(r"""(?<!@)@(?:([\w$.]+)|([`'"])((?:(?!\2).|\2\2)+)\2)""")
_TABLE = re.compile(r"(?:[\w$]+|(?:`[^`]+`)+|\"[^\"]+\")(?:\.(?:[\w$]+|(?:`[^`]+`)+))?")


def packet(command: int, body: bytes = b"") -> bytes:
    return (len(body) + 1).to_bytes(3, "little") + bytes((0, command)) + body


RESET_CONNECTION = packet(0x1F)


class Settings(NamedTuple):
    variables: Mapping[str, str]  # names and values, as SQL
    charset: str | None  # what the client must then encode in


class Baseline(NamedTuple):
    """Two lists of commands that return a session to its baseline.

    COM_RESET_CONNECTION keeps the database and the role. Borrowers seldom change those, so `quick`
    only checks them, and fails if they are wrong. `full` sets them.
    """

    quick: list[bytes]
    full: list[bytes]
    has_database: bool  # without one to go back to, a borrower's USE cannot be undone
    max_packet: int
    prefix: bytes = b""  # `quick`'s SET as the start of a borrower's statement, if that is safe
    room_after_prefix: int = 0


def parse_settings(settings: Mapping[str, Any]) -> Settings:
    variables: dict[str, str] = {}
    charsets = set()
    for name, value in settings.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name.strip()):
            raise ConfigError(f"{name!r} is not the name of a MySQL variable")
        name = name.strip().lower()
        if name in _CHARSETS:
            try:
                charsets.add(charset := parse_charset(str(value)))
            except LookupError:
                raise ConfigError(f"{name} is not a character set that asyncmy knows") from None
            variables |= dict.fromkeys(map(system_variable, _CHARSETS), f"'{charset}'")
        elif name.startswith("@"):
            variables[_user_variable(name[1:])] = _literal(name, value)
        else:
            is_number = isinstance(value, str) and _NUMBER.fullmatch(value.strip())
            variables[system_variable(name)] = _literal(
                name, Decimal(value) if is_number else value
            )
    if len(charsets) > 1:
        raise ConfigError("asyncmy needs the same " + " and ".join(_CHARSETS))
    return Settings(variables, next(iter(charsets), None))


def set_statement(variables: Mapping[str, str]) -> str:
    return "SET " + ", ".join(f"{name} = {value}" for name, value in variables.items())


async def fetch(conn: Connection, sql: str) -> list[list[Any]]:
    """Run one of the pool's own queries. Values come as text, whatever the user's converters."""
    # A session with sql_select_limit = 0 gives no rows without a LIMIT.
    await conn.query(f"{sql} LIMIT 100000" if sql.startswith("SELECT") else sql)
    result, encoding = private.result_of(conn), private.encoding_of(conn)

    def text(value: object) -> str | None:
        if isinstance(value, bytes):
            return value.decode(encoding, "replace")
        return None if value is None else str(value)

    return [list(map(text, row)) for row in (result and result.rows) or ()]


async def read_counters(conn: Connection, *patterns: str) -> dict[str, int]:
    """Read the session's status counters whose names are like any of `patterns`."""
    condition = " OR ".join(f"variable_name LIKE '{pattern}'" for pattern in patterns)
    rows = await fetch(conn, f"SHOW SESSION STATUS WHERE {condition}")
    return {name.lower(): int(value) for name, value in rows if value.isdigit()}


async def read_variables(conn: Connection, names: Collection[str]) -> dict[str, str]:
    """Find the literals that would give these variables their present values."""
    columns = (f"{n}, HEX(CONCAT({n})), CHARSET({n}), COLLATION({n})" for n in names)
    [row] = await fetch(conn, f"SELECT {', '.join(columns)}")
    result = private.result_of(conn)
    assert result and result.description
    literals = {}
    for name, at in zip(names, range(0, len(row), 4), strict=True):
        value, digits, charset, collation = row[at : at + 4]
        if digits is None:
            literals[name] = "NULL"
        elif result.description[at][1] in _FLOATS:
            literals[name] = f"{float(value):.17e}"
        elif result.description[at][1] in _NUMBERS:
            literals[name] = value  # not the hex: as text, a switch is ON or OFF
        elif name.startswith("@@") and charset == "utf8mb3":  # to name that one draws a warning
            literals[name] = f"_utf8mb4 X'{digits}'"
        else:
            has_collation = not name.startswith("@@") and charset != "binary"
            literals[name] = f"_{charset} X'{digits}'" + f" COLLATE {collation}" * has_collation
    return literals


async def find_baseline(
    conn: Connection, settings: Settings, sql_sent: list[str], ran_init: bool, may_prefix: bool
) -> Baseline:
    """Find the baseline by what COM_RESET_CONNECTION takes away. The session is left without it."""
    limit = await read_variables(conn, [system_variable("sql_select_limit")])  # it cuts SHOW short
    # With one user variable, an empty list of them is one that does not work.
    await conn.query("SET sql_select_limit = 100000, @asyncpool = NULL")
    is_opaque = ran_init and await _refuse_what_cannot_be_kept(conn, sql_sent)
    pinned = [*map(system_variable, _PINNED), *settings.variables]
    if await _has_stopped_clock(conn, sql_sent):
        pinned.append(system_variable("timestamp"))
    names = [*await _changed_variables(conn), *await _user_variables(conn, sql_sent, is_opaque)]
    if system_variable("max_join_size") in names:  # setting it changes this one, so that is last
        last = system_variable("sql_big_selects")
        pinned = [*(name for name in pinned if name != last), last]
    wanted = await _read_session_variables(conn, list(dict.fromkeys([*names, *pinned])))
    wanted |= limit
    role = await _role(conn)
    parts = ["DATABASE()", "@@collation_database", *(["CURRENT_ROLE()"] if role else [])]
    place = f"HEX(CONCAT_WS('/', {', '.join(f'QUOTE({part})' for part in parts)}))"
    facts = f"SELECT DATABASE(), {place}, CONNECTION_ID(), @@max_allowed_packet"
    [[database, here, connection_id, digits]] = await fetch(conn, facts)
    max_packet = int(digits)

    private.open_transport(conn).write(RESET_CONNECTION)
    while private.take_replies(conn, 1) is None:
        await private.wait_for_input(conn)
    bare = await read_variables(conn, wanted)
    changed = {name: value for name, value in wanted.items() if value != bare[name]}
    lost = {name: value for name, value in changed.items() if name not in pinned}
    variables = {n: value for n, value in lost.items() if await _is_settable(conn, n, value)}
    variables |= {name: wanted[name] for name in pinned}

    def command(text: str, kind: int = COMMAND.COM_QUERY) -> bytes:
        return packet(kind, text.encode(private.encoding_of(conn)))

    def set_if(condition: str) -> str:
        autocommit = system_variable("autocommit")
        checked = f"IF({condition}, {variables[autocommit]}, 2)"  # which is no valid value
        return set_statement(variables | {autocommit: checked})

    quick = [RESET_CONNECTION, command(set_if(f"{place} = '{here}'"))]
    # The role comes first, as the rest may need its rights.
    full = [RESET_CONNECTION, *([command(f"SET ROLE {role}")] if role else [])]
    if database is None:
        return Baseline(quick, [*full, quick[1]], has_database=False, max_packet=max_packet)
    full += (command(database, COMMAND.COM_INIT_DB), command(set_statement(variables)))
    state = Baseline(quick, full, has_database=True, max_packet=max_packet)
    if not (may_prefix and await _can_prefix_statements(conn, changed, int(connection_id))):
        return state
    # ROW_COUNT() is -1 if the command before, which is the reset, has failed.
    text = set_if(f"ROW_COUNT() = 0 AND {place} = '{here}'") + ";"
    prefix = text.encode(private.encoding_of(conn))
    room = min(max_packet, _MAX_PREFIXED) - len(prefix) - 1
    return state._replace(prefix=prefix, room_after_prefix=room)


async def _can_prefix_statements(
    conn: Connection, changed: Collection[str], connection_id: int
) -> bool:
    """Tell whether the baseline's SET can wait for the next statement, and go in its command."""
    # One applies to an idle connection, and the other to the command as a whole.
    if any(system_variable(name) in changed for name in ("wait_timeout", "character_set_client")):
        return False
    if private.allows_local_files(conn):  # asyncmy finds in the command which file it may send
        return False
    if connection_id != conn.thread_id():  # a proxy, which may route by the first statement
        return False
    try:
        # Each statement must be parsed only after the one before has run.
        await conn.query(r"SET sql_mode = 'NO_BACKSLASH_ESCAPES'; DO '\'")
        await conn.next_result()
    except Error:
        private.forget_result(conn)
        return False
    return True


async def _changed_variables(conn: Connection) -> list[str]:
    session = await fetch(conn, "SHOW SESSION VARIABLES")
    shared = await fetch(conn, "SHOW GLOBAL VARIABLES")
    usual = set(map(tuple, shared))
    names = (name.lower() for name, value in session if (name, value) not in usual)
    return [system_variable(name) for name in names if not _NOT_SETTINGS.fullmatch(name)]


async def _has_stopped_clock(conn: Connection, sql_sent: list[str]) -> bool:
    """Tell whether init set `timestamp`. Equal readings alone may come from a coarse clock."""
    if not any(re.search(r"\btimestamp\s*:?=", sql, re.I) for sql in sql_sent):
        return False
    return await fetch(conn, "SELECT @@timestamp") == await fetch(conn, "SELECT @@timestamp")


async def _read_session_variables(conn: Connection, names: list[str]) -> dict[str, str]:
    """Leave out global variables, such as the GTID position, which only seemed to be changed."""
    try:
        return await read_variables(conn, names)
    except Error as error:
        if error.args[0] != _WRONG_KIND_OF_VARIABLE:
            raise
    if len(names) == 1:
        return {}
    first = await _read_session_variables(conn, names[: len(names) // 2])
    return first | await _read_session_variables(conn, names[len(names) // 2 :])


async def _is_settable(conn: Connection, name: str, value: str) -> bool:
    """The server gives some read-only variables a value per session, such as an account's limit."""
    if not name.startswith("@@"):
        return True
    try:
        await conn.query(set_statement({name: value}))
    except Error as error:
        if error.args[0] in (_WRONG_KIND_OF_VARIABLE, _READ_ONLY_IN_SESSION):
            return False
        raise
    return True


async def _user_variables(conn: Connection, sql_sent: list[str], is_opaque: bool) -> list[str]:
    for source in _USER_VARIABLE_LISTS:
        with contextlib.suppress(Error):
            if rows := await fetch(conn, f"SELECT variable_name FROM {source}"):
                return [_user_variable(name) for (name,) in rows]
    if is_opaque:
        raise ConfigError(
            "init ran a stored program, and the server does not tell this account which user "
            "variables that set, so a reset would lose them. Grant SELECT on performance_schema."
            'user_variables_by_thread, or use the setup hook, or reset="transaction"'
        )
    # All that looks like a name will do, as the server is asked for its value.
    [[init_connect]] = await fetch(conn, "SELECT @@init_connect")
    found = (
        match for sql in (*sql_sent, init_connect or "") for match in _USER_VARIABLE.findall(sql)
    )
    names = (plain or quoted.replace(quote * 2, quote) for plain, quote, quoted in found)
    return [_user_variable(name) for name in names if len(name) <= 64]


async def _role(conn: Connection) -> str | None:
    """The role as SQL, or None on a server without roles."""
    try:
        [[role, version]] = await fetch(conn, "SELECT CURRENT_ROLE(), VERSION()")
    except Error:
        return None
    # Oracle's MySQL gives a list that is already quoted, or NONE.
    return "NONE" if role is None else _identifier(role) if "MariaDB" in version else role


async def _refuse_what_cannot_be_kept(conn: Connection, sql_sent: list[str]) -> bool:
    """Raise if init made what no reset can bring back. Else tell if it ran a stored program."""
    counts = await read_counters(conn, "Com%", "Questions")
    # The statements inside a stored program count as commands, but not as questions.
    not_statements = ("com_stmt_", "com_admin_", "com_execute_", "questions")
    commands = sum(count for name, count in counts.items() if not name.startswith(not_statements))
    is_opaque = (
        commands > counts.get("questions", commands) or counts.get("com_call_procedure", 0) > 0
    )
    is_lost = counts.get("com_prepare_sql", 0) > counts.get("com_dealloc_sql", 0)
    # Oracle's MySQL counts temporary tables with the others, and no server lists them.
    if counts.get("com_create_temporary_table", counts.get("com_create_table")):
        is_lost |= is_opaque
        statements = (sql for sql in sql_sent if "temporary" in sql.lower())
        for name in {name for sql in statements for name in _TABLE.findall(sql)}:
            with contextlib.suppress(Error):
                [[_, definition, *_]] = await fetch(conn, f"SHOW CREATE TABLE {name}")
                is_lost |= definition.startswith("CREATE TEMPORARY")
    with contextlib.suppress(Error):
        is_lost |= await fetch(conn, "SELECT RELEASE_ALL_LOCKS()") != [["0"]]
    if is_lost:
        raise ConfigError(
            "init left a temporary table, a named lock or a PREPAREd statement, and MySQL's "
            'reset destroys those. Make it in the setup hook, or use reset="transaction"'
        )
    return is_opaque


def _literal(name: str, value: object) -> str:
    if isinstance(value, str):
        return f"_utf8mb4 X'{value.encode().hex()}'"
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return str(Decimal(str(value)))
    raise ConfigError(f"setting {name!r} needs text or a number, not {type(value).__name__}")


def _identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _user_variable(name: str) -> str:
    return "@" + _identifier(name.lower())


def system_variable(name: str) -> str:
    return "@@session." + ".".join(map(_identifier, name.split(".")))
