"""What `python -m asyncpool check` finds out about a database."""

from __future__ import annotations

import asyncio
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from asyncpool.base.config import Config, Options
from asyncpool.base.errors import ConfigError
from asyncpool.drivers.postgres.connector import PostgresConnector
from asyncpool.drivers.urls import clean_url, parse_sqlite_url, scheme_of
from asyncpool.factory import create_pool, from_env
from asyncpool.pool import Pool

Report = dict[str, str]

_PINGS = 5
_READS_FOR_EACH = 5
_POSTGRES_FACTS = """
    SELECT name, setting FROM pg_catalog.pg_settings
    UNION ALL SELECT 'standby', pg_catalog.pg_is_in_recovery()::text
    UNION ALL SELECT 'tls', version || ', ' || cipher FROM pg_catalog.pg_stat_ssl
        WHERE pid = pg_catalog.pg_backend_pid() AND ssl
    UNION ALL SELECT 'limit of role', rolconnlimit::text FROM pg_catalog.pg_roles
        WHERE rolname = session_user AND rolconnlimit >= 0 AND NOT rolsuper
    UNION ALL SELECT 'limit of database', datconnlimit::text FROM pg_catalog.pg_database
        WHERE datname = pg_catalog.current_database() AND datconnlimit >= 0
    UNION ALL SELECT 'used by ' || whom, pg_catalog.count(*) FILTER (WHERE counts)::text
        FROM pg_catalog.pg_stat_activity, LATERAL (VALUES
            ('all', true), ('role', usename = session_user),
            ('database', datname = pg_catalog.current_database())
        ) AS scopes(whom, counts)
        WHERE datid IS NOT NULL AND usesysid IS NOT NULL GROUP BY whom
"""
# Each timeout's unit in seconds. The first is the one that closes idle connections.
_POSTGRES_TIMEOUTS = {
    "idle_session_timeout": 0.001,
    "idle_in_transaction_session_timeout": 0.001,
    "transaction_timeout": 0.001,
    "statement_timeout": 0.001,
    "lock_timeout": 0.001,
}
_MYSQL_TIMEOUTS = {
    "wait_timeout": 1,
    "idle_transaction_timeout": 1,
    "idle_readonly_transaction_timeout": 1,
    "idle_write_transaction_timeout": 1,
    "max_statement_time": 1,
    "max_execution_time": 0.001,
}


async def check(url: str | None, timeout: float, replicas: Sequence[str] = ()) -> Report:
    """Connect as a pool would, to `url` or else `DATABASE_URL`, and describe what is there."""
    options: Options = {"replicas": replicas} if replicas else {}
    pool = from_env(**options) if url is None else create_pool(url, **options)
    config = pool.config
    url = clean_url(os.environ["DATABASE_URL"] if url is None else url)
    if scheme_of(url).startswith(("sqlite", "file")):
        pool, describe = _untouched_sqlite(url, pool), _sqlite
    else:
        describe = _postgres if isinstance(pool.connector, PostgresConnector) else _mysql
    size = config.max_size if config.replicas else 1  # a replica's URL may ask for spares
    pool.reconfigure(max_size=size, min_idle=0, min_total=0, max_idle=None)
    pool.reconfigure(open_timeout=0, close_timeout=1)
    try:
        async with asyncio.timeout(timeout) as deadline:
            async with pool:
                report = {"connect": f"{pool.stats().connect_time * 1000:.1f} ms"}
                return report | await describe(pool, config) | await _replicas(pool)
    except TimeoutError:
        if deadline.expired():
            raise TimeoutError(f"no answer within {timeout:g} s") from None
        raise


async def _round_trip(pool: Pool[Any]) -> str:
    trips = []
    lease = pool.acquire()
    async with lease:
        for _ in range(_PINGS):
            began = time.perf_counter()
            await lease.call(pool.connector.ping)
            trips.append(time.perf_counter() - began)
    return f"{statistics.median(trips) * 1000:.2f} ms"


async def _postgres(pool: Pool[Any], config: Config) -> Report:
    facts = await _pairs(pool, _POSTGRES_FACTS)
    role = "standby" if facts["standby"] == "true" else "primary"
    if role == "primary" and facts["default_transaction_read_only"] == "on":
        role += ", but transactions are read-only by default"
    reserved = sum(int(facts.get(f"{who}reserved_connections", 0)) for who in ("", "superuser_"))
    limits = [f"{facts['used by all']} of {facts['max_connections']} in use ({reserved} reserved)"]
    limits += [
        f"{facts[f'used by {scope}']} of {facts[f'limit of {scope}']} for this {scope}"
        for scope in ("database", "role")
        if f"limit of {scope}" in facts
    ]
    found = await _pooler_and_reset(pool)
    # The server sees only the pooler's end of the way.
    behind = " (behind PgBouncer)" if config.pgbouncer else " (behind the pooler)"
    return {
        "round trip": await _round_trip(pool),
        "server": f"PostgreSQL {facts['server_version'].split()[0]}, {role}",
        "TLS": facts.get("tls", "off") + (behind if config.pgbouncer or "pooler" in found else ""),
        **found,
        "connections": _connections(limits, config),
        "timeouts": _short_timeouts(facts, _POSTGRES_TIMEOUTS, config),
    }


async def _replicas(pool: Pool[Any]) -> Report:
    """Each replica's state and lag, and its share of some reads."""
    if not pool.config.replicas:
        return {}
    for _ in range(_READS_FOR_EACH * len(pool.config.replicas)):
        await pool.reader().fetchval("SELECT 1")
    return {f"replica {number}": str(each) for number, each in enumerate(pool.stats().replicas, 1)}


async def _pooler_and_reset(pool: Pool[Any]) -> Report:
    """What the connector has found out, where it is not the usual."""
    connector, lease = pool.connector, pool.acquire()
    async with lease:
        found = connector.describe(lease.conn) if isinstance(connector, PostgresConnector) else {}
    return {heading: text for heading, text in found.items() if text not in ("none", "pipelined")}


async def _mysql(pool: Pool[Any], config: Config) -> Report:
    facts = await _pairs(pool, "SHOW VARIABLES") | await _pairs(pool, "SHOW STATUS")
    role = "primary" if facts["read_only"] == "OFF" else "read-only"
    if facts.get("Slave_running") == "ON":
        role = "replica" if role == "read-only" else "replica that takes writes"
    version, _, build = facts["version"].partition("-")
    limits = [f"{facts['Threads_connected']} of {facts['max_connections']} in use"]
    if int(facts["max_user_connections"]) > 0:
        limits.append(f"at most {facts['max_user_connections']} for this user")
    return {
        "round trip": await _round_trip(pool),
        "server": f"{'MariaDB' if 'MariaDB' in build else 'MySQL'} {version}, {role}",
        "TLS": f"{facts['Ssl_version']}, {facts['Ssl_cipher']}" if facts["Ssl_cipher"] else "off",
        "connections": _connections(limits, config),
        "timeouts": _short_timeouts(facts, _MYSQL_TIMEOUTS, config),
    }


def _untouched_sqlite(url: str, pool: Pool[Any]) -> Pool[Any]:
    """A pool that will neither create the file nor change its journal mode."""
    path = parse_sqlite_url(url).path
    if path is None:
        return pool
    if not os.path.isfile(path):
        raise ConfigError(f"there is no file {path}")
    return create_pool(f"{url}{'&' if '?' in url else '?'}mode=ro")


async def _sqlite(pool: Pool[Any], config: Config) -> Report:
    version, tables = await pool.fetchrow(
        "SELECT sqlite_version(), count(*) FROM sqlite_master WHERE type = 'table'"
    )
    journal = await pool.fetchval("PRAGMA journal_mode")
    return {
        "database": f"SQLite {version}, {tables} table{'s' * (tables != 1)}",
        "journal": journal if journal == "wal" else f"{journal}; a pool switches it to wal",
        "busy timeout": f"{await pool.fetchval('PRAGMA busy_timeout') / 1000:g} s",
    }


async def _pairs(pool: Pool[Any], sql: str) -> dict[str, str]:
    return {name: value for name, value in await pool.fetch(sql)}  # noqa: C416 (rows vary)


def _connections(limits: list[str], config: Config) -> str:
    most = config.max_size + bool(config.replicas)  # one asks for the WAL position
    return "; ".join([*limits, f"each pool takes up to {most}"])


def _short_timeouts(facts: Mapping[str, str], units: Mapping[str, float], config: Config) -> str:
    """List the server's timeouts that can strike before a connection is pinged or retired."""
    ours = {"keepalive": config.keepalive, "max_lifetime": config.max_lifetime}
    limits = {option: limit for option, limit in ours.items() if limit is not None}
    lines = []
    for position, (name, unit) in enumerate(units.items()):
        seconds = float(facts.get(name, 0)) * unit
        longer = [f"{option} ({limit:g} s)" for option, limit in limits.items() if seconds < limit]
        if seconds and (longer or not limits):
            line = f"{name} is {seconds:g} s"
            if longer:
                line += f", shorter than {' and '.join(longer)}"
            if position == 0 and len(longer) == len(limits):
                line += ": the server will close idle connections; set keepalive below it"
            lines.append(line)
    return "\n".join(lines) or "none shorter than keepalive or max_lifetime"
