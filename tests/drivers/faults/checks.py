"""What the fault tests ask of a pool again and again."""

import asyncio

from tests.rig import eventually

#: Far longer than any recovery takes, and shorter than `acquire_timeout` or a slow query.
PATIENCE = 20


async def filled(pool):
    """Wait until the pool has its spares, and return it."""
    await eventually(lambda: pool.stats().idle >= pool.config.min_idle, PATIENCE)
    return pool


async def full_capacity(driver, pool):
    """Use `max_size` connections at once, and return their sessions' ids."""
    everyone_is_served = asyncio.Barrier(pool.config.max_size)

    async def hold():
        async with pool.acquire() as conn:
            session = await driver.value(conn, driver.session_query)
            await everyone_is_served.wait()
            return session

    async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as group:
        holders = [group.create_task(hold()) for _ in range(pool.config.max_size)]
    sessions = {holder.result() for holder in holders}
    assert len(sessions) == pool.config.max_size
    return sessions


async def past_the_trust_window(pool):
    """Stay idle for so long that the pool no longer lends a connection unchecked."""
    await asyncio.sleep(pool.config.validate_after + 0.05)


async def cancelled(task):
    """Wait for a task that must end as cancelled."""
    await asyncio.wait([task], timeout=PATIENCE)
    assert task.cancelled(), task
