"""Servers to connect to, and a way to do it on either driver."""

import os

import pytest

from asyncpool.drivers.asyncpg import connect as asyncpg_connect
from asyncpool.drivers.psycopg import connect as psycopg_connect
from tests.rig import Postgres


@pytest.fixture(autouse=True)
def no_ambient_configuration(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="session")
def primary():
    with Postgres(password_encryption="scram-sha-256") as server:
        server.password = "Zq@/#?&%é 7931"
        server.create_role("app", server.password)
        yield server


@pytest.fixture(scope="session")
def standby(primary):
    with Postgres(standby_of=primary) as server:
        yield server


@pytest.fixture(scope="session")
def secure():
    """A server with TLS, and without the role `app`."""
    with Postgres() as server:
        server.authority = server.enable_tls()
        yield server


@pytest.fixture
def silent(primary, relay):
    link = relay(primary.url)
    link.black_hole()
    return link


@pytest.fixture
def down(primary, relay):
    link = relay(primary.url)
    link.stop_listening()
    return link


class Client:
    """Asks one question on a new connection."""

    def __init__(self, name):
        self.name = name
        self.factory = (asyncpg_connect if name == "asyncpg" else psycopg_connect).ConnectionFactory

    async def ask(self, url, query, **arguments):
        factory = self.factory(url) if isinstance(url, str) else url
        conn = await factory.connect(arguments, None)
        try:
            if self.name == "asyncpg":
                return await conn.fetchval(query)
            return (await (await conn.execute(query)).fetchone())[0]
        finally:
            await conn.close()


@pytest.fixture(params=["asyncpg", "psycopg"])
def client(request):
    return Client(request.param)


@pytest.fixture
def ask():
    """`Client.ask`, on asyncpg only."""
    return Client("asyncpg").ask
