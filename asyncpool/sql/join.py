"""`Pool.transaction(join=True)`."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Awaitable
from types import TracebackType
from typing import Any

from asyncpool.base.connector import Conn
from asyncpool.base.errors import ConfigError, PoolError, UncommittedWork
from asyncpool.sql.transaction import Transaction, rolled_back


class JoiningTransaction(Transaction[Conn]):
    """A savepoint in the task's transaction if it has one, and otherwise a plain transaction."""

    __slots__ = ("_outer", "_depth", "_name", "_task")

    def find_outer(self) -> Transaction[Conn] | None:
        """The innermost transaction that the current task has open on the pool."""
        task = asyncio.current_task()
        return next((each for each, tasks in reversed(self._open.items()) if task in tasks), None)

    async def __aenter__(self) -> Conn:
        if self.lease.task is not None:
            raise PoolError("each transaction() gives one lease; call it again for another")
        self._outer = outer = self.find_outer()
        if outer is None:
            return await super().__aenter__()
        self._require_same_options(outer)
        self.lease.task = self._task = asyncio.current_task()
        self._depth = outer.savepoints + 1
        # MySQL would replace a savepoint of the same name, not nest the two.
        self._name = f"asyncpool_join_{self._depth + outer.stray_savepoints}"
        try:
            await self._run(outer, "SAVEPOINT")
        except BaseException:
            outer.stray_savepoints += 1
            raise
        outer.savepoints += 1
        return outer.handle

    def _require_same_options(self, outer: Transaction[Conn]) -> None:
        """An option that is left out is the outer transaction's to choose."""
        in_force = {name: str(value) for name, value in (outer.settings or {}).items()}
        differs = {
            "readonly": self.readonly not in (None, bool(outer.readonly)),
            "deferrable": self.deferrable not in (None, bool(outer.deferrable)),
            "isolation": self.isolation not in (None, outer.isolation),
            "settings": any(in_force.get(k) != str(v) for k, v in (self.settings or {}).items()),
        }
        for option in filter(differs.get, differs):
            raise ConfigError(
                f"the block at {self.lease.borrowed_at} cannot join the transaction begun at "
                f"{outer.lease.borrowed_at}, as they differ in `{option}`. Give that option to "
                "the outer one, or leave it out here"
            )

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        outer = self._outer
        if outer is None:
            return await super().__aexit__(kind, error, traceback)
        is_innermost = outer.savepoints == self._depth
        outer.savepoints -= 1
        # An unfinished generator is closed later, while its task may be using the connection.
        if not is_innermost or (kind is GeneratorExit and not self._is_in_own_task()):
            self._abandon(outer, "was left out of order")
        if outer.lease.conn is None:
            if kind is None:
                raise rolled_back(outer.lease)
        elif kind is None:
            await self._release(outer)
        else:
            await self._roll_back(outer, kind)

    def _is_in_own_task(self) -> bool:
        return asyncio._get_running_loop() is not None and asyncio.current_task() is self._task

    async def _release(self, outer: Transaction[Conn]) -> None:
        try:
            await self._run(outer, "RELEASE SAVEPOINT")
        except BaseException as error:
            await self._roll_back(outer, type(error))
            if outer.lease.conn is None or not isinstance(error, Exception):
                raise
            raise UncommittedWork(
                f"the joined block at {self.lease.borrowed_at} was rolled back: a statement in it "
                "failed, and the error was caught. Catch it outside that block"
            ) from error

    async def _roll_back(self, outer: Transaction[Conn], kind: type[BaseException]) -> None:
        """Undo the block, or else the whole transaction, which must not commit half of it."""
        # The timeout that cancelled this task has been spent, and will not end the rollback.
        is_cancelled = issubclass(kind, asyncio.CancelledError)
        limit = outer.connector.config.cleanup_timeout if is_cancelled else None
        try:
            with _shielded_from_anyio() if is_cancelled else contextlib.nullcontext():
                async with asyncio.timeout(limit):
                    await self._run(outer, "ROLLBACK TO SAVEPOINT")
                    await self._run(outer, "RELEASE SAVEPOINT")
        except BaseException as failure:
            self._abandon(outer, "failed, and could not be undone alone")
            if not isinstance(failure, Exception):  # otherwise the block's own error matters more
                raise

    def _abandon(self, outer: Transaction[Conn], what_happened: str) -> None:
        if outer in self._open:
            outer.lease.abandon(f"the joined block at {self.lease.borrowed_at} {what_happened}")

    def _run(self, outer: Transaction[Conn], command: str) -> Awaitable[None]:
        return outer.lease.call(outer.connector.execute_in_transaction, f"{command} {self._name}")


def _shielded_from_anyio() -> contextlib.AbstractContextManager[Any]:
    """anyio cancels every await in a cancelled scope. If it is not imported, there is none."""
    anyio = sys.modules.get("anyio")
    return contextlib.nullcontext() if anyio is None else anyio.CancelScope(shield=True)
