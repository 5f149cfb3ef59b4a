"""What clients are told about a pool, and what only the log is told."""

from __future__ import annotations

import logging
import time
from typing import Any

from asyncpool import Pool, PoolTimeout, TooManyWaiters

_logger = logging.getLogger("asyncpool")
_QUIET_FOR = 1.0

BUSY_TEXT = "Service Unavailable"
BUSY_HEADERS = {"Retry-After": "1"}


def overload_in(error: BaseException) -> BaseException | None:
    """The pool's refusal, if that is all that `error` is. A task group can wrap several."""
    if isinstance(error, BaseExceptionGroup):
        refusals = [overload_in(part) for part in error.exceptions]
        return None if None in refusals else refusals[0]
    return error if isinstance(error, PoolTimeout | TooManyWaiters) else None


class RefusalLog:
    """Logs why requests got 503, at most once a second: in an outage, they all do."""

    def __init__(self) -> None:
        self._quiet_until = 0.0
        self._held_back = 0

    def note(self, label: object, reason: object) -> None:
        now = time.monotonic()
        if now < self._quiet_until:
            self._held_back += 1
            return
        others = f" (and to {self._held_back} more since the last report)" * bool(self._held_back)
        self._quiet_until, self._held_back = now + _QUIET_FOR, 0
        _logger.warning("answered 503 to %r%s: %s", str(label), others, reason)


class HealthCheck:
    """Answers a health route with the status of the worst of some pools, and nothing more."""

    def __init__(self, *pools: Pool[Any]) -> None:
        self._pools = pools
        self._log = RefusalLog()

    async def answer(self) -> tuple[int, dict[str, str], dict[str, str]]:
        """The HTTP status, the JSON body and the headers."""
        worst, headers = "healthy", {"Cache-Control": "no-store"}
        for pool in self._pools:
            health = await pool.health()
            # A busy instance is working. Taking it out of service would overload the others.
            if health.status == "saturated":
                worst = health.status
            elif not health:
                self._log.note("a health check", health.detail)
                return 503, {"status": health.status}, headers | BUSY_HEADERS
        return 200, {"status": worst}, headers
