"""The part of a `StallProbe` that only needs the connection's socket."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import select
import socket
import struct
import sys
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any

from asyncpool.base.stalls import Conn, StallProbe
from asyncpool.drivers.sockets import has_input

WAITS_FOR_CLIENT = "on another connection it says that it is waiting for this one"
SESSION_HAS_ENDED = "on another connection it says that the session has ended"

_NO_ANSWER = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH)
# tcpi_bytes_acked and tcpi_bytes_received, in Linux's struct tcp_info.
_TCP_COUNTERS = struct.Struct("120xQQ")


class SocketProbe(StallProbe[Conn]):
    """Adds what the kernel knows to what the driver does, as TLS and buffers lie between them."""

    _first_message = b""  # what a client sends before the server speaks

    @abstractmethod
    def _fileno(self, conn: Conn) -> int | None:
        """None once the connection is closed, when its number may be another's."""

    @abstractmethod
    def _waiting(self, conn: Conn) -> object:
        """None unless the driver waits for the server, and else a value that each read changes."""

    def progress(self, conn: Conn) -> object:
        fileno = self._fileno(conn)
        if fileno is None or (waiting := self._waiting(conn)) is None or has_input(fileno):
            return None
        counters = _tcp_counters(fileno)
        if counters is None and is_full(fileno):
            return None  # there is no telling whether a long message is still going out
        return waiting, counters

    def bytes_received(self, conn: Conn) -> int:
        fileno = self._fileno(conn)
        counters = None if fileno is None else _tcp_counters(fileno)
        return 0 if counters is None else counters[1]

    def address(self, conn: Conn) -> Hashable:
        if (fileno := self._fileno(conn)) is not None:
            with contextlib.suppress(OSError), _borrowed(fileno) as sock:
                peer: Hashable = sock.getpeername()
                return peer[:2] if isinstance(peer, tuple) else peer
        return None

    async def greets(self, address: Any) -> bool:
        if isinstance(address, tuple):
            reader, writer = await asyncio.open_connection(*address)
        else:
            reader, writer = await asyncio.open_unix_connection(address)
        try:
            writer.write(self._first_message)
            return bool(await reader.read(1))
        finally:
            writer.transport.abort()

    def is_unanswered(self, error: BaseException) -> bool:
        # Drivers wrap the system's error, and libpq keeps only its text.
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, TimeoutError) or getattr(cause, "errno", None) in _NO_ANSWER:
                return True
            cause = cause.__cause__ or cause.__context__
        return any(os.strerror(code) in str(error) for code in _NO_ANSWER)


def is_full(fileno: int) -> bool:
    """Tell whether a socket has no room for more output."""
    if sys.platform == "win32":
        return not select.select([], [fileno], [], 0)[1]
    poller = select.poll()
    poller.register(fileno, select.POLLOUT)
    return not poller.poll(0)


def _tcp_counters(fileno: int) -> tuple[int, int] | None:
    """The bytes that the peer has acknowledged, and those received. Only Linux tells, for TCP."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error), _borrowed(fileno) as sock:
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_COUNTERS.size)
            return _TCP_COUNTERS.unpack(info)
    return None


@contextlib.contextmanager
def _borrowed(fileno: int) -> Iterator[socket.socket]:
    sock = socket.socket(fileno=fileno)
    try:
        yield sock
    finally:
        sock.detach()
