"""A database as a test sees it: through pools, and from outside."""

import contextlib
import functools
from urllib.parse import urlsplit

import asyncmy

import asyncpool
from tests.rig.waiting import block_until

ITEMS = "create table items (id integer primary key, name varchar(50))"
INSERT = "insert into items values (?, ?)"


class Database:
    """Has a table `items(id, name)`. `outside(sql)` runs on a connection of no pool's."""

    def __init__(self, driver, url, outside):
        self.driver = driver
        self.url = url
        self.outside = outside
        self.insert = driver.sql(INSERT)
        self._pools = []
        if outside is not None:
            outside("drop table if exists items")
            outside(ITEMS)

    def create_pool(self, url=None, **options):
        """Make a pool, which is not open yet, and which cannot outlive the test."""
        pool = asyncpool.create_pool(
            self.driver.url(url or self.url), **self.driver.options | options
        )
        self._pools.append(pool)
        return pool

    async def open(self, url=None, **options):
        """Open a pool."""
        pool = await self.create_pool(url, **options)
        if self.outside is None:
            await pool.execute(ITEMS)
        return pool

    async def committed(self, pool):
        """Return the ids in `items`, as another client sees them if there can be one."""
        query = "select id from items order by id"
        rows = await pool.fetch(query) if self.outside is None else self.outside(query)
        return [row[0] for row in rows]

    async def close_pools(self):
        for pool in self._pools:
            pool.reconfigure(close_timeout=0.5)
            await pool.close()


class ServerDatabase(Database):
    """A database on one of the rig's servers. It starts with no clients."""

    def __init__(self, driver, url, server):
        self.driver, self.url, self.server = driver, url, server
        self.name = urlsplit(url).path.lstrip("/")
        self.kill_sessions()
        super().__init__(driver, url, functools.partial(server.sql, database=url))

    def sessions(self):
        """Return the ids of the clients' sessions."""
        if self.driver.family == "postgres":
            return set(self.server.backends(self.url))
        query = "select id from information_schema.processlist where db = %s and host like '%%:%%'"
        return {session for (session,) in self.server.sql(query, [self.name])}

    def open_transactions(self):
        """Return how many sessions are in a transaction or a statement."""
        if self.driver.family == "postgres":
            return sum(state != "idle" for state in self.server.backends(self.url).values())
        # InnoDB's own list of transactions is a cache, which is stale for as long as it is polled.
        [(_, _, status)] = self.server.sql("show engine innodb status")
        # The transactions of the last deadlock are listed first.
        return status.partition("LIST OF TRANSACTIONS")[2].count(", ACTIVE ")

    def kill_sessions(self):
        """End the clients' sessions, and wait until they are gone."""
        if self.driver.family == "postgres":
            self.server.terminate_backends(self.url)
            return
        doomed = self.sessions()
        for session in doomed:
            with contextlib.suppress(asyncmy.errors.OperationalError):  # it has just ended
                self.server.sql(f"kill {session}")
        block_until(lambda: doomed.isdisjoint(self.sessions()), "sessions to end")
