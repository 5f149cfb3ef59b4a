"""FastAPI on a pool, where a successful response means that the request's work is committed.

pool = asyncpool.from_env()
app = FastAPI(lifespan=lifespan(pool))

@app.post("/orders")
async def create(conn: Annotated[asyncpg.Connection, transaction(pool)]): ...
"""

from asyncpool.integrations.fastapi.application import health_router, lifespan
from asyncpool.integrations.fastapi.dependencies import connection, transaction
from asyncpool.integrations.fastapi.streaming import PooledStream

__all__ = ["PooledStream", "connection", "health_router", "lifespan", "transaction"]
