"""What every network driver needs of its socket."""

import asyncio
import contextlib
import select
import socket
import sys
from collections.abc import AsyncIterator
from typing import Protocol


class Socket(Protocol):
    """A socket, or the stand-in that an asyncio or uvloop transport gives out."""

    @property
    def family(self) -> int:
        """The address family."""

    def setsockopt(self, level: int, option: int, value: int, /) -> None:
        """Set an option."""


def enable_keepalive(
    sock: Socket,
    *,
    idle: int = 30,
    interval: int = 10,
    count: int = 6,
    user_timeout: float | None = None,
) -> None:
    """Have the kernel fail a TCP connection whose peer has vanished; by default after 90 s.

    It probes after `idle` seconds of silence, `count` times, `interval` seconds apart. No probe
    is sent while data is unacknowledged, so `user_timeout` bounds that case, by default to the
    same total. Zero leaves a value to the system. Other kinds of socket are left alone.
    """
    if sock.family not in (socket.AF_INET, socket.AF_INET6):
        return
    if user_timeout is None:
        # On Linux this timeout overrules the count, so it cannot be derived from unknown values.
        user_timeout = idle + interval * count if idle and interval and count else 0
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE", idle),
        ("TCP_KEEPINTVL", interval),
        ("TCP_KEEPCNT", count),
        ("TCP_USER_TIMEOUT", min(round(user_timeout * 1000), 2**31 - 1)),
    ):
        if value and hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@contextlib.asynccontextmanager
async def wait_for_hang_up(fileno: int) -> AsyncIterator[None]:
    """After a block that closes a socket, wait until the peer has closed its end too.

    PostgreSQL does that last, so by then the connection no longer counts against its limits.
    """
    with socket.socket(fileno=socket.dup(fileno)) as sock:
        yield
        with contextlib.suppress(OSError):
            sock.setblocking(False)
            sock.shutdown(socket.SHUT_WR)
            while await asyncio.get_running_loop().sock_recv(sock, 65536):
                pass


def has_input(fileno: int) -> bool:
    """Tell, without blocking or reading, whether a socket is readable, hung up or closed."""
    if fileno < 0:
        return True
    if sys.platform == "win32":
        return any(select.select([fileno], [], [fileno], 0))
    # Not select(), which fails on descriptors from 1024 up.
    poller = select.poll()
    poller.register(fileno, select.POLLIN)
    return bool(poller.poll(0))


def has_hung_up(fileno: int) -> bool:
    """Tell whether the peer has closed a socket, even behind unread input. Only Linux can."""
    if not hasattr(select, "POLLRDHUP"):
        return False
    poller = select.poll()
    poller.register(fileno, select.POLLRDHUP)
    return bool(poller.poll(0))
