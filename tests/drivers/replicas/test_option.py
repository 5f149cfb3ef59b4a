"""The `replicas` and `max_lag` options. Nothing here connects."""

import pytest
from sqlalchemy import make_url

import asyncpool
from asyncpool import ConfigError
from asyncpool.drivers.asyncpg import AsyncpgConnector

PRIMARY = "postgresql://app:hunter2@db/shop"
ONE, TWO = "postgresql://app:hunter2@a:1,b:2/shop", "postgres://app:hunter2@c/shop?max_size=3"


@pytest.mark.parametrize(
    "given",
    [
        [ONE, TWO],
        (ONE, make_url(TWO)),
        f"{ONE},{TWO}",
        f" {ONE} ,\n {TWO},",
        f"{ONE} {TWO}",
        f'"{ONE}", "{TWO}"',
        f'["{ONE}", "{TWO}"]',
    ],
)
def test_the_ways_to_list_replicas(given):
    pool = asyncpool.create_pool(PRIMARY, replicas=given, name="shop", max_size=5)
    found = [(each.name, each.pool.max_size) for each in pool.stats().replicas]
    assert found == [("shop/replica-1", 5), ("shop/replica-2", 3)]
    assert "hunter2" not in f"{pool!r} {pool.config!r} {pool.stats()!r}"


@pytest.mark.parametrize(
    ("given", "count"),
    [(ONE, 1), (make_url(TWO), 1), ("host=a dbname=shop", 1), (None, 0), ([], 0), (" ", 0)],
)
def test_one_replica_or_none(given, count):
    assert len(asyncpool.create_pool(PRIMARY, replicas=given).stats().replicas) == count


def test_replicas_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", PRIMARY)
    monkeypatch.setenv("ASYNCPOOL_REPLICAS", f"{ONE}, {TWO}")
    assert len(asyncpool.from_env().stats().replicas) == 2


@pytest.mark.parametrize(
    ("primary", "replicas", "message"),
    [
        ("sqlite://", ["sqlite://"], "PostgreSQL only.*aiosqlite"),
        ("mysql://db/shop", ["mysql://b/shop"], "PostgreSQL only.*asyncmy"),
        (PRIMARY, [ONE, "mysql://app:hunter2@b/shop"], "number 2: .*asyncpg, not asyncmy"),
        ("postgresql+psycopg://db/shop", [AsyncpgConnector(ONE)], "psycopg, not asyncpg"),
        (PRIMARY, ["app:hunter2@b/shop"], "number 1"),
        (PRIMARY, [None], "number 1"),
        (PRIMARY, f"[{ONE}", "JSON list"),
    ],
)
def test_what_is_refused(primary, replicas, message):
    with pytest.raises(ConfigError, match=message) as caught:
        asyncpool.create_pool(primary, replicas=replicas)
    assert "hunter2" not in str(caught.value)


def test_where_the_options_are_refused():
    with pytest.raises(ConfigError, match="PoolGroup cannot have replicas"):
        asyncpool.PoolGroup(str, replicas=[ONE])
    pool = asyncpool.create_pool(PRIMARY, replicas=[ONE, f"{TWO}&pgbouncer=true"])
    with pytest.raises(ConfigError, match="replicas cannot be changed"):
        pool.reconfigure(replicas=[TWO])
    with pytest.raises(ConfigError, match="pgbouncer"):  # by the second replica alone
        pool.reconfigure(max_size=7, settings={"work_mem": "1MB"})
    assert (pool.config.max_size, pool.stats().replicas[0].pool.max_size) == (10, 10)
    with pytest.raises(ConfigError, match="max_lag needs readonly=True"):
        pool.transaction(max_lag=1)
    with pytest.raises(ConfigError, match="max_lag must be"):
        pool.transaction(readonly=True, max_lag=-1)
