"""A primary with two standbys, and ways to tell where a read ran."""

import contextlib

import asyncpool
from tests.rig import Postgres, eventually
from tests.rig.waiting import block_until

PORT = "select inet_server_port()"


class Cluster:
    """Pools log in as `app`, who has no privileges but on the tables."""

    def __init__(self, stack):
        self.primary = stack.enter_context(Postgres())
        self.primary.create_role("app")
        self.primary.sql(
            "create table ledger as select id, 0 as n from generate_series(0, 9) id;"
            "create unlogged table scratch as select 7 as n; grant all on ledger, scratch to app"
        )
        self.standbys = [stack.enter_context(self.primary.standby()) for _ in range(2)]
        self.ports = {standby.port for standby in self.standbys}

    def pool(self, driver, primary=None, replicas=None, **options):
        url = url_of(primary or self.primary).replace(":", f"+{driver}:", 1)
        urls = [url_of(each) for each in replicas or self.standbys]
        return asyncpool.create_pool(url, replicas=urls, **{"max_size": 2} | options)

    def commit(self):
        """Commit on the primary, and return what `COUNT` then gives."""
        return self.primary.sql("update ledger set n = n + 1 where id = 0 returning n")[0][0]


COUNT = "select n from ledger where id = 0"


def url_of(server):
    return server if isinstance(server, str) else server.url_for(user="app")


@contextlib.contextmanager
def paused(*standbys):
    for standby in standbys:
        standby.sql("select pg_wal_replay_pause()")
    try:
        yield
    finally:
        for standby in standbys:
            standby.sql("select pg_wal_replay_resume()")


def catch_up(primary, *standbys):
    [(position,)] = primary.sql("select pg_current_wal_flush_lsn()")
    for standby in standbys:
        has_replayed = f"select where pg_last_wal_replay_lsn() >= '{position}'"
        block_until(lambda: standby.sql(has_replayed), "replay")  # noqa: B023


async def value(conn, sql):
    """The one value of a query, on either driver's connection."""
    if hasattr(conn, "fetchval"):
        return await conn.fetchval(sql)
    return (await (await conn.execute(sql)).fetchone())[0]


async def in_transaction(pool, sql, **options):
    async with pool.transaction(readonly=True, **options) as conn:
        return await value(conn, sql)


async def reads_reach(pool, *ports, max_lag=0):
    """Wait until a read has run on each of `ports`."""
    missing = set(ports)

    async def read():
        missing.discard(await pool.reader(max_lag=max_lag).fetchval(PORT))
        return not missing

    await eventually(read)


async def ports_used(pool, max_lag=0):
    reads = [await pool.reader(max_lag=max_lag).fetchval(PORT) for _ in range(6)]
    return {*reads, *[await in_transaction(pool, PORT, max_lag=max_lag) for _ in range(3)]}


def statuses(pool):
    return [replica.status for replica in pool.stats().replicas]
