"""aiohttp on a pool, where a successful response means that the request's work is committed.

app = web.Application()
setup(app, asyncpool.from_env())

async def create(request):
    conn = await transaction(request)
"""

from asyncpool.integrations.aiohttp.application import GROUP, POOL, setup
from asyncpool.integrations.aiohttp.dependencies import connection, transaction

__all__ = ["GROUP", "POOL", "connection", "setup", "transaction"]
