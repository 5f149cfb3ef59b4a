"""The way back from a connection's thread to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any


class Mailbox:
    """Has the loop call `receive` with each item that a thread sends."""

    def __init__(self, loop: asyncio.AbstractEventLoop, receive: Callable[[Any], None]) -> None:
        self._loop = loop
        self._receive = receive

    def send(self, item: object) -> None:
        """Send from any thread. If the loop has been closed, the item is dropped."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._receive, item)

    def close(self) -> None:
        """Deliver what is left. Call this on the loop, once the thread has sent its last."""


open_mailbox: type[Mailbox] = Mailbox

if sys.platform == "linux":

    class EventMailbox(Mailbox):
        """The same for fewer system calls, which are much of what a short query costs."""

        def __init__(self, loop: asyncio.AbstractEventLoop, receive: Callable[[Any], None]) -> None:
            super().__init__(loop, receive)
            self._items: deque[object] = deque()
            self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._close_bell = weakref.finalize(self, os.close, self._bell)
            self._close_bell.atexit = False  # a daemon thread may still ring it
            loop.add_reader(self._bell, self._answer)

        def send(self, item: object) -> None:
            self._items.append(item)
            os.eventfd_write(self._bell, 1)

        def close(self) -> None:
            self._loop.remove_reader(self._bell)
            self._close_bell()
            while self._items:
                self._receive(self._items.popleft())

        def _answer(self) -> None:
            os.eventfd_read(self._bell)
            while self._items:
                self._receive(self._items.popleft())

    open_mailbox = EventMailbox
