"""Noticing that the work of `Pool.run_transaction` has committed, so that it is not repeated."""

import re

from asyncpool.drivers.asyncmy import private
from asyncpool.drivers.asyncmy.session import IN_TRANSACTION, Session

# The server's status tells the rest, but not of a statement whose answer is lost, or which begins
# the next transaction as well.
_find_commit = re.compile(
    r"(?:^|;|\*/)\s*(?:commit|(?P<begin>begin|start)|(?:create|drop)(?!\s+temporary)|alter|rename"
    r"|truncate|grant|revoke|lock)\b",
    re.IGNORECASE,
).search
_is_rollback = re.compile(r"\s*rollback[\s;]*", re.IGNORECASE).fullmatch


class CommitWatch:
    """Looks at each command of an open transaction. On MySQL, many statements imply a COMMIT."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._has_work = self._has_committed = False
        self._stop = private.watch_sql(session.conn, self._before_send)

    def end(self) -> bool:
        self._stop()
        self._check_status()
        return self._has_committed

    def _before_send(self, sql: str) -> None:
        if self._session.is_checking_transaction:
            return
        self._check_status()
        if (found := _find_commit(sql)) and (self._has_work or not found["begin"]):
            self._has_committed = True
        self._has_work = not _is_rollback(sql)

    def _check_status(self) -> None:
        session = self._session
        # After an error, it is a rollback that has ended the transaction.
        if self._has_work and not session.status_is_stale:
            self._has_committed |= not session.conn.server_status & IN_TRANSACTION
