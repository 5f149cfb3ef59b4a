"""A server with locks and notifications, for the virtual loop."""

import contextlib
import random
from unittest import mock

from asyncpool.base.connector import ListenConnector
from tests.core.fakes import FakeConnector


class Server:
    def __init__(self):
        self.locks = {}  # key: the connection that has it
        self.channels = {}  # (connection, channel): callback

    def holder(self, key):
        conn = self.locks.get(key)
        return None if conn is None or has_ended(conn) else conn

    def held(self):
        return [key for key in self.locks if self.holder(key)]

    def notify(self, channel, payload):
        for (conn, name), deliver in list(self.channels.items()):
            if name == channel and not (conn.dead or conn.closed or conn.silent):
                deliver(channel, payload)


def has_ended(conn):
    """The server does not hear that a silent connection was closed."""
    return conn.dead or (conn.closed and not conn.silent)


class SessionConnector(FakeConnector, ListenConnector):
    """Its reset undoes nothing on the server, so that whatever is left there shows."""

    def __init__(self, server=None, **steps):
        super().__init__(**steps)
        self.server = server or Server()

    def is_closed(self, conn):
        return conn.dead or conn.closed

    async def prepare_for_locks(self, conn, timeout):
        async def end_session(other):
            await other.round_trip()
            conn.dead = True

        return end_session

    async def try_lock(self, conn, key):
        await conn.round_trip()
        assert self.server.holder(key) is not conn, "taken twice"
        if is_free := self.server.holder(key) is None:
            self.server.locks[key] = conn
        await self.step("try_lock")
        return is_free

    async def unlock(self, conn, key):
        await self.step("unlock")
        await conn.round_trip()
        if self.server.holder(key) is conn:
            del self.server.locks[key]

    async def listen(self, conn, channel, deliver):
        async def unlisten(_):
            await conn.round_trip()
            del self.server.channels[conn, channel]

        await self.step("listen")
        await conn.round_trip()
        self.server.channels[conn, channel] = deliver
        return unlisten

    async def execute_in_transaction(self, conn, sql):
        await self.step(sql.split()[0].lower() + "_savepoint")
        await conn.round_trip()


def lent(pool):
    """The one connection that is lent."""
    [lease] = pool._state.bag.lent.values()
    return lease.conn


@contextlib.contextmanager
def seeded(seed):
    jitter = random.Random(seed)
    with contextlib.ExitStack() as stack:
        for module in ("dedicated", "lock", "retry"):
            stack.enter_context(mock.patch(f"asyncpool.sql.{module}.random", jitter))
        yield jitter
