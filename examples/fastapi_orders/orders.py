"""An orders service. In this folder: `uvicorn orders:app`, then open /docs."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import aiosqlite
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, PositiveInt

import asyncpool
from asyncpool.integrations.fastapi import PooledStream, health_router, lifespan, transaction

SCHEMA = """
    create table if not exists stock (item text primary key, units integer not null);
    create table if not exists orders (id integer primary key, item text, units integer);
    insert or ignore into stock values ('tea', 10);
"""

pool = asyncpool.create_pool(os.environ.get("ORDERS_URL", "sqlite:///:memory:"))
Transaction = Annotated[aiosqlite.Connection, transaction(pool)]


@asynccontextmanager
async def create_tables(app: FastAPI) -> AsyncIterator[None]:
    async with pool.acquire() as conn:
        await conn.executescript(SCHEMA)
    yield


app = FastAPI(lifespan=lifespan(pool, create_tables))
app.include_router(health_router(pool))


class Order(BaseModel):
    item: str
    units: PositiveInt


@app.post("/orders", status_code=201)
async def create_order(order: Order, conn: Transaction) -> dict[str, int | None]:
    values = order.model_dump()
    added = await conn.execute("insert into orders (item, units) values (:item, :units)", values)
    taken = await conn.execute(
        "update stock set units = units - :units where item = :item and units >= :units", values
    )
    if not taken.rowcount:
        raise HTTPException(409, "not in stock")  # which rolls back the insert
    return {"id": added.lastrowid}


@app.get("/orders/{id}")
async def read_order(id: int) -> Order:
    row = await pool.reader().fetchrow("select item, units from orders where id = ?", id)
    if row is None:
        raise HTTPException(404)
    return Order(item=row[0], units=row[1])


@app.get("/orders")
async def export_orders() -> PooledStream:
    async def lines(conn: aiosqlite.Connection) -> AsyncIterator[str]:
        query = "select json_object('id', id, 'item', item, 'units', units) from orders"
        async for row in await conn.execute(query):
            yield row[0] + "\n"

    return PooledStream(pool, lines, media_type="application/jsonl")
