"""A SQLAlchemy engine that borrows its connections from a pool."""

from __future__ import annotations

import importlib
from typing import Any

from sqlalchemy.dialects import registry
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio

from asyncpool import ConfigError, Pool
from asyncpool.drivers import driver_of
from asyncpool.integrations.sqlalchemy.checkout import CheckoutTimeout, LeasingPool
from asyncpool.integrations.sqlalchemy.engine import AsyncEngine

__all__ = ["CheckoutTimeout", "create_async_engine"]

_DIALECT_MODULES = {"asyncpg": f"{__name__}.postgres", "aiosqlite": f"{__name__}.sqlite"}
# The engine's options that are now the pool's business, and what the pool calls them.
_POOL_OPTIONS = {
    "pool_size": "max_size",
    "max_overflow": "max_size",
    "pool_timeout": "acquire_timeout",
    "pool_recycle": "max_lifetime",
    "pool_pre_ping": "validate_after",
    "pool_use_lifo": "idle_timeout",
    "connect_args": "connect_args",
    "creator": "connect_args",
    "async_creator": "connect_args",
    "pool": "options",
    "poolclass": "options",
}


def create_async_engine(pool: Pool[Any], **engine_options: Any) -> sqlalchemy_asyncio.AsyncEngine:
    """Make an `AsyncEngine` on an asyncpg or aiosqlite pool, which stays yours to open and close.

    `engine_options` are those of SQLAlchemy's function, less the ones about pooling.
    """
    if not isinstance(pool, Pool):
        kind = type(pool).__name__
        raise ConfigError(f"create_async_engine takes asyncpool.create_pool(url), not a {kind}")
    for name in engine_options:
        if name in _POOL_OPTIONS:
            raise ConfigError(f"{name} has no effect here; see the pool's {_POOL_OPTIONS[name]}")
    module = _DIALECT_MODULES.get(driver_of(pool.connector) or "")
    if module is None:
        kind = type(pool.connector).__name__
        raise ConfigError(f"SQLAlchemy needs a pool on asyncpg or aiosqlite, not on {kind}")
    url = importlib.import_module(module).engine_url(pool)
    registry.register(url.drivername.replace("+", "."), module, "Dialect")
    engine = sqlalchemy_asyncio.create_async_engine(
        url, poolclass=LeasingPool, source=pool, **engine_options
    )
    engine.__class__ = AsyncEngine  # that function takes no class, and tracing libraries wrap it
    return engine
