"""An asyncio connection pool that never hangs, loses a slot or leaks state between borrowers."""

from asyncpool.config import Config, Options
from asyncpool.connector import Connector, Fault, SqlConnector
from asyncpool.errors import (
    ConfigError,
    ConnectionReleased,
    PoolClosed,
    PoolDeadlock,
    PoolError,
    PoolTimeout,
    TooManyWaiters,
    UncommittedWork,
)
from asyncpool.events import Listener
from asyncpool.factory import create_pool, from_env
from asyncpool.lease import Lease
from asyncpool.pool import Pool
from asyncpool.stats import CloseReason, Health, Holder, PoolStats
from asyncpool.transaction import Transaction

__all__ = [
    "CloseReason",
    "Config",
    "ConfigError",
    "ConnectionReleased",
    "Connector",
    "Fault",
    "Health",
    "Holder",
    "Lease",
    "Listener",
    "Options",
    "Pool",
    "PoolClosed",
    "PoolDeadlock",
    "PoolError",
    "PoolStats",
    "PoolTimeout",
    "SqlConnector",
    "TooManyWaiters",
    "Transaction",
    "UncommittedWork",
    "create_pool",
    "from_env",
]
