"""Many tasks share one pool: python examples/quickstart.py [postgresql://user@host/database]

Without a URL, it runs on a temporary SQLite file.
"""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

import asyncpool

ACCOUNTS, TASKS = 10, 500
TOTAL = "select sum(balance) from quickstart_accounts"


async def transfer(pool):
    payer, payee = random.sample(range(ACCOUNTS), 2)
    async with pool.transaction() as conn:  # commits, or rolls back on an error
        # In order of account, so that two transfers cannot deadlock. The numbers are written into
        # the SQL only because the two drivers pass parameters differently.
        for account, change in sorted([(payer, -25), (payee, 25)]):
            await conn.execute(
                f"update quickstart_accounts set balance = balance + {change} where id = {account}"
            )
    return await pool.reader().fetchval(TOTAL)


async def main(url):
    async with asyncpool.create_pool(url, max_size=5) as pool:
        await pool.execute("create table quickstart_accounts (id int primary key, balance int)")
        try:
            accounts = ", ".join(f"({account}, 1000)" for account in range(ACCOUNTS))
            await pool.execute(f"insert into quickstart_accounts values {accounts}")
            print(f"{ACCOUNTS} accounts hold {await pool.fetchval(TOTAL)} in all")

            started = time.perf_counter()
            totals = await asyncio.gather(*(transfer(pool) for _ in range(TASKS)))
            print(f"{TASKS} tasks each made a transfer, in {time.perf_counter() - started:.2f}s")
            print(f"the totals that they saw meanwhile: {set(totals)}")

            stats = pool.stats()
            print(f"{stats.size} connections, {stats.in_use} in use, {stats.timeouts} timeouts")
        finally:
            await pool.execute("drop table quickstart_accounts")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else Path(folder, "bank.db")))
