"""An asyncio connection pool that never hangs, loses a slot or leaks state between borrowers."""

from asyncpool.base.config import Config, Options
from asyncpool.base.connector import Connector, Fault, SqlConnector
from asyncpool.base.errors import (
    ConfigError,
    ConnectionReleased,
    LockLost,
    PoolClosed,
    PoolDeadlock,
    PoolError,
    PoolTimeout,
    TooManyWaiters,
    UncommittedWork,
)
from asyncpool.base.events import Listener
from asyncpool.base.stats import CloseReason, Health, Holder, PoolStats, ReplicaStats
from asyncpool.core.lease import Lease
from asyncpool.factory import create_pool, from_env
from asyncpool.group import PoolGroup
from asyncpool.pool import Pool
from asyncpool.sql.listen import Notification
from asyncpool.sql.reader import Reader
from asyncpool.sql.transaction import Transaction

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
    "LockLost",
    "Notification",
    "Options",
    "Pool",
    "PoolClosed",
    "PoolDeadlock",
    "PoolError",
    "PoolGroup",
    "PoolStats",
    "PoolTimeout",
    "Reader",
    "ReplicaStats",
    "SqlConnector",
    "TooManyWaiters",
    "Transaction",
    "UncommittedWork",
    "create_pool",
    "from_env",
]
