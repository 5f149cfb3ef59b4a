"""The SQL behind `Pool.lock`."""

import math

from asyncpool.drivers.postgres.quoting import literal

_IDENTITY = "pg_catalog.concat(pid, ' ', pg_catalog.date_part('epoch', backend_start)::numeric)"
_PROBE_INTERVAL, _PROBES = 5, 3


def prepare_query(client_timeout: float) -> str:
    """Gives the session's identity, and has the server notice a client that has vanished.

    By default that takes two hours. The client's kernel answers these probes, so a blocked event
    loop keeps its locks, and they begin only when the client would itself have given up.
    """
    idle = math.ceil(client_timeout) + 6
    settings = {
        "tcp_keepalives_idle": idle,
        "tcp_keepalives_interval": _PROBE_INTERVAL,
        "tcp_keepalives_count": _PROBES,
        "tcp_user_timeout": 1000 * (idle + _PROBE_INTERVAL * _PROBES),
    }
    calls = (f"pg_catalog.set_config('{name}', '{v}', false)" for name, v in settings.items())
    return (
        f"SELECT {_IDENTITY}, {', '.join(calls)} "
        "FROM pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid())"
    )


def terminate_query(identity: str) -> str:
    """Ends that session if it still exists. Its process id alone may be another's by now."""
    return (
        "SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_stat_get_activity(NULL) "
        f"WHERE backend_start IS NOT NULL AND {_IDENTITY} = {literal(identity)}"
    )


def try_lock_query(key: int) -> str:
    """Gives a row if the lock was taken."""
    return f"SELECT WHERE pg_catalog.pg_try_advisory_lock('{key:d}'::bigint)"


def unlock_query(key: int) -> str:
    return f"SELECT pg_catalog.pg_advisory_unlock('{key:d}'::bigint)"
