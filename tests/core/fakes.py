"""A connector whose every step can be made slow, failing or stuck."""

import asyncio
from collections import Counter

from asyncpool import Connector, Fault, Listener, SqlConnector


class ReadOnly(Exception):
    """The fake server has been demoted."""


async def hang():
    await asyncio.Event().wait()


async def refuse():
    raise ConnectionRefusedError("nobody home")


async def explode():
    raise RuntimeError("boom")


async def raise_cancelled():
    raise asyncio.CancelledError


async def swallow_cancel():
    """Hang, and carry on as if nothing had happened when cancelled."""
    try:
        await hang()
    except asyncio.CancelledError:
        return


def takes(seconds):
    return lambda: asyncio.sleep(seconds)


class FakeConnection:
    def __init__(self, number, arguments):
        self.number = number
        self.arguments = arguments
        self.closed = self.dead = self.silent = False
        self.dirty = self.in_transaction = False
        self.busy = False  # stays set if a query is abandoned: its reply is still to come
        self.writes = []

    @property
    def is_clean(self):
        return not (self.dirty or self.in_transaction or self.busy)

    async def query(self, seconds=0):
        self.dirty = self.busy = True
        await self.round_trip()
        await asyncio.sleep(seconds)
        self.busy = False
        return self.number

    async def begin(self, *writes):
        self.in_transaction = True
        self.writes += writes

    async def fail(self, error):
        raise error

    async def round_trip(self):
        if self.silent:
            await hang()
        if self.dead or self.closed:
            raise ConnectionResetError("the peer is gone")


class BareConnector(Connector):
    """Only the two methods that are required."""

    def __init__(self, **steps):
        self.steps = steps  # step name: async function that runs at its start
        self.once = {}  # the same, for the next call alone
        self.calls = Counter()
        self.made = []
        self.connect_times = []
        self.misuse = []

    @property
    def live(self):
        return [conn for conn in self.made if not conn.closed]

    async def step(self, name):
        self.calls[name] += 1
        await (self.once.pop(name, None) or self.steps.get(name) or takes(0))()

    async def connect(self, **arguments):
        self.connect_times.append(asyncio.get_running_loop().time())
        await self.step("connect")
        self.made.append(FakeConnection(len(self.made), arguments))
        return self.made[-1]

    async def close(self, conn):
        if conn.closed:
            self.misuse.append(f"connection {conn.number} was closed twice")
        await self.step("close")
        conn.closed = True


class FakeConnector(BareConnector, SqlConnector):
    def __init__(self, **steps):
        super().__init__(**steps)
        self.committed = []

    def abort(self, conn):
        self.calls["abort"] += 1
        conn.closed = True

    async def ping(self, conn):
        await self.step("ping")
        await conn.round_trip()

    async def set_baseline(self, conn):
        await self.step("set_baseline")
        conn.dirty = False

    async def rollback(self, conn):
        await self.step("rollback")
        await conn.round_trip()
        conn.in_transaction, conn.writes = False, []
        if self.config.reset != "session":
            conn.dirty = False

    async def reset(self, conn):
        await self.step("reset")
        conn.dirty = False

    def in_transaction(self, conn):
        return conn.in_transaction

    async def has_uncommitted_writes(self, conn):
        await self.step("has_uncommitted_writes")
        return bool(conn.writes)

    def classify(self, conn, error):
        return Fault.FAILOVER if isinstance(error, ReadOnly) else super().classify(conn, error)

    async def begin(self, conn, readonly, isolation, settings):
        await conn.begin()
        await self.step("begin")

    async def commit(self, conn):
        await self.step("commit")
        self.committed += conn.writes
        conn.in_transaction, conn.writes = False, []

    async def execute(self, conn, sql, args):
        return await conn.query()

    executemany = fetch = fetchrow = fetchval = execute


class QuickConnector(FakeConnector):
    """Resets without waiting where it can, as a pipelining driver does."""

    def try_reset(self, conn, whole_session):
        if conn.in_transaction:
            return False
        conn.dirty = False
        return True


class FakeWriteLock:
    """A lock that nobody outside the pool's queue ever holds."""

    def is_known_to_write(self, sql):
        return False

    def raise_if_held_by(self, conn):
        pass

    def set_deadline_check(self, conn, check):
        pass


class SingleWriterConnector(FakeConnector):
    write_lock = FakeWriteLock()


class Recorder(Listener):
    """Keeps the details of each event, and passes them to any reaction given for it."""

    def __init__(self, **reactions):
        self.seen = {event: [] for event in vars(Listener) if event.startswith("on_")}
        for event in self.seen:
            setattr(self, event, self._recording(event, reactions.get(event, lambda _: None)))

    def _recording(self, event, react):
        def record(detail):
            self.seen[event].append(detail)
            react(detail)

        return record
