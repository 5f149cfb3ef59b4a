"""How a SQLAlchemy connection ends when it is a borrowed one, whichever the driver."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from sqlalchemy.util import await_

from asyncpool.errors import ConnectionReleased


class Borrowed:
    """A mixin for SQLAlchemy's connection adapters. No way out waits, so none can be cancelled."""

    lease: Any

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._loop = asyncio.get_running_loop()

    def close(self) -> None:
        """Give the connection back."""
        self.lease.release()

    def terminate(self) -> None:
        """Give the connection back to be closed."""
        self.evict()
        # As after an error in a block: whoever invalidates knows that the transaction is lost.
        await_(self.lease.__aexit__(Exception, None, None))

    def evict(self) -> None:
        """Have the connection closed when it is given back."""
        with contextlib.suppress(ConnectionReleased):
            self.lease.discard()

    def abandon(self) -> None:
        """`close` for the garbage collector, which may run in any thread, at any line."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.close)
