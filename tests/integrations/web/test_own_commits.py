"""A handler that commits by itself, and is then refused a connection, is not asked to retry."""

import httpx
import pytest
from fastapi import FastAPI

import asyncpool
from asyncpool.integrations.fastapi import lifespan

INSERT = "insert into own_commits values (1) returning n"


async def by_fetchval(pool):
    await pool.fetchval(INSERT)


async def by_acquire(pool):
    async with pool.acquire() as conn:
        await conn.execute(INSERT)
        if hasattr(conn, "commit"):
            await conn.commit()


async def by_reading(pool):
    async with pool.transaction(readonly=True) as conn:
        await conn.execute("select 1")


@pytest.mark.parametrize(("work", "rows"), [(by_fetchval, 1), (by_acquire, 1), (by_reading, 0)])
async def test_503_only_if_nothing_was_committed(pool, work, rows):
    busy = asyncpool.create_pool("sqlite://", max_size=1, acquire_timeout=0)
    app = FastAPI(lifespan=lifespan(pool, busy))

    @app.post("/")
    async def handler():
        await work(pool)
        await busy.fetch("select 1")

    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with (
        app.router.lifespan_context(app),
        busy.acquire(timeout=30),
        httpx.AsyncClient(transport=transport, base_url="http://test") as client,
    ):
        await pool.execute("create table own_commits (n int)")
        assert (await client.post("/")).status_code == (500 if rows else 503)
        assert await pool.fetchval("select count(*) from own_commits") == rows
