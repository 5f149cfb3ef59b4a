"""SQLite through aiosqlite."""

from asyncpool.drivers.aiosqlite.connector import AiosqliteConnector

__all__ = ["AiosqliteConnector"]
