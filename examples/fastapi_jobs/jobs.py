"""Tenants spend credits on jobs, which a worker runs. Start any number of copies.

In this folder: `DATABASE_URL=postgresql://... uvicorn jobs:app`, then open /docs.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Annotated

import asyncpg
from fastapi import FastAPI, Header, HTTPException

import asyncpool
from asyncpool.integrations.fastapi import health_router, lifespan

SCHEMA = """
    create table if not exists credits (tenant text primary key, balance int not null);
    create table if not exists jobs (
        id bigint generated always as identity primary key,
        tenant text not null,
        input text not null,
        result text,
        created timestamptz not null default now()
    );
"""
FREE_CREDITS = 20

pool = asyncpool.from_env()
Tenant = Annotated[str, Header(alias="X-Tenant")]  # a real service would authenticate this


# Service functions take no connection. They join their caller's transaction, or begin one.


async def spend_credit(tenant: str) -> None:
    async with pool.transaction(join=True) as conn:
        sql = "insert into credits values ($1, $2) on conflict do nothing"
        await conn.execute(sql, tenant, FREE_CREDITS)
        balance = await conn.fetchval("select balance from credits where tenant = $1", tenant)
        if balance == 0:
            raise HTTPException(402, "no credits left")
        await conn.execute("update credits set balance = $2 where tenant = $1", tenant, balance - 1)


async def add_job(tenant: str, text: str) -> int:
    async with pool.transaction(join=True) as conn:
        await spend_credit(tenant)
        await conn.execute("notify jobs")  # sent when the transaction commits
        sql = "insert into jobs (tenant, input) values ($1, $2) returning id"
        return int(await conn.fetchval(sql, tenant, text))


async def run_next_job(conn: asyncpg.Connection) -> bool:
    job = await conn.fetchrow(
        "select id, input from jobs where result is null order by id limit 1 for update skip locked"
    )
    if job is not None:
        result = job["input"].upper()
        await conn.execute("update jobs set result = $2 where id = $1", job["id"], result)
    return job is not None


async def work() -> None:
    """Every copy runs this. A notification, or word that some were missed, says to look again."""
    async with pool.listen("jobs") as notifications:
        while True:
            while await pool.run_transaction(run_next_job):
                pass
            await anext(notifications)


async def tidy_up() -> None:
    """Only one copy at a time runs this. The others wait to take over."""
    async with pool.lock("jobs: tidy up"):
        while True:
            await pool.execute("delete from jobs where created < now() - interval '30 days'")
            await asyncio.sleep(3600)


async def keep_running(task: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await task()
        except Exception:  # such as LockLost, or PoolTimeout in a long outage
            logging.exception("%s has stopped, and will start again", task.__name__)
        await asyncio.sleep(0.5)


@asynccontextmanager
async def background(app: FastAPI) -> AsyncIterator[None]:
    async with pool.lock("jobs: migrations"):
        await pool.execute(SCHEMA)
    tasks = [asyncio.create_task(keep_running(task)) for task in (work, tidy_up)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


app = FastAPI(lifespan=lifespan(pool, background))
app.include_router(health_router(pool))


@app.post("/jobs", status_code=201)
async def create_job(text: str, tenant: Tenant) -> dict[str, int]:
    # Serializable, so two requests cannot spend one credit. The one that loses is repeated.
    job = await pool.run_transaction(lambda _: add_job(tenant, text), isolation="serializable")
    return {"id": job}


@app.get("/jobs/{id}")
async def read_job(id: int, tenant: Tenant) -> dict[str, str | None]:
    sql = "select result from jobs where id = $1 and tenant = $2"
    job = await pool.reader().fetchrow(sql, id, tenant)
    if job is None:
        raise HTTPException(404)
    return {"result": job["result"]}
