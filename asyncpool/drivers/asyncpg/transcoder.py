"""asyncpg's own encoding and decoding, apart from any connection.

A connection's protocol object handles one request at a time, and its codecs cannot be called in
any other way. So each read in a batch has a spare protocol object, which is given the connection's
prepared statement. It never sees a socket or a loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from asyncpool.base.batch import Rows
from asyncpool.drivers.asyncpg import private
from asyncpool.drivers.asyncpg.messages import SYNC, frame

_READY = frame(b"Z", b"I")
_LOGGED_IN = frame(b"R", bytes(4)) + _READY


class Transcoder:
    """Call `encode`, then `decode`, and so on. If `decode` is skipped, it cannot be used again.

    To its protocol object it is the transport, the loop, and each future.
    """

    __slots__ = ("_protocol", "_written", "_rows")

    def __init__(self) -> None:
        self._written: Any = None
        self._rows: Rows = None
        self._protocol = private.spare_protocol(self)
        self._protocol.connection_made(self)
        self._protocol.data_received(_LOGGED_IN)

    def encode(self, statement: private.Statement, args: Sequence[Any], limit: int) -> memoryview:
        """The Bind and Execute messages. Raises if an argument does not suit its codec."""
        request = self._protocol.bind_execute(statement, args, "", limit, False, private.NO_TIMEOUT)
        next(request.__await__(), None)  # this runs it to its end, as it never has to wait
        written, self._written = self._written, None
        return written[: -len(SYNC)]  # type: ignore[no-any-return]

    def decode(self, reply: memoryview) -> Rows:
        """The rows in the reply to those messages, or None if a codec has failed."""
        self._protocol.data_received(b"".join((reply, _READY)))
        rows, self._rows = self._rows, None
        return rows

    # As a transport.

    def get_extra_info(self, name: str) -> None:
        return None

    def write(self, data: memoryview) -> None:
        self._written = data

    # As a loop.

    def create_future(self) -> Transcoder:
        return self

    # As a future.

    def __await__(self) -> Iterator[None]:
        return iter(())

    def add_done_callback(self, callback: object) -> None:
        pass

    def done(self) -> bool:
        return False

    cancelled = done

    def set_result(self, rows: Rows) -> None:
        self._rows = rows

    def set_exception(self, error: BaseException) -> None:
        self._rows = None
