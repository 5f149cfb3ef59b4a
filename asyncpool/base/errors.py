"""The errors that the pool itself raises. A driver's own errors pass through unwrapped."""


class PoolError(Exception):
    """Base of every error that asyncpool raises."""


class PoolTimeout(PoolError, TimeoutError):
    """No connection could be had within the acquire timeout. The message says why."""


class PoolDeadlock(PoolTimeout):
    """Waiting is pointless: whoever could give a connection back is waiting too."""


class TooManyWaiters(PoolError):
    """The queue already holds `max_waiters` borrowers."""


class PoolClosed(PoolError):
    """The pool is closed, closing, or was never opened."""


class ConnectionReleased(PoolError):
    """A handle, or something taken from it, was used after its lease ended."""


class UncommittedWork(PoolError):
    """A block ended normally, but what it wrote was rolled back."""


class ConfigError(PoolError, ValueError):
    """An option or a URL is not valid."""


class LockLost(PoolError):
    """The connection that held a `Pool.lock` was lost, so another holder may have the lock."""
