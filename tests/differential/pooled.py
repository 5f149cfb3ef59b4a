"""Runs every lease of a program on one pool, with no pause between them."""

import asyncio
import contextlib

from .program import Acquire, Swap, Transaction
from .run import HANG_TIMEOUT, Run


class PooledRun(Run):
    @contextlib.asynccontextmanager
    async def opened(self):
        # With two connections a bystander always holds one, so a lease's connection is no
        # matter of timing.
        swaps = Swap() in self.program.events
        self.pool = self.driver.create_pool(
            self.database.url,
            max_size=1 + swaps,
            close_timeout=1,
            connect_timeout=HANG_TIMEOUT,  # so that a busy machine costs no connection
            validation_timeout=HANG_TIMEOUT,
            settings=self.program.settings,
            init=self._init if self.program.init or self.driver.needs_init else None,
        )
        async with self.pool:
            self._held = await self.pool.acquire() if swaps else None
            try:
                yield
            finally:
                if swaps:
                    await self.pool.release(self._held)

    async def _init(self, conn):
        await self.driver.init(conn, self.database, self.program.init)

    def borrow(self, lease):
        return self.driver.borrow(self.pool, lease)

    async def call(self, conn, call, endless=False):
        if conn is None:
            return await self.driver.shortcut(self.pool, call)
        return await self.driver.call(conn, call)

    async def burst(self, burst):
        async def cancel(task, turns):
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()

        async def read(reading):
            fetch = getattr(self.pool.reader(reading.settings), reading.action)
            return await fetch(self.driver.placeholders(reading.sql), *reading.args)

        for reading in burst.known * 2:
            with contextlib.suppress(Exception):
                await read(reading)
        readings = burst.steps
        tasks = [asyncio.create_task(read(reading)) for reading in readings]
        timed = zip(tasks, (reading.cancel_after for reading in readings), strict=True)
        await asyncio.gather(*(cancel(task, turns) for task, turns in timed if turns is not None))
        return await asyncio.gather(*tasks, return_exceptions=True)

    async def migrate(self, sql):
        await self.pool.execute(sql)

    async def swap(self):
        held, self._held = self._held, await self.pool.acquire()
        await self.pool.release(held)

    async def abandon(self, event):
        async def read():
            async with self.borrow(Transaction() if event.in_transaction else Acquire()) as conn:
                await self.call(conn, event.call)

        reader = asyncio.create_task(read())
        for _ in range(event.turns):
            await asyncio.sleep(0)
        reader.cancel()
        await asyncio.gather(reader, return_exceptions=True)
