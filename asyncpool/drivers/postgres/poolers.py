"""Finding out how a pooler, such as PgBouncer, assigns the server's sessions to its clients."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from asyncpool.drivers.postgres.session import PoolerMode, PostgresSession

#: A pooler applies start-up parameters with SET, so RESET ALL loses them.
STARTUP_SETTINGS_QUERY = (
    "SELECT name, pg_catalog.current_setting(name) FROM pg_catalog.pg_settings "
    "WHERE source = 'session' AND name !~ '^transaction_(isolation|read_only|deferrable)$'"
)

# Several, as a pooler may be several processes that share no sessions with each other.
_OTHER_CLIENTS = 3
_QUEUED_AFTER = 1.0


async def find_mode(
    first: PostgresSession, connect: Callable[[], Awaitable[PostgresSession]]
) -> PoolerMode:
    """Watch which sessions a few clients get, as a pooler tells its mode only to administrators.

    In session mode each client keeps one to itself. Otherwise a client soon gets another's (the
    last one used is handed out first), or a second one (they are handed out in rotation).
    """
    pids: dict[PostgresSession, int] = {}

    async def has_moved(client: PostgresSession) -> bool:
        pid = await client.backend_pid()
        return pids.setdefault(client, pid) != pid or len(set(pids.values())) < len(pids)

    # This changes nothing, but some proxies reserve a session for a client once it has run SET.
    await first.run("SET application_name FROM CURRENT")
    with contextlib.ExitStack() as others:
        for _ in range(_OTHER_CLIENTS):
            try:
                other = await connect()
            except Exception:
                if not pids:
                    raise
                break  # at the pooler's limit on clients
            others.callback(other.abort)
            try:
                for client in (first, first, other, first, other):
                    async with asyncio.timeout(_QUEUED_AFTER if client is other else None):
                        if await has_moved(client):
                            return "transaction"
            except TimeoutError:
                # No session is free. Only one that is reserved lets `first` pass the queue.
                return "transaction" if await has_moved(first) else "session"
    return "session"
