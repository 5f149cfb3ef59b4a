"""One pool's reads."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any, cast

from asyncpool.base.clock import after
from asyncpool.base.connector import SqlConnector
from asyncpool.core.engine import Engine
from asyncpool.core.lease import Lease
from asyncpool.sql.reader import Read, ReadLost


class Reads:
    """Runs reads on the connections of one pool."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._state = engine.state
        self._connector = cast("SqlConnector[Any]", engine.state.connector)

    def now(self) -> float:
        return self._state.clock.now()

    def attempt(self, read: Read) -> Awaitable[Any]:
        if read.deadline is None:
            self._engine.require_open()
            read.deadline = after(self.now(), self._state.config.acquire_timeout)
        return self._on_lease(read)

    async def _on_lease(self, read: Read) -> Any:
        timeout = read.time_left(self.now())
        lease: Lease[Any] = Lease.new(self._engine.lender, timeout, None, read.caller)
        await lease.__aenter__()
        try:
            return await lease.call(
                self._connector.read, read.method, read.sql, read.args, read.settings
            )
        except Exception as error:
            if lease.is_broken:
                raise ReadLost(error) from None
            raise
        finally:
            lease.end()
