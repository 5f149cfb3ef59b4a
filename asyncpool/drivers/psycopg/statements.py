"""The borrower's statements: which may share a prepared one, and which have left work to commit."""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from psycopg import pq, sql
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from asyncpool.drivers.postgres.plans import DISCARD_PLANS, Effect, Plans, reads_clock
from asyncpool.drivers.postgres.transactions import aborted_transaction, find_commit
from asyncpool.drivers.psycopg import private
from asyncpool.drivers.psycopg.waiter import ABORTED, IDLE

_FAILED = (int(pq.ExecStatus.FATAL_ERROR), int(pq.ExecStatus.PIPELINE_ABORTED))
_REPORTED = (b"TimeZone", b"DateStyle", b"IntervalStyle", b"standard_conforming_strings")
_ORDINARY = (Effect.NONE, Effect.UNKNOWN)
_CHANGES = (Effect.SET, Effect.CHANGE, Effect.DDL, Effect.SCRIPT)
# The classes of error from a statement that a migration has outdated, or (25) that a pipeline
# failed to prepare, which psycopg 3.2 caches all the same.
_NOT_USABLE = (b"0A", b"22", b"25", b"42", b"XX")
# psycopg sends a string with no type, and the server picks one when it prepares. These values
# would be rounded in silence if the column had been widened since, as from date to timestamp.
_may_be_rounded = re.compile(rb"\s*(?:[\d/.-]+[ T]+)?\d+:\d|\s*[-+]?\d*\.\d+\s*$").match
_did_work = re.compile(rb"NOTIFY|(?:INSERT 0|UPDATE|DELETE|MERGE) [1-9]").match
_calls_notify = re.compile(r"pg_notify\s*\(|^\s*do\b.*\bnotify\s", re.I | re.S).search


class Statements:
    """A connection's hooks (see `private.Hooked`), and the keys of its statement cache."""

    def __init__(
        self, conn: private.Hooked, fetch: Callable[[str], PQGen[list[list[str | None]]]]
    ) -> None:
        self._conn = conn
        self._pgconn = conn.pgconn
        self._fetch: Any = types.coroutine(fetch)  # `Plans` awaits it, inside psycopg's generator
        self.names = private.prepared_names(conn)
        self.to_drop = private.statements_to_drop(conn)
        self.plans: Plans | None = None  # once the baseline is set, if the session is our own
        self.record: Callable[[Iterable[str]], None] | None = None  # hears what `init` sends
        #: Whether the transaction holds work for which the server assigns it no id.
        self.has_work = False
        #: The reset's own prepared statements that exist, as far as is known.
        self.own_names: set[bytes] = set()
        #: Whether a failure may have left the server with statements that `names` does not have.
        self.has_strays = False
        #: Whether the borrower has run LISTEN, and has not yet asked for a notification.
        self.is_listening = False
        self._is_changed = False  # the scope has probably changed since the server was last asked
        self.commits_sent = 0
        self._last: private.Query | None = None
        self._reports: tuple[bytes | None, ...] = ()
        self._reads_clock = False  # of the statement that is running
        self._ran_ddl = False
        # Both are part of the cache's keys. Statements whose keys are left behind age out.
        self._generation = 0
        self._lease = 1
        private.set_cache_key(conn, self._key)

    def _key(self, query: private.Query) -> Hashable:
        if self.record is not None:
            self.record(_texts(query))
        is_for_this_lease = (
            self._is_changed
            or self._reads_clock
            or (0 in query.types and _has_untyped_fraction(query))
        )
        scope = self.plans and self.plans.scope
        return query.query, query.types, scope, self._generation, is_for_this_lease and self._lease

    def expire(self) -> None:
        """Have psycopg prepare every statement anew. This is safe in the middle of a lease."""
        self._generation += 1

    def before_statement(self, query: object) -> PQGen[None] | None:
        """Return what must run first to bring the server's plans and the scope up to date."""
        plans = self.plans
        text = query if isinstance(query, str) else self._text_of(query)
        # The server shows a pending pg_notify() in no way at all, so only the text can.
        if "notify" in text.lower() and _calls_notify(text):
            self.has_work = True
        if plans is not None:
            if not self._conn.prefix.is_reset_due:  # or nothing has run since they were noted
                self._note_reports(plans)
            self._reads_clock = reads_clock(text) is not None
            if not self._is_changed and plans.note_if_ordinary(text):
                return None
        effect = None if plans is None else plans.effects.of(text, may_be_script=True)
        if effect not in _ORDINARY and find_commit(text):
            self.commits_sent += 1
        return None if plans is None or effect is None else self._catch_up(plans, effect, text)

    def before_pipeline(self) -> PQGen[None]:
        """The same, while the server can still be asked."""
        if self.plans is not None:
            self._note_reports(self.plans)
            yield from self._check(self.plans, Effect.NONE)

    def _catch_up(self, plans: Plans, effect: Effect, text: str) -> PQGen[None]:
        if not self._pgconn.pipeline_status:
            yield from self._check(plans, effect)
        elif self._is_changed and effect in _ORDINARY:
            yield from private.queue_command(self._conn, DISCARD_PLANS)
            effect = Effect.SCRIPT
        self.note(effect, text)

    def _check(self, plans: Plans, effect: Effect) -> PQGen[None]:
        if plans.needs_check(effect) and self._pgconn.transaction_status != ABORTED:
            yield from plans.check(effect, self._fetch).__await__()
            self._is_changed &= effect is Effect.SCRIPT

    def note(self, effect: Effect, text: str = "") -> None:
        """Say that a statement is about to run."""
        if self.plans is not None:
            self.plans.note(effect, text)
            if effect in _CHANGES:
                self._is_changed = True
                if effect is Effect.DDL:
                    self._ran_ddl = True
                    self.expire()

    def _note_reports(self, plans: Plans) -> None:
        """Pass on what the server has said of its settings."""
        reports = tuple(map(self._pgconn.parameter_status, _REPORTED))
        if reports != self._reports:
            self._reports = reports
            self._is_changed |= bool(self._pgconn.pipeline_status)
            plans.note_reports(self._conn.info.parameter_status)

    def _text_of(self, query: Any) -> str:
        if isinstance(query, sql.Composable):
            return query.as_string(self._conn)
        if isinstance(query, bytes):
            return query.decode("latin1")
        return "COPY" if query is None else "?".join(getattr(query, "strings", ()))  # a t-string

    def on_send(self, query: private.Query) -> None:
        """Hear of a statement with its arguments."""
        self._last = query
        if self.record is not None:
            self.record(_texts(query))

    def on_results(self, results: list[PGresult]) -> None:
        """Hear the server's answer, which in a pipeline may be to an earlier statement."""
        last, self._last = self._last, None
        for result in results:
            if result.status not in _FAILED:
                tag = result.command_status or b""
                if tag in (b"DEALLOCATE ALL", b"DISCARD ALL"):  # which psycopg 3.2 does not notice
                    self.names.clear()
                    self.own_names.clear()
                elif tag in (b"LISTEN", b"UNLISTEN"):
                    self.is_listening = tag == b"LISTEN"
                elif not self.has_work and self._pgconn.transaction_status != IDLE:
                    self.has_work = _did_work(tag) is not None
                continue
            self.has_strays = True
            if self.plans is not None:
                self.plans.note_error()
            state = result.error_field(pq.DiagnosticField.SQLSTATE) or b"25"
            if state.startswith(_NOT_USABLE) and (last is None or self._key(last) in self.names):
                self.expire()

    def before_command(self, command: object) -> None:
        """Hear of a command of psycopg's own. If this raises, ROLLBACK is sent in its place."""
        if command == b"DEALLOCATE ALL":
            self.own_names.clear()
        elif isinstance(command, bytes) and command.startswith((b"COMMIT", b"ROLLBACK")):
            self.note(Effect.END, command.decode("latin1"))
            self.commits_sent += command.startswith(b"COMMIT")
            if command == b"COMMIT" and self._pgconn.transaction_status == ABORTED:
                raise aborted_transaction()  # the server would roll back without a word

    def end_lease(self) -> None:
        """Put what was prepared for one borrower out of the next one's reach."""
        self._lease += 1
        if self.plans is not None and not self._is_changed:
            self.plans.end_lease()
        if self._ran_ddl:  # which may have been rolled back
            self._ran_ddl = False
            self.expire()

    def reset(self) -> bool:
        """Return to the baseline, and say whether the reset must include DISCARD PLANS."""
        assert self.plans is not None
        self._is_changed = False
        self._note_reports(self.plans)
        return self.plans.reset()


def _texts(query: private.Query) -> list[str]:
    return [bytes(text).decode("latin1") for text in (query.query, *(query.params or ())) if text]


def _has_untyped_fraction(query: private.Query) -> bool:
    values = zip(query.types, query.params or (), strict=False)
    return any(not oid and value and _may_be_rounded(value) for oid, value in values)
