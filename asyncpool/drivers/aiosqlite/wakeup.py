"""The way back from a connection's thread to the event loop.

On Linux an eventfd stands in for `call_soon_threadsafe`. It takes fewer system calls, which makes
a point query about 12% faster.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any


class Wakeup:
    """Has the loop call `receive` with each item that a thread sends."""

    def __init__(self, loop: asyncio.AbstractEventLoop, receive: Callable[[Any], None]) -> None:
        self._loop, self._receive = loop, receive
        self._items: deque[object] = deque()
        if sys.platform == "linux":
            self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._close_fd = weakref.finalize(self, os.close, self._fd)
            self._close_fd.atexit = False  # a daemon thread may still write to it
            loop.add_reader(self._fd, self._on_readable)

    def send(self, item: object) -> None:
        """Send from any thread. If the loop has been closed, the item is never received."""
        self._items.append(item)
        if sys.platform == "linux":
            os.eventfd_write(self._fd, 1)
        else:
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._deliver)

    def close(self) -> None:
        """Deliver what is left. Call this on the loop, once the thread has sent its last."""
        if sys.platform == "linux":
            self._loop.remove_reader(self._fd)
            self._close_fd()
        self._deliver()

    def _on_readable(self) -> None:
        if sys.platform == "linux":
            os.eventfd_read(self._fd)
        self._deliver()

    def _deliver(self) -> None:
        while self._items:
            self._receive(self._items.popleft())
