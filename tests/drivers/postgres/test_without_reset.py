"""With reset="transaction", the pool asks about a session only if it is known to have changed."""

import pytest

import asyncpool
from tests.rig import Postgres


@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg"])
async def test_a_plain_transaction_costs_no_question_but_a_set_does(scheme):
    async def questions_after(*statements):
        start = len(server.log())
        for sql in statements:
            async with pool.transaction() as conn:
                await conn.execute(sql)
        return server.log()[start:].count("current_setting('search_path'")

    with Postgres(log_statement="all") as server:
        url = server.url.replace("postgresql", scheme, 1)
        async with asyncpool.create_pool(url, max_size=1, reset="transaction") as pool:
            assert await questions_after(*["select 1"] * 5) == 0
            assert await questions_after("set search_path = pg_catalog", "select 1") > 0
