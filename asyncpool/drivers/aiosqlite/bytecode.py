"""Whether a statement can share a transaction, as told by the program that SQLite compiles."""

from __future__ import annotations

import contextlib
import functools
import sqlite3
from collections.abc import Container
from typing import Any, Literal

from asyncpool.drivers.aiosqlite.control import Control

#: A write that shares may violate a deferred foreign key, or repair a violation, but not both.
Kind = Literal["alone", "plain", "may_violate", "may_repair"]

_MOST_REMEMBERED = 512
_CONFLICT_FAIL = 3  # a Halt's P2 for OR FAIL, ON CONFLICT FAIL and RAISE(FAIL)
_COUNTERS = frozenset(("last_insert_rowid", "changes", "total_changes"))

_SAMPLE_SCHEMA = """
    PRAGMA foreign_keys = on;
    CREATE TABLE plain (n UNIQUE);
    CREATE TABLE parent (n INTEGER PRIMARY KEY);
    CREATE TABLE child (n REFERENCES parent DEFERRABLE INITIALLY DEFERRED);
    CREATE TRIGGER indirect AFTER DELETE ON plain BEGIN DELETE FROM parent; END;
    CREATE TEMP TABLE other (n);
"""
_SAMPLES: dict[str, Kind] = {
    "INSERT INTO child VALUES (1)": "may_violate",
    "DELETE FROM plain": "may_violate",
    "INSERT INTO parent VALUES (1)": "may_repair",
    "INSERT OR FAIL INTO plain VALUES (1)": "alone",
    "INSERT INTO plain VALUES (changes())": "alone",
    "INSERT INTO plain SELECT n FROM other": "alone",
}


class Bytecode:
    """The kinds of one connection's writes. They hold while its session is at its baseline."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._schema_version: int | None = None
        self._kinds: dict[str, Kind] = {}
        self._builtins: set[str] = set()

    def is_current(self) -> bool:
        """Whether the schema is the one that the kinds are for."""
        return bool(self._control.pragma("schema_version") == self._schema_version)

    def refresh(self) -> None:
        """Forget the kinds if the schema has changed."""
        control = self._control
        version = control.pragma("schema_version")
        if version != self._schema_version:
            self._kinds.clear()
            control.reread_schema()
            functions = control.execute("PRAGMA function_list")
            others = {name for name, is_builtin, *_ in functions if not is_builtin}
            self._builtins = {name for name, *_ in functions} - others - _COUNTERS
            self._schema_version = version

    def kind_of(self, sql: str, parameters: Any) -> Kind:
        """How a write, with its triggers, may share a transaction."""
        if (kind := self._kinds.get(sql)) is None:
            is_named = isinstance(parameters, dict)
            nulls = dict.fromkeys(parameters) if is_named else [None] * len(parameters)
            try:
                # A cached EXPLAIN would go on showing the program for an older schema.
                explain = f"EXPLAIN /* {self._schema_version} */ {sql}"
                program = self._control.execute(explain, nulls)  # which no adapter sees
                kind = _kind_of(program, self._builtins) if _reads_samples_right() else "alone"
            except Exception:  # if the fault is the write's, running it alone will raise that
                return "alone"
            if len(self._kinds) >= _MOST_REMEMBERED:
                self._kinds.clear()
            self._kinds[sql] = kind
        return kind


@functools.cache
def _reads_samples_right() -> bool:
    """Any release of SQLite may change its opcodes. Then no writes share a commit."""
    with contextlib.closing(sqlite3.connect(":memory:")) as raw:
        raw.executescript(_SAMPLE_SCHEMA)
        programs = (raw.execute(f"EXPLAIN {sql}").fetchall() for sql in _SAMPLES)
        return [_kind_of(program, ()) for program in programs] == list(_SAMPLES.values())


def _kind_of(program: list[Any], builtins: Container[str]) -> Kind:
    writes = any(opcode == "Transaction" and p2 for _, opcode, _, p2, *_ in program)
    can_share = all(_can_share(op, p1, p2, p4, builtins) for _, op, p1, p2, _, p4, *_ in program)
    # SQLite keeps one count of deferred violations, and this opcode adds P2 to it.
    adds = {p2 > 0 for _, opcode, p1, p2, *_ in program if opcode == "FkCounter" and p1}
    if not (writes and can_share) or len(adds) > 1:
        return "alone"
    if not adds:
        return "plain"
    return "may_violate" if True in adds else "may_repair"


def _can_share(opcode: str, p1: int, p2: int, p4: str | None, builtins: Container[str]) -> bool:
    if opcode == "Transaction":  # a commit is atomic only for one database, and main is 0
        return p1 == 0
    if opcode.startswith("Halt"):  # FAIL keeps a part of its statement
        return p2 != _CONFLICT_FAIL
    if "Func" in opcode or opcode.startswith("Agg"):  # a write may be run twice
        return str(p4).partition("(")[0].lower() in builtins
    return opcode not in ("VBegin", "VUpdate")  # a virtual table has transactions of its own
