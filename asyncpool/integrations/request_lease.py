"""The one lease that a web request has on a pool, whichever framework serves it."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any, Generic, cast

from asyncpool import ConfigError, Lease, Pool, SqlConnector, Transaction, UncommittedWork
from asyncpool.base.connector import Conn

#: A response with this status or a higher one tells the client that its request failed.
FIRST_ERROR_STATUS = 400


@dataclass(frozen=True, slots=True)
class Mode:
    """The options of a request's transaction."""

    readonly: bool
    isolation: str | None
    settings: Any  # a mapping, None, or the framework's way to get one later

    @classmethod
    def of(cls, readonly: bool, isolation: str | None, settings: object) -> Mode:
        if isolation is not None:
            isolation = "_".join(str(isolation).lower().replace("-", " ").split())
        return cls(bool(readonly), isolation, settings)

    def joined(self, other: Mode, label: object) -> Mode:
        """The mode that satisfies both. An option that one leaves out is the other's to choose."""
        for option in ("readonly", "isolation", "settings"):
            mine, theirs = getattr(self, option), getattr(other, option)
            if mine is not None and theirs is not None and mine != theirs:
                raise ConfigError(
                    f"{label} asks for transactions that differ in `{option}`, but a request has "
                    "one transaction on each pool. Make them agree, or ask for connection(), "
                    "which joins any transaction"
                )
        settings = other.settings if self.settings is None else self.settings
        return Mode(self.readonly, self.isolation or other.isolation, settings)


class RequestLease(Generic[Conn]):
    """Borrowed when first asked for, and ended before the response starts."""

    __slots__ = ("conn", "mode", "_pool", "_lease", "_block")

    conn: Conn
    #: None until the transaction has begun.
    mode: Mode | None
    _lease: Lease[Conn]
    _block: Lease[Conn] | Transaction[Conn]

    def __init__(
        self,
        pool: Pool[Conn],
        label: object,
        advice: str,
        mode: Mode | None = None,
        *,
        writes_later: bool = False,
    ) -> None:
        """With `writes_later`, take the write turn now for a transaction that `begin` starts."""
        self._pool = pool
        self.mode = mode
        if mode is not None:
            self._block = transaction = pool.transaction(
                readonly=mode.readonly,
                isolation=mode.isolation,
                settings=mode.settings,
                label=label,
            )
            self._lease = transaction.lease
        elif writes_later:
            self._block = self._lease = pool.transaction(label=label).lease
        else:
            self._block = self._lease = pool.acquire(label=label)
        self._lease.advice = advice

    async def borrow(self, caller: FrameType | None = None) -> Conn:
        if caller is not None:
            self._lease.borrowed_by(caller)
        self.conn = conn = await self._block.__aenter__()
        return conn

    async def begin(self, mode: Mode) -> None:
        """Start the transaction on a connection that the request has been using without one."""
        lease, connector = self._lease, cast("SqlConnector[Conn]", self._pool.connector)
        checked = self._pool.transaction(isolation=mode.isolation, settings=mode.settings)

        async def begin(conn: Conn, settings: Mapping[str, Any] | None) -> None:
            if connector.in_transaction(conn):
                raise UncommittedWork(
                    f"{lease.label} has left a transaction of its own open on the request's "
                    "connection. Commit it before the request's transaction begins"
                )
            checked.lease, self._block, self.mode = lease, checked, mode
            try:
                await connector.begin(conn, mode.readonly, mode.isolation, settings)
            except BaseException:
                lease.release()  # or the request could carry on, outside any transaction
                raise

        await lease.call(begin, mode.settings)

    def end(self, succeeded: bool) -> Awaitable[None]:
        """Commit, or roll back if the request failed, and release."""
        return self._block.__aexit__(None if succeeded else Exception, None, None)

    async def fail(
        self, kind: type[BaseException], error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Roll back and release. This never waits, so a cancelled request can do it."""
        await self._block.__aexit__(kind, error, trace)
