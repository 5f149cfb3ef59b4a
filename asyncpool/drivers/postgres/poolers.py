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

_QUEUED_AFTER = 1.0
# How much later than another an answer may be read, if it was sent first.
_READ_LATE_BY = 0.05


class NoSecondClient(Exception):
    """The mode cannot be found, as only one client got in. The cause says why."""


async def find_mode(
    first: PostgresSession,
    connect: Callable[[], Awaitable[PostgresSession]],
    clients: int,
    timeout: float,
) -> PoolerMode:
    """Watch which sessions a few clients get, as a pooler tells its mode only to administrators.

    In session mode each client keeps one to itself. Otherwise a client soon gets another's (the
    last one used is handed out first), or a second one (they are handed out in rotation). Up to
    `clients` join `first`, until `timeout` has passed or the pooler is at a limit.
    """
    pids: dict[PostgresSession, int] = {}

    async def has_moved(client: PostgresSession) -> bool:
        pid = await client.backend_pid()
        return pids.setdefault(client, pid) != pid or len(set(pids.values())) < len(pids)

    async def answers(client: PostgresSession) -> bool | None:
        try:
            return await has_moved(client)
        except Exception:
            return None

    deadline = asyncio.get_running_loop().time() + timeout
    # This changes nothing, but some proxies reserve a session for a client once it has run SET.
    await first.run("SET application_name FROM CURRENT")
    with contextlib.ExitStack() as others:
        for _ in range(clients):
            if await has_moved(first) or await has_moved(first):
                return "transaction"
            try:
                async with asyncio.timeout_at(deadline):
                    other = await connect()
            except Exception as error:
                if len(pids) == 1:
                    raise NoSecondClient from error
                break
            others.callback(other.abort)
            for _ in range(2):
                answer = asyncio.create_task(answers(other), name="asyncpool pooler")
                others.callback(answer.cancel)
                await asyncio.wait([answer], timeout=min(_QUEUED_AFTER, timeout / 2))
                if (answer.done() and answer.result()) or await has_moved(first):
                    return "transaction"
                await asyncio.wait([answer], timeout=_READ_LATE_BY)
                if not answer.done() or answer.result() is None:
                    return "session"  # only a session of its own lets `first` pass the queue
                if answer.result():
                    return "transaction"
    return "session"
