"""The way back to a session's baseline, as exchanges in the form that psycopg's own have."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from asyncpool.drivers.postgres.baseline import BEGIN_RESET, GUARD_MESSAGE
from asyncpool.drivers.postgres.plans import DISCARD_PLANS, HAS_TEMP, Plans
from asyncpool.drivers.psycopg import private
from asyncpool.drivers.psycopg.waiter import FAILED, IDLE

if TYPE_CHECKING:
    from asyncpool.drivers.psycopg.session import Session

# A message is one transaction. If read-only, it would wait when left serializable and deferrable.
_PLAIN_ISOLATION = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
# Planning the check that opens a reset is half of its work, so it is prepared when others are.
_CHECK_NAME = b"asyncpool_check"
_PREPARED = "pg_catalog.pg_prepared_statement()"


class Reset:
    """One session's reset, in two forms: `run` mends all that it finds, and `queue` fails."""

    def __init__(self, session: Session, plans: Plans, *, unlock: bool) -> None:
        self._session = session
        self._pgconn = session.pgconn
        self._plans = plans
        self._cached = session.statements.names
        self._own = session.statements.own_names
        calls = tuple(session.baseline.unlock_calls if unlock else ())
        statements = tuple(session.baseline.reset_statements(unlock=False))
        self._sql = "; ".join(statements)
        self._check_sql = _check(plans.missed_query, calls)
        self._guarded = _guarded(plans.missed_query, calls, statements)
        self._last_prepared: tuple[bytes | None, int] | None = None  # as of the last comparison
        #: Whether the next `run` must discard the server's plans.
        self.discards = False

    def queue(self) -> int:
        """Put the reset in libpq's pipeline, and return how many results it will have."""
        pgconn, own, statements = self._pgconn, self._own, self._guarded
        count = len(statements)
        send, each = pgconn.send_query_prepared, iter(statements)
        if own.issuperset(statements):
            send(next(each), None)
        else:
            pgconn.send_query_params(statements[next(each)], None)  # preparing takes the snapshot
            if self._cached:
                for name in statements.keys() - own:
                    pgconn.send_prepare(name, statements[name])
                    own.add(name)  # if this fails, `run` follows and finds out
                    count += 1
            else:
                send, each = pgconn.send_query_params, map(statements.__getitem__, each)
        send(next(each), [b"%d" % (len(self._cached) + len(own))])
        for statement in each:
            send(statement, None)
        return count

    def run(self, first: str = "") -> PQGen[list[PGresult]]:
        """Reset in one round trip, as a rule.

        The statements in `first` go ahead in the same message, and so do their results.
        """
        session, pgconn, discards = self._session, self._pgconn, self.discards
        session.statements.to_drop.clear()  # they go below, and a second DEALLOCATE would fail
        if pgconn.parameter_status(b"default_transaction_read_only") != b"off":
            first += _PLAIN_ISOLATION
        check = f"EXECUTE {_CHECK_NAME.decode()}" if _CHECK_NAME in self._own else self._check_sql
        sql = f"{first}{check}; {self._sql}; {DISCARD_PLANS if discards else ''}"
        pgconn.send_query(sql.encode())
        results: list[PGresult] = yield from private.generators.execute(pgconn)
        if results[-1].status != FAILED:
            found = results[first.count(";")]
        elif pgconn.transaction_status == IDLE:  # the check has gone, or the borrower set a timeout
            again = f"{_PLAIN_ISOLATION}{self._sql}; {DISCARD_PLANS}; {self._check_sql}"
            found = (yield from session.run_steps(again))[-1]
            self._last_prepared = None
        else:
            raise private.error_from(results[-1], session.conn.info.encoding)
        # A changed setting is no news after a SET, for which the plans have been discarded.
        if (missed := found.get_value(0, 1)) and (missed == HAS_TEMP.encode() or not discards):
            self._plans.always_checks = True
            if not discards:
                yield from session.run_steps(DISCARD_PLANS)
        prepared = found.get_value(0, 0)
        if (prepared, len(self._cached) + len(self._own)) != self._last_prepared:
            yield from self._restore_prepared(prepared)
        self.discards &= not discards
        return results

    def _restore_prepared(self, prepared: bytes | None) -> PQGen[None]:
        """Drop the statements that a borrower prepared by name, and forget those it dropped."""
        session, cached, own = self._session, self._cached, self._own
        present = set((prepared or b"").split())
        self._last_prepared = None
        own.clear()
        own.update(present.intersection((_CHECK_NAME, *self._guarded)))
        if present - own != set(cached.values()) or session.baseline.prepared:
            for key in [key for key, name in cached.items() if name not in present]:
                del cached[key]
            ours = {name.decode() for name in (*cached.values(), *own)}
            fetch: Any = types.coroutine(session.fetch_steps)
            yield from session.drop_prepared(lambda name: name not in ours, fetch).__await__()
        elif _CHECK_NAME in own or not cached:
            self._last_prepared = (prepared, len(cached) + len(own))
        if cached and _CHECK_NAME not in own:
            self._pgconn.send_prepare(_CHECK_NAME, self._check_sql.encode())
            if (yield from private.generators.execute(self._pgconn))[0].status != FAILED:
                own.add(_CHECK_NAME)


@functools.lru_cache(maxsize=8)
def _check(missed_query: str, calls: Sequence[str]) -> str:
    """Gives the prepared statements, with * for any made in SQL, and what `Plans` has missed."""
    names = "pg_catalog.string_agg(CASE WHEN from_sql THEN '*' ELSE name END, ' ')"
    return f"SELECT {', '.join((names, f'({missed_query})', *calls))} FROM {_PREPARED}"


@functools.lru_cache(maxsize=8)
def _guarded(missed_query: str, calls: Sequence[str], rest: Sequence[str]) -> dict[bytes, bytes]:
    """By name. The second fails if the check would find anything, given how many are prepared."""
    drift = (
        f"SELECT 'a function ran PREPARE or DEALLOCATE' FROM {_PREPARED} "
        "HAVING pg_catalog.count(*) <> $1 OR pg_catalog.bool_or(from_sql)"
    )
    failure = f"'{GUARD_MESSAGE}' || COALESCE(({missed_query}), ({drift}))"
    never = [f"{call} IS NULL" for call in calls]
    never.append(f"pg_catalog.current_setting({failure}) IS NOT NULL")
    rest = [sql for sql in rest if sql != "DISCARD TEMP"]  # the guard has found no such schema
    statements = (BEGIN_RESET, f"SELECT WHERE {' OR '.join(never)}", *rest, "COMMIT")
    return {b"asyncpool_%d" % n: sql.encode() for n, sql in enumerate(statements)}
