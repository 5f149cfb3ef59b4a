"""How each driver carries out the steps of a program."""

from .aiosqlite import Aiosqlite
from .asyncmy import Asyncmy
from .asyncpg import Asyncpg
from .psycopg import Psycopg
from .sqlalchemy import SQLAlchemy

DRIVERS = [
    Asyncpg("asyncpg_pipelined"),
    Asyncpg("asyncpg_plain", pipelining=False),
    Psycopg("psycopg"),
    Aiosqlite("aiosqlite"),
    Asyncmy("asyncmy"),
    SQLAlchemy("engine_postgres", Asyncpg("asyncpg"), "postgresql+asyncpg"),
    SQLAlchemy("engine_sqlite", Aiosqlite("aiosqlite"), "sqlite+aiosqlite"),
]
