"""A notes service: `python aiohttp_notes.py`, then `curl -L -d text=hello localhost:8080/notes`."""

import os

from aiohttp import web

import asyncpool
from asyncpool.integrations.aiohttp import POOL, setup, transaction

routes = web.RouteTableDef()


@routes.post("/notes")
async def add_note(request: web.Request) -> web.Response:
    text = (await request.post()).get("text")  # read before borrowing: clients can be slow
    if not isinstance(text, str):
        raise web.HTTPBadRequest(text="send a form field called text")
    conn = await transaction(request)
    await conn.execute("insert into notes values (?)", [text])
    raise web.HTTPSeeOther("/notes")  # a redirect commits


@routes.get("/notes")
async def list_notes(request: web.Request) -> web.Response:
    rows = await request.app[POOL].reader().fetch("select * from notes")
    return web.json_response([text for (text,) in rows])


async def create_tables(app: web.Application) -> None:
    await app[POOL].execute("create table if not exists notes (text)")


def create_app() -> web.Application:
    app = web.Application()
    pool = asyncpool.create_pool(os.environ.get("NOTES_URL", "sqlite:///:memory:"))
    setup(app, pool, health_path="/health")
    app.on_startup.append(create_tables)
    app.add_routes(routes)
    return app


if __name__ == "__main__":
    web.run_app(create_app(), host="127.0.0.1", port=int(os.environ.get("PORT", 8080)))
