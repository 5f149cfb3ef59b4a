"""A small schema, and SQL that means the same on PostgreSQL and SQLite."""

import sqlite3

import aiosqlite
import asyncpg

INTEGRITY_ERRORS = (asyncpg.IntegrityConstraintViolationError, sqlite3.IntegrityError)
SCHEMA = (
    "create table customers (id int primary key)",
    "insert into customers values (1)",
    "create table orders (id int primary key,"
    " customer int references customers deferrable initially deferred)",
    "create table counter as select 0 as n",
)
NOBODY = 99  # a customer whose orders fail at commit


def insert(order, customer=1):
    return f"insert into orders values ({order}, {customer})"


async def scalar(conn, sql):
    if isinstance(conn, asyncpg.Connection):
        return await conn.fetchval(sql)
    if isinstance(conn, aiosqlite.Connection):
        return (await conn.execute_fetchall(sql))[0][0]
    async with conn.cursor() as cursor:
        await cursor.execute(sql)
        return (await cursor.fetchone())[0]


async def run(conn, sql):
    if hasattr(conn, "execute"):
        await conn.execute(sql)
    else:
        async with conn.cursor() as cursor:
            await cursor.execute(sql)


async def saved(pool):
    return [row[0] for row in await pool.fetch("select id from orders order by id")]
