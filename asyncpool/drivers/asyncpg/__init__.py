"""PostgreSQL through asyncpg."""

from asyncpool.drivers.asyncpg.connector import AsyncpgConnector

__all__ = ["AsyncpgConnector"]
