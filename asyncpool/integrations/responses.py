"""What clients are told about a pool, and what only the log is told."""

from __future__ import annotations

import logging
import time
from typing import Any

from asyncpool import Pool, PoolError, PoolGroup, PoolTimeout, TooManyWaiters
from asyncpool.drivers.conflicts import is_conflict
from asyncpool.integrations.request_lease import RequestLeases

_logger = logging.getLogger("asyncpool")
_QUIET_FOR = 1.0

BUSY_TEXT = "Service Unavailable"
BUSY_HEADERS = {"Retry-After": "1"}
#: Seconds for which a client may stop reading a stream that holds a connection. It is below the
#: default `acquire_timeout`, so that the requests queued behind such a stream are still served.
SEND_TIMEOUT = 20


class OverloadLog:
    """Logs why requests got 503, at most once a second: in an outage, they all do."""

    def __init__(self) -> None:
        self._quiet_until = 0.0
        self._skipped = 0

    def note(self, label: object, reason: object) -> None:
        now = time.monotonic()
        if now < self._quiet_until:
            self._skipped += 1
            return
        others = f" (and to {self._skipped} more since the last report)" * bool(self._skipped)
        self._quiet_until, self._skipped = now + _QUIET_FOR, 0
        _logger.warning("answered 503 to %r%s: %s", str(label), others, reason)


def deserves_503(error: BaseException, request: RequestLeases, log: OverloadLog) -> bool:
    """Tell whether `error` is a pool's refusal to lend or a transaction's conflict, and log it.

    After a commit the answer is a 500 instead: a retry would repeat the write.
    """
    refusal = _refusal_in(error)
    if refusal is None:
        return False
    if request.commits.happened:
        if is_conflict(refusal):
            return False
        raise PoolError(f"{request} got no connection after it may have committed") from error
    log.note(request, refusal)
    return True


def _refusal_in(error: BaseException) -> BaseException | None:
    """The refusal or conflict, if that is all that `error` is. A task group can wrap several."""
    if isinstance(error, BaseExceptionGroup):
        refusals = [_refusal_in(part) for part in error.exceptions]
        return None if None in refusals else refusals[0]
    return error if isinstance(error, PoolTimeout | TooManyWaiters) or is_conflict(error) else None


class HealthCheck:
    """Answers a health route with the status of the worst of some pools, and nothing more."""

    def __init__(self, *pools: Pool[Any] | PoolGroup) -> None:
        self._pools = pools
        self._log = OverloadLog()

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
