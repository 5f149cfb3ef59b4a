"""The reset and BEGIN without a round trip: they travel just ahead of the next statement.

They are a *prefix*, sent in libpq's pipeline mode with no Sync before the statement. That is safe
for the reasons that `drivers/asyncpg/pipeline.py` gives: after an error the server skips the
statement, which is then sent again behind a reset that is awaited. What is particular here:

- Only `cursor.execute` takes the prefix along. Any other exchange has it sent first, alone.
- A reset is due until it is known to have worked, so whatever goes wrong, nothing overtakes it.
- psycopg reads and writes values by the settings that the server reports, and shows them in
  `conn.info`. So a reset that would change one of those is not deferred.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from asyncpool.drivers.postgres.flush import FlushTimer
from asyncpool.drivers.postgres.plans import Effect
from asyncpool.drivers.psycopg import private
from asyncpool.drivers.psycopg.private import WAIT_TO_READ, generators
from asyncpool.drivers.psycopg.waiter import FAILED, IDLE, pass_notifications_on

if TYPE_CHECKING:
    from asyncpool.drivers.psycopg.session import Session

#: SQL, and its parameters as text.
Statement = tuple[bytes, Sequence[bytes] | None]

BEGIN: Statement = (b"BEGIN", None)

_DONE = int(pq.ExecStatus.COMMAND_OK)
_SYNC = int(pq.ExecStatus.PIPELINE_SYNC)
# The rest, such as the time zone, are watched by `Plans`, and its DISCARD PLANS is awaited.
_REPORTED = b"""application_name client_encoding default_transaction_read_only is_superuser
    scram_iterations search_path session_authorization""".split()
# Each leaves an error in the server's log, so after these the session's resets are awaited.
_MOST_FAILURES = 3


class Prefix:
    """What one connection has yet to send, ahead of whatever it does next."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._pgconn = session.pgconn
        self._timer = FlushTimer(self.flush)
        self._reported: list[bytes] = []
        self._baseline_reports: list[bytes | None] = []
        self._failures = 0
        #: Whether anything more may be deferred on this connection.
        self.is_allowed = False
        self.is_reset_due = False
        #: A BEGIN, and what belongs with it.
        self.opening: Sequence[Statement] = ()
        #: To follow the statement that takes the prefix along. It is emptied if that happens.
        self.closing: Sequence[Statement] = ()
        #: The exchange of the latest `cursor.execute`.
        self.carrier: Any = None

    def allow(self) -> None:
        """Begin to defer. The session is at its baseline."""
        self.is_allowed = True
        self._reported = [n for n in _REPORTED if self._pgconn.parameter_status(n) is not None]
        self.note_baseline()
        self._pass_notification_on = self._pgconn.notify_handler
        self._pgconn.notify_handler = self._on_notification

    def note_baseline(self) -> None:
        """Say that the session has just been reset. The server's configuration may have changed."""
        self._baseline_reports = [*map(self._pgconn.parameter_status, self._reported)]

    def _on_notification(self, note: pq.PGnotify) -> None:
        if self.is_reset_due:  # so it may be for the last borrower
            session = self._session
            if note.relname.decode(session.conn.info.encoding) not in session.baseline.channels:
                return
        if self._pass_notification_on is not None:
            self._pass_notification_on(note)

    @property
    def is_pending(self) -> bool:
        return self.is_reset_due or bool(self.opening)

    def can_defer_reset(self) -> bool:
        reports = [*map(self._pgconn.parameter_status, self._reported)]
        return reports == self._baseline_reports and self._failures < _MOST_FAILURES

    def defer_reset(self) -> None:
        """Reset the session before it does anything else. It must be idle."""
        self._timer.start(postpone=not self.is_reset_due)
        self.is_reset_due = True

    def flush(self) -> None:
        """Send a reset that is due, alone, unless it is on its way."""
        waiter, pgconn = self._session.waiter, self._pgconn
        if self.is_reset_due and waiter.is_free and pgconn.transaction_status == IDLE:
            waiter.start(self._reset())

    def stop_timer(self) -> None:
        self._timer.cancel()

    def holds_up(self, gen: PQGen[Any]) -> bool:
        """Whether `catch_up` must come before `gen`, which would not call on the prefix itself."""
        if not (self.is_reset_due or self.opening):
            return False
        if self._pgconn.transaction_status != IDLE:
            return True
        return gen is not self.carrier and (bool(self.opening) or not private.only_begins(gen))

    def takes(self, command: object) -> bool:
        """Whether a command of psycopg's own is a BEGIN that goes in the prefix."""
        if not (isinstance(command, bytes) and command.startswith(b"BEGIN")):
            return False
        return self.is_pending or (
            self.is_allowed and self._is_executing and not self._pgconn.pipeline_status
        )

    def begin(self, command: bytes) -> PQGen[None]:
        """Send a command that it `takes`, or leave it for the statement that is about to follow."""
        self.opening = self.opening or ((command, None),)
        if not self._is_executing:
            yield from self.catch_up()

    @property
    def _is_executing(self) -> bool:
        return self.carrier is not None and self.carrier.gi_running

    def catch_up(self) -> PQGen[None]:
        """Send whatever is pending, and wait for the answer."""
        while self.is_pending:
            yield from self.send(None) if self.opening else self._reset()

    def make_way(self) -> PQGen[None]:
        """`catch_up`, for a cursor that is then to send its statement in the usual way."""
        yield from self.catch_up()
        if self._session.waiter.background is not None:
            raise psycopg.errors.QueryCanceled("the statement was cancelled before it was sent")

    def send(self, statement: Callable[[], None] | None) -> PQGen[list[PGresult] | None]:
        """Run the prefix, and what `statement` sends. Returns None if that has not been run."""
        session, pgconn, opening = self._session, self._pgconn, self.opening
        if self.is_reset_due and pgconn.transaction_status != IDLE:  # it has failed halfway
            yield from self._reset()
        pgconn.enter_pipeline_mode()
        resets = session.reset.queue() if self.is_reset_due else 0
        for sql, values in opening:
            pgconn.send_query_params(sql, values)
        try:
            if statement is not None:
                statement()
        except Exception:  # libpq has refused it, and will again when it is sent alone
            statement = None
        closing = () if statement is None else self.closing
        for sql, values in closing:
            pgconn.send_query_params(sql, values)
        pgconn.pipeline_sync()
        results = yield from self._results(resets)
        if self.is_reset_due:
            self._failures += 1
            yield from self._reset()
            session.statements.note(Effect.NONE)  # again, as `always_checks` may be new
            return None
        self.opening, first = (), resets + len(opening)
        for result in results[resets:first]:
            if result.status == FAILED:
                # A cancel can hit a BEGIN. What follows must not then run outside a transaction.
                if pgconn.transaction_status == IDLE and BEGIN in opening:
                    self.opening = opening
                raise self._error(result)
        if closing:
            self.closing = ()
            failures = (result for result in results[first:] if result.status == FAILED)
            return [next(failures, results[first])]
        return None if statement is None else results[first:]

    def _results(self, resets: int) -> PQGen[list[PGresult]]:
        """Read up to the Sync, which may bring an error of its own, as a commit can fail."""
        pgconn = self._pgconn
        is_busy, get_result = pgconn.is_busy, pgconn.get_result
        results: list[PGresult] = []
        try:
            if pgconn.flush():
                yield from generators.send(pgconn)
            while True:
                while is_busy():
                    yield WAIT_TO_READ
                    pgconn.consume_input()
                if (result := get_result()) is None:
                    raise psycopg.OperationalError("the connection is lost")
                resets -= 1
                if resets <= 0:
                    status = result.status
                    if status == _SYNC:
                        break
                    if resets == 0 and status == _DONE:  # its COMMIT
                        pass_notifications_on(pgconn)  # while it is known that they came before
                        self.is_reset_due = False
                results.append(result)
                get_result()  # the None that follows each statement
        except psycopg.OperationalError:
            for result in results:
                if result.status == FAILED:  # the server has said why it ended the session
                    raise self._error(result) from None
            raise
        pgconn.exit_pipeline_mode()
        pass_notifications_on(pgconn)
        return results

    def _reset(self) -> PQGen[None]:
        first = "" if self._pgconn.transaction_status == IDLE else "ROLLBACK; "
        try:
            yield from self._session.reset.run(first)
        except psycopg.Error:
            self._failures = _MOST_FAILURES  # so the pool tries at the release, and may close it
            raise
        self.is_reset_due = False

    def _error(self, result: PGresult) -> psycopg.Error:
        return private.error_from(result, self._session.conn.info.encoding)
