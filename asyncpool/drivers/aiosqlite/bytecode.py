"""Whether a statement can share a transaction, as told by the program that SQLite compiles."""

from __future__ import annotations

from typing import Any

from asyncpool.drivers.aiosqlite.control import Control

_MOST_REMEMBERED = 512
_CONFLICT_FAIL = 3  # a Halt's P2 for OR FAIL, ON CONFLICT FAIL and RAISE(FAIL)
_COUNTERS = frozenset(("last_insert_rowid", "changes", "total_changes"))


class Bytecode:
    """One connection's verdicts. They hold while its session is at its baseline."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._schema_version: int | None = None
        self._verdicts: dict[str, bool] = {}
        self._builtins: set[str] = set()

    def is_current(self) -> bool:
        """Whether the schema is the one that the verdicts are for."""
        return bool(self._control.pragma("schema_version") == self._schema_version)

    def refresh(self) -> None:
        """Forget the verdicts if the schema has changed."""
        control = self._control
        version = control.pragma("schema_version")
        if version != self._schema_version:
            self._verdicts.clear()
            control.reread_schema()
            functions = control.execute("PRAGMA function_list")
            others = {name for name, is_builtin, *_ in functions if not is_builtin}
            self._builtins = {name for name, *_ in functions} - others - _COUNTERS
            self._schema_version = version

    def can_share(self, sql: str, parameters: Any) -> bool:
        """Whether a write, with its triggers, does inside a transaction what it does alone."""
        if (verdict := self._verdicts.get(sql)) is None:
            try:
                # A cached EXPLAIN would go on showing the program for an older schema.
                explain = f"EXPLAIN /* {self._schema_version} */ {sql}"
                program = self._control.execute(explain, parameters)
            except Exception:  # running it alone will raise that again
                return False
            if len(self._verdicts) >= _MOST_REMEMBERED:
                self._verdicts.clear()
            writes = any(opcode == "Transaction" and p2 for _, opcode, _, p2, *_ in program)
            is_plain = all(self._is_plain(op, p1, p2, p4) for _, op, p1, p2, _, p4, *_ in program)
            verdict = self._verdicts[sql] = writes and is_plain
        return verdict

    def _is_plain(self, opcode: str, p1: int, p2: int, p4: str | None) -> bool:
        if opcode == "Transaction":  # a commit is atomic only for one database, and main is 0
            return p1 == 0
        if opcode == "FkCounter":  # a later write could repair a deferred violation
            is_deferred, may_violate = p1 != 0, p2 > 0
            return not (is_deferred and may_violate)
        if opcode.startswith("Halt"):  # FAIL keeps a part of its statement
            return p2 != _CONFLICT_FAIL
        if "Func" in opcode or opcode.startswith("Agg"):  # a write may be run twice
            return str(p4).partition("(")[0].lower() in self._builtins
        return opcode != "VUpdate"  # a virtual table has its own ideas of a transaction
