"""A database as a test sees it: through pools, and from outside."""

import asyncpool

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
