"""`Pool.run_transaction`."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping
from types import FrameType
from typing import Any, Generic, TypedDict

from asyncpool.base.clock import after
from asyncpool.base.config import POOL_DEFAULT, Seconds
from asyncpool.base.connector import Conn
from asyncpool.base.errors import ConfigError, UncommittedWork
from asyncpool.base.parsing import parse_seconds
from asyncpool.core.lease import Result
from asyncpool.core.state import ask
from asyncpool.drivers.conflicts import is_conflict
from asyncpool.drivers.postgres.replication import needs_primary
from asyncpool.sql.join import JoiningTransaction
from asyncpool.sql.transaction import Transaction

_RETRY_FOR = 10.0
# Each pause is a random part of a limit that doubles between these two.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.01, 0.5


class TransactionOptions(TypedDict, total=False):
    """The keywords of `Pool.transaction`."""

    readonly: bool | None
    isolation: str | None
    deferrable: bool | None
    settings: Mapping[str, Any] | None
    join: bool
    max_lag: Seconds
    timeout: Seconds
    label: object


async def run_with_retries(
    new_transaction: Callable[[], Transaction[Conn]],
    work: Callable[[Conn], Awaitable[Result]],
    retry_for: Seconds,
    caller: FrameType,
) -> Result:
    if not callable(work):
        raise ConfigError(
            "run_transaction takes an async function that is given a connection, as in "
            f"run_transaction(work); got a {type(work).__name__}"
        )
    transaction = new_transaction()
    if retry_for is POOL_DEFAULT:
        retry_for = min(transaction.lease.timeout or _RETRY_FOR, _RETRY_FOR)
    now = asyncio.get_running_loop().time
    deadline, backoff = after(now(), parse_seconds("retry_for", retry_for)), _FIRST_BACKOFF
    if isinstance(transaction, JoiningTransaction) and transaction.find_outer():
        deadline = now()  # only the whole transaction can be repeated
    is_for_primary = False
    while True:
        transaction.lease.borrowed_by(caller)
        if is_for_primary:
            transaction.avoid_replicas()
        attempt = _Attempt(transaction)
        try:
            return await attempt.run(work)
        except Exception as error:
            pause = random.uniform(0, backoff)
            if transaction.is_on_replica and (needs_primary(error) or is_conflict(error)):
                is_for_primary = True
            if not attempt.can_be_repeated(error) or now() + pause >= deadline:
                raise
        await asyncio.sleep(pause)
        transaction, backoff = new_transaction(), min(2 * backoff, _LONGEST_BACKOFF)


class _Attempt(Generic[Conn]):
    """One run of the work, and what is known of its outcome."""

    def __init__(self, transaction: Transaction[Conn]) -> None:
        self._transaction = transaction
        self._is_lost = False  # the connection was found closed just before COMMIT
        self._is_commit_sent = False
        self._work_has_committed = False

    async def run(self, work: Callable[[Conn], Awaitable[Result]]) -> Result:
        async with self._transaction as handle:
            lease, connector = self._transaction.lease, self._transaction.connector
            conn = lease.conn
            if conn is None:  # it has joined another
                return await work(handle)
            end_watch = connector.watch_commits(conn)
            try:
                result = await work(handle)
            finally:
                self._work_has_committed = end_watch()
            if lease.conn is not None and not self._work_has_committed:
                self._is_lost = lease.is_broken or ask(connector.is_closed, conn)
                if self._is_lost:
                    lease.evict()
                    raise UncommittedWork("the connection was lost before COMMIT was sent")
            self._is_commit_sent = lease.conn is not None
        return result

    def can_be_repeated(self, error: Exception) -> bool:
        """Tell whether nothing was committed, and another attempt may fare better."""
        if self._work_has_committed:
            return False
        if self._transaction.is_on_replica and needs_primary(error):
            return True
        is_lost = self._is_lost or self._transaction.lease.is_broken
        # A conflict that answers a COMMIT is the server's word that it rolled back.
        return is_conflict(error) or (is_lost and not self._is_commit_sent)
