"""Stand-ins for other pools. This module's own names are asyncpg's."""

from asyncpool.compat.asyncpg import Pool, PoolClosed, create_pool

__all__ = ["Pool", "PoolClosed", "create_pool"]
