"""Telling the outside world: listeners and the log."""

import asyncio
import inspect
import logging
import time
from collections.abc import Hashable

from asyncpool.base.errors import ConfigError, PoolError
from asyncpool.base.stats import CloseReason, Holder

logger = logging.getLogger("asyncpool")

_REPEAT_AFTER = 10.0


class Listener:
    """Subclass this, override the events you want, and pass it to `Pool.add_listener`.

    Methods run on the pool's loop and must not block. What they raise is logged and ignored.
    """

    def on_acquire(self, waited: float) -> None:
        """A borrower got a connection after `waited` seconds."""

    def on_release(self, held: float) -> None:
        """A lease ended after `held` seconds."""

    def on_acquire_error(self, error: PoolError) -> None:
        """A borrower timed out, was turned away, or was failed to break a deadlock."""

    def on_connect(self, took: float) -> None:
        """A new connection is ready after `took` seconds."""

    def on_connect_error(self, error: BaseException) -> None:
        """A connect attempt failed."""

    def on_close(self, reason: CloseReason) -> None:
        """A connection is being closed."""

    def on_leak(self, holder: Holder) -> None:
        """A lease passed `leak_threshold`, or its handle was dropped without release."""

    def on_loop_stall(self, seconds: float) -> None:
        """The event loop did not run for at least `seconds`."""

    def on_clock_jump(self, seconds: float) -> None:
        """The wall clock ran `seconds` ahead of the loop's, as after a freeze."""


def check_listener(listener: Listener) -> None:
    for event in vars(Listener):
        if inspect.iscoroutinefunction(getattr(listener, event, None)):
            raise ConfigError(f"{type(listener).__name__}.{event} must not be async")


class Events:
    """One pool's listeners and log."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.listeners: tuple[Listener, ...] = ()
        self._recent: dict[Hashable, tuple[float, int]] = {}  # topic: (quiet until, held back)

    def emit(self, event: str, detail: object) -> None:
        for listener in self.listeners:
            try:
                getattr(listener, event)(detail)
            except (Exception, asyncio.CancelledError) as error:
                kind = type(listener).__name__
                self.warn((kind, event), "listener %s.%s raised", kind, event, error=error)

    def log(self, level: int, message: str, *args: object) -> None:
        logger.log(level, "%s: " + message, self.name, *args)

    def warn(
        self, topic: Hashable, message: str, *args: object, error: BaseException | None = None
    ) -> None:
        """Log a warning, at most once in ten seconds for each topic."""
        now = time.monotonic()
        quiet_until, held_back = self._recent.get(topic, (now, 0))
        if now < quiet_until:
            self._recent[topic] = (quiet_until, held_back + 1)
            return
        self._recent[topic] = (now + _REPEAT_AFTER, 0)
        if held_back:
            message += f" (and {held_back} more like it)"
        logger.warning("%s: " + message, self.name, *args, exc_info=error)


def text_of(thing: object) -> str:
    """`str` for the application's objects: a faulty one must not leave a waiter unanswered."""
    try:
        return str(thing)
    except Exception:
        return f"<unprintable {type(thing).__name__}>"


def describe(error: BaseException) -> str:
    """An error on one line, with its type, since many have no message."""
    text = " ".join(text_of(error).split())[:300]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
