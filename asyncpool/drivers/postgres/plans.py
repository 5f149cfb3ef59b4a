"""Keeping cached statements and plans true to the session that they run in.

The server reads a statement's literals when it plans it, and fixes the types of its parameters
when it prepares it. It plans again after a change of `search_path`, but not after one of the time
zone, nor for a new temporary table once the session has had one. PL/pgSQL keeps its plans in the
same way. A reset clears none of this, and DISCARD PLANS in every reset would halve the speed.

So a driver keys its statement cache by the session's `Scope`, and plans are discarded when the
scope changes. The server is asked for the scope after any statement that may have changed it. A
statement's first word only says when to ask; the reset asks about what got past that.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from enum import Enum, auto

from asyncpool.drivers.postgres.quoting import literal

# What names refer to. The server plans again by itself when these change.
_NAMING = ("search_path", "role", "session_authorization")
# How literals are read and constants are folded. The server reports a change of only the first few.
_REPORTED = ("TimeZone", "DateStyle", "IntervalStyle", "standard_conforming_strings")
_UNREPORTED = (
    *("array_nulls", "bytea_output", "extra_float_digits", "lc_monetary", "quote_all_identifiers"),
    *("timezone_abbreviations", "transform_null_equals", "xmloption"),
)
_SETTINGS = (*_NAMING, *_REPORTED, *_UNREPORTED)
_POSITIONS = {name.lower(): at for at, name in enumerate(_SETTINGS)}
# These choose among plans that all give the same rows.
_names_planner_setting = re.compile(
    r"enable_|_cost|_limit|_mem\b|cache_|parallel|jit|geqo|constraint_exclusion", re.I
).search

#: Finds a literal whose value is taken from the clock when the statement is prepared.
reads_clock = re.compile(r"'\s*(now|today|tomorrow|yesterday)\b", re.I).search

#: The values of `_SETTINGS`, and then the session's temporary objects.
Scope = tuple[str | None, ...]
#: Runs a simple query, and gives its rows as text.
Fetch = Callable[[str], Awaitable[Sequence[Sequence[str | None]]]]

DISCARD_PLANS = "DISCARD PLANS"
HAS_TEMP = "the session has a temporary schema"
#: Gives a row if `Plans.always_checks` must be set.
TEMP_QUERY = f"SELECT '{HAS_TEMP}' WHERE pg_catalog.pg_my_temp_schema() <> 0"

_MOST_CHECKS: float = 500


def _current_settings(names: Sequence[str]) -> str:
    return ", ".join(f"pg_catalog.current_setting('{name}', true)" for name in names)


# What a reset looks at. A short idle timeout could end the session under the next borrower.
_WATCHED = (*_UNREPORTED, "idle_session_timeout")
# It has no operator or cast, which a new session takes long to look up.
_BASELINE_QUERY = f"{DISCARD_PLANS}; SELECT pg_catalog.pg_my_temp_schema(), " + _current_settings(
    (*_NAMING, *_REPORTED, *_WATCHED)
)
# One column is quicker to read than fifteen.
_VALUES = f"pg_catalog.concat_ws(E'\\037', {_current_settings(_SETTINGS)})"
# The time stands for temporary objects that are not known, as it makes the scope a new one.
_SCOPE_QUERY = (
    f"SELECT {_VALUES}, CASE WHEN pg_catalog.pg_my_temp_schema() <> 0 "
    "THEN pg_catalog.clock_timestamp()::text END, "
    "pg_catalog.has_table_privilege('pg_catalog.pg_depend', 'select')::text"
)
_SCOPE_QUERY_WITH_TEMP = (
    f"SELECT {_VALUES}, pg_catalog.string_agg(objid::text, ',' ORDER BY objid), 'true' "
    "FROM pg_catalog.pg_depend WHERE refclassid = 'pg_catalog.pg_namespace'::regclass "
    "AND refobjid = pg_catalog.pg_my_temp_schema()"
)


class Effect(Enum):
    """What a statement may do to the scope."""

    # These may have to come before the transaction's snapshot, so no query is put ahead of them.
    CONTROL = auto()  # nothing
    END = auto()  # undo a change
    SET = auto()  # change it

    NONE = auto()
    UNKNOWN = auto()  # the server will be asked once
    CHANGE = auto()
    DDL = auto()  # change what a name refers to
    SCRIPT = auto()  # change it and use it, with no chance to ask in between


_FIRST_WORDS = {
    word: effect
    for effect, words in {
        Effect.CONTROL: "begin start savepoint release lock show listen unlisten notify",
        Effect.END: "commit end rollback abort",
        Effect.SET: "set reset discard prepare deallocate",
        Effect.NONE: "insert update delete merge copy",
        Effect.DDL: "create alter drop",
        Effect.SCRIPT: "do",
    }.items()
    for word in words.split()
}
_first_word = re.compile(r"(?:[\s(]|--.*|/\*(?s:.*?)\*/)*+(\w+)").match
# The settings of every other request, on which no plan depends: custom ones, and a few more.
_is_harmless_set = re.compile(
    r"""\s*set\s+(?:local\s+|session\s+)?(?:"?\w+"?\.|(?:transaction|constraints|application_name
    |synchronous_commit|(?:statement|lock|transaction|idle_in_transaction_session)_timeout)\b)""",
    re.I | re.X,
).match
_names_savepoint = re.compile(r"\bto\b", re.I).search
_precedes_snapshot = re.compile(r"\b(set\s+(local\s+)?transaction|lock\s|isolation\s)", re.I).search
_sets_builtin = re.compile(r"set_config\s*\(\s*+(?!'\w+\.)", re.I).search
# A name is found faster than an enum's member, and these are used for every statement.
_CONTROL, _END, _SET, _NONE, _UNKNOWN, _CHANGE, _DDL, _SCRIPT = Effect


class Effects(dict[int, Effect]):
    """What one pool has learned of its statements, by the hash of their text."""

    def of(self, sql: str, may_be_script: bool = False) -> Effect:
        effect = self.get(hash(sql))
        if effect is None:
            if len(self) >= 4096:
                self.clear()
            effect = _by_first_word(sql)
            if may_be_script and ";" in (script := sql.rstrip("; \t\r\n")):
                effect = _of_script(script)
            elif effect is _UNKNOWN and _sets_builtin(sql):
                effect = _CHANGE  # its arguments may name another setting each time
            self[hash(sql)] = effect
        return effect


class Plans:
    """One session's scope. Before each statement, await `check` if it `needs_check`, and `note`."""

    __slots__ = (
        *("effects", "scope", "missed_query", "always_checks", "checks_left", "_baseline"),
        *("_query", "_is_unsure", "_was_set", "_is_stale", "_is_tuned", "_may_revert", "_tested"),
        *("_tests_in", "_baseline_effects"),
    )

    def __init__(self, effects: Effects, baseline: Scope, missed_query: str) -> None:
        self.effects = self._baseline_effects = effects
        self.scope = self._baseline = baseline
        self._tests_in = baseline  # the scope in which `effects` are learned
        #: Gives a reason if the session has changed unseen. Then discard the plans, and set:
        self.missed_query = missed_query
        self.always_checks = False
        #: Counts down while it always checks. At zero, that has cost more than a new connection.
        self.checks_left = _MOST_CHECKS
        self._query = _SCOPE_QUERY
        self._is_unsure = False  # `scope` may be out of date
        self._was_set = False  # and it is expected to be
        self._is_stale = False  # the plans must go, whatever the scope is
        self._is_tuned = False  # a planner setting has been changed
        self._may_revert = False  # the transaction's end may bring back another scope
        self._tested: int | None = None  # the statement whose effect the next check will show

    @classmethod
    async def start(cls, effects: Effects, fetch: Fetch) -> Plans:
        """Take the session as it is now for the baseline."""
        [(temp_schema, *values)] = await fetch(_BASELINE_QUERY)
        watched = f"pg_catalog.concat_ws(',', {_current_settings(_WATCHED)})"
        known = ",".join(value for value in values[-len(_WATCHED) :] if value is not None)
        has_temp = "pg_catalog.pg_my_temp_schema() <> 0"
        missed_query = (
            f"SELECT CASE WHEN {has_temp} THEN '{HAS_TEMP}' ELSE 'a function changed a setting' "
            f"END WHERE {has_temp} OR {watched} <> {literal(known)}"
        )
        plans = cls(effects, *_shared((*values[: len(_SETTINGS)], None), missed_query))
        if temp_schema != "0":  # `init` has made a temporary table, and would again
            plans.always_checks, plans.checks_left = True, math.inf
        return plans

    def needs_check(self, effect: Effect) -> bool:
        return effect is _SCRIPT or (self._is_unsure and effect not in (_CONTROL, _END, _SET))

    async def check(self, effect: Effect, fetch: Fetch) -> None:
        """Bring `scope` and the server's plans up to date. Not in a transaction that has failed."""
        if effect is _SCRIPT:
            await fetch(DISCARD_PLANS)
            return
        discards = self._is_stale or self.always_checks
        self.checks_left -= self.always_checks
        [row] = await fetch(f"{DISCARD_PLANS}; {self._query}" if discards else self._query)
        scope = _scope(row[0], row[1])
        if self._tested is not None and self.effects.get(self._tested) is _UNKNOWN:
            self.effects[self._tested] = _NONE if scope == self.scope else _CHANGE
        if scope[-1] is not None:
            self.always_checks = True
            self._query = _SCOPE_QUERY_WITH_TEMP if row[-1] == "true" else _SCOPE_QUERY
        if not discards and _plans_differ(scope, self.scope):
            await fetch(DISCARD_PLANS)
        self.scope, self._tested = self._baseline if scope == self._baseline else scope, None
        self._may_revert |= self.scope is not self._baseline
        self._is_unsure = self._was_set = self._is_stale = False

    def note(self, effect: Effect, sql: str) -> None:
        """Say that `sql` is about to run."""
        if effect is _CONTROL or (effect is _NONE and not self.always_checks):
            return
        self._tested = None
        if effect is _END:
            if not self._may_revert:
                return
            self._may_revert = _names_savepoint(sql) is not None
        elif effect is _UNKNOWN:
            # In another scope, a statement may set just what is set already.
            if self.scope == self._tests_in and not self._is_unsure:
                self._tested = hash(sql)
        elif effect is not _NONE and effect is not _DDL:
            self._was_set = self._may_revert = True
            self._is_tuned |= _names_planner_setting(sql) is not None
        self._is_unsure = True
        if self._is_tuned or effect is _DDL or effect is _SCRIPT:
            self._is_stale = True

    def note_if_ordinary(self, sql: str) -> bool:
        """`note` a statement that needs no check and is not known to change anything."""
        effect = self.effects.get(hash(sql))
        if self._is_unsure or (effect is not _NONE and effect is not _UNKNOWN):
            return False
        if effect is _UNKNOWN or self.always_checks:
            self.note(effect, sql)
        return True

    def note_error(self) -> None:
        """Say that the last statement failed, and so has not shown what it does."""
        self._tested = None

    def note_reports(self, reported: Callable[[str], str | None]) -> None:
        """Compare with what the server has reported by itself."""
        if tuple(map(reported, _REPORTED)) != self.scope[len(_NAMING) :][: len(_REPORTED)]:
            self._is_unsure = self._is_stale = True

    def begin(self, settings: Mapping[str, str]) -> bool:
        """Take a transaction's settings. If this returns true, DISCARD PLANS must go with them."""
        before, self._tested = self.scope, None
        self.scope, is_tuned = self._apply(settings)
        self._is_tuned |= is_tuned
        self._may_revert |= is_tuned or self.scope is not before
        return is_tuned or _plans_differ(self.scope, before)

    def scope_with(self, settings: Mapping[str, str]) -> Scope | None:
        """The scope that `settings` would bring, or None if the plans would have to go."""
        scope, is_tuned = self._apply(settings)
        return None if is_tuned or _plans_differ(scope, self.scope) else scope

    def _apply(self, settings: Mapping[str, str]) -> tuple[Scope, bool]:
        scope, is_tuned = list(self.scope), False
        for name, value in settings.items():
            if name in _POSITIONS:
                scope[_POSITIONS[name]] = value
            elif "." not in name and _names_planner_setting(name):
                is_tuned = True
        # An unchanged scope stays the very same object, which is quick to see.
        return self.scope if tuple(scope) == self.scope else tuple(scope), is_tuned

    def roll_back_to(self, scope: Scope) -> None:
        """Say that a transaction which began in `scope`, known for sure, has been rolled back."""
        self.note(_END, "")
        is_changed = self._was_set or self._is_stale or self.always_checks
        if not is_changed and (scope is self.scope or not _plans_differ(scope, self.scope)):
            self.scope, self._is_unsure = scope, False

    async def peek(self, fetch: Fetch) -> Scope:
        """The scope, short of new temporary objects. Unlike `check`, this takes no snapshot."""
        if not self._is_unsure:
            return self.scope
        rows = await fetch("; ".join(f"SHOW {name}" for name in _SETTINGS))
        return (*(value for [value] in rows), self.scope[-1])

    def assume(self, sql: str, scope: Scope, effects: Effects) -> bool:
        """Take a SET that is known to lead to `scope`, where statements have `effects`.

        If this returns true, DISCARD PLANS must go with it.
        """
        is_tuned = _names_planner_setting(sql) is not None
        before, self._tested = self.scope, None
        if scope != before:
            self.scope = self._tests_in = scope
            self.effects = effects
        self._is_tuned |= is_tuned
        self._may_revert |= is_tuned or self.scope is not before
        return is_tuned or _plans_differ(scope, before)

    def end_lease(self) -> None:
        """Stop doubting a session in which nothing is known to have changed.

        Without a reset, a statement that is always last in its transaction would otherwise cost a
        check each time. Such a pool leaves what its functions set in place, as the driver does.
        """
        is_changed = self._was_set or self._may_revert or self._is_stale or self.always_checks
        if not is_changed and self.scope is self._baseline:
            self._is_unsure, self._tested = False, None

    def reset(self) -> bool:
        """Return to the baseline, and say whether the reset must include DISCARD PLANS.

        If so, it starts with `TEMP_QUERY`, and otherwise with `missed_query`.
        """
        discards = self._is_stale or self._was_set or self._is_tuned or self.always_checks
        if self.scope is not self._baseline:
            discards |= _plans_differ(self.scope, self._baseline)
            self.scope = self._baseline
        self.effects, self._tests_in = self._baseline_effects, self._baseline
        if discards or self._may_revert:
            self.checks_left -= self.always_checks
            self._was_set = self._is_stale = self._is_tuned = self._may_revert = False
        self._is_unsure, self._tested = False, None
        return discards


def _of_script(script: str) -> Effect:
    effect = _CONTROL
    for part in re.finditer("[^;]+", script):
        found = _by_first_word(part[0])
        if found is _END or found is _SET:
            effect = _SET
        elif found is not _CONTROL:
            # Even DISCARD PLANS takes the snapshot.
            return _SET if _precedes_snapshot(script) else _SCRIPT
    return effect


def _by_first_word(sql: str) -> Effect:
    if _is_harmless_set(sql):
        return _CONTROL
    word = _first_word(sql)
    return _FIRST_WORDS.get(word[1].lower() if word else "", _UNKNOWN)


def _scope(values: str | None, temp: str | None) -> Scope:
    return (*str(values).rsplit("\037", len(_SETTINGS) - 1), temp)


def _plans_differ(one: Scope, other: Scope) -> bool:
    return one[len(_NAMING) :] != other[len(_NAMING) :]


@functools.lru_cache(maxsize=8)
def _shared(baseline: Scope, query: str) -> tuple[Scope, str]:
    """One copy for all sessions that are alike."""
    return baseline, query
