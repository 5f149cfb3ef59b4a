"""The SQL behind `Pool.lock`."""

import math

_PROBE_INTERVAL, _PROBES = 5, 3


def prepare_query(client_timeout: float) -> str:
    """Has the server notice a client that has vanished.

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
    return "; ".join(f"SET {name} = {value}" for name, value in settings.items())


def try_lock_query(key: int) -> str:
    """Gives a row if the lock was taken."""
    return f"SELECT WHERE pg_catalog.pg_try_advisory_lock('{key:d}'::bigint)"


def unlock_query(key: int) -> str:
    return f"SELECT pg_catalog.pg_advisory_unlock('{key:d}'::bigint)"
