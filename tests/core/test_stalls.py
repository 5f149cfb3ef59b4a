"""When the pool asks about a call that gets no answer, and when it gives up."""

import asyncio

import pytest

from asyncpool import PoolGroup
from asyncpool.base.stalls import Backend, Findings, StallProbe
from tests.core.fakes import FakeConnector, hang, refuse, takes
from tests.core.virtual import closes, full_pool, now, spawn, use, virtual


class Probe(StallProbe):
    """The server is idle for a connection that is `silent`, and at work for any other."""

    def __init__(self, connector):
        self._connector = connector
        self.looks, self.ended = [], []
        self.is_greeting = False

    def progress(self, conn):
        return 0 if conn.busy else None

    def bytes_received(self, conn):
        return 0

    def address(self, conn):
        return "db"

    def backend(self, conn):
        return Backend("db", conn.number)

    async def connect(self, address, arguments):
        return await self._connector.connect(**arguments)

    async def greets(self, address):
        return self.is_greeting

    def is_unanswered(self, error):
        return isinstance(error, TimeoutError)

    async def inspect(self, other, conns):
        await other.round_trip()
        await self._connector.step("inspect")
        self.looks.append(len(conns))
        return Findings(lost={conn: "it is idle" for conn in conns if conn.silent})

    def connection_error(self, message):
        return ConnectionError(message)

    async def end_session(self, other, conn):
        await self._connector.step("end_session")
        self.ended.append(conn)


class ProbedConnector(FakeConnector):
    def __init__(self, **steps):
        super().__init__(**steps)
        self.stall_probe = Probe(self)

    async def connect(self, **arguments):
        conn = await super().connect(**arguments)

        async def round_trip():
            while conn.silent and not conn.closed:
                await asyncio.sleep(0.05)
            if conn.closed:
                raise ConnectionResetError

        async def query(seconds=0, run=conn.query):
            await run(seconds)
            if conn.closed:  # it was cut while the server was at work
                raise ConnectionResetError

        conn.round_trip, conn.query = round_trip, query
        return conn

    def silence(self, *, new_ones_too=False):
        for conn in self.live:
            conn.silent = True
        if new_ones_too:
            self.steps["connect"] = hang


async def time_to_fail(pool, delay=0):
    async with pool.acquire() as conn:
        await asyncio.sleep(delay)
        began = now()
        with pytest.raises(ConnectionError, match=r"stall_timeout.*unknown"):
            await conn.query()
    return now() - began


@pytest.mark.parametrize("new_ones_too", [False, True])
@pytest.mark.parametrize(("timeout", "spares"), [(2, 2), (15, 0), (15, 2), (40, 0)])
@virtual
async def test_each_call_fails_just_within_the_timeout(timeout, new_ones_too, spares):
    delays = [timeout * part for part in (0, 0.07, 0.11, 0.16, 0.3, 0.55, 0.9)]
    options = {"max_size": len(delays) + spares, "stall_timeout": timeout}
    pool, connector = await full_pool(ProbedConnector(), **options)
    connector.silence(new_ones_too=new_ones_too)
    for took in await asyncio.gather(*(time_to_fail(pool, delay) for delay in delays)):
        assert 0.89 * timeout <= took <= timeout
    await asyncio.sleep(2)
    assert closes(pool)["broken"] == len(delays)
    assert len(connector.stall_probe.ended) == (0 if new_ones_too else len(delays))


@pytest.mark.parametrize("mishap", [refuse, hang])
@virtual
async def test_an_abandoned_session_is_ended_though_the_first_attempt_fails(mishap):
    pool, connector = await full_pool(ProbedConnector(), max_size=1)
    connector.silence()
    connector.once["end_session"] = mishap
    await time_to_fail(pool)
    await asyncio.sleep(30)
    assert len(connector.stall_probe.ended) == 1


@virtual
async def test_a_session_that_cannot_be_ended_is_given_up():
    pool, connector = await full_pool(ProbedConnector(end_session=refuse), max_size=1)
    connector.silence()
    await time_to_fail(pool)
    await asyncio.sleep(300)
    assert connector.calls["end_session"] < 20


@virtual
async def test_a_blocked_loop_uses_up_none_of_the_timeout():
    pool, connector = await full_pool(ProbedConnector(), max_size=1)
    connector.once["connect"] = takes(200)
    pool.reconfigure(connect_timeout=1000)
    call = spawn(use(pool, 250))
    await asyncio.sleep(3)
    for _ in range(50):
        asyncio.get_running_loop().now += 4
        await asyncio.sleep(0.01)
    await call


@virtual
async def test_a_group_has_one_extra_connection_unless_they_get_no_answer():
    connectors = [ProbedConnector(inspect=takes(0.1)) for _ in range(40)]
    async with PoolGroup(connectors.__getitem__, max_total=40, max_size=1) as group:
        pools = [group[key] for key in range(40)]
        slow = asyncio.gather(*(use(pool, 30) for pool in pools))
        while not slow.done():
            assert sum(len(connector.live) for connector in connectors) <= 41
            await asyncio.sleep(0.05)
        await slow
        await asyncio.gather(*(use(pool) for pool in pools))
        for connector in connectors:
            connector.silence(new_ones_too=True)
        assert max(await asyncio.gather(*map(time_to_fail, pools))) <= 15


@virtual
async def test_quick_calls_cause_no_look_and_slow_ones_share_a_few():
    pool, connector = await full_pool(ProbedConnector(), max_size=3)
    for _ in range(20):
        await use(pool, 0.9)
    assert connector.stall_probe.looks == []
    await asyncio.gather(*(use(pool, 60) for _ in range(3)))
    assert connector.stall_probe.looks == [3] * 15
    assert len(connector.live) == 3


@pytest.mark.parametrize(
    "steps", [{"connect": refuse}, {"connect": takes(9)}, {"inspect": hang}, {"close": hang}]
)
@virtual
async def test_any_answer_is_a_sign_of_life(steps):
    pool, connector = await full_pool(ProbedConnector(), max_size=1)
    connector.steps = steps
    await use(pool, 100)
    connector.steps = {}


@virtual
async def test_slow_logins_to_a_server_that_answers_neither_cut_nor_hide_a_stall():
    pool, connector = await full_pool(ProbedConnector(), max_size=1)
    connector.stall_probe.is_greeting, connector.steps["connect"] = True, hang
    await use(pool, 50)
    connector.steps["connect"] = takes(5)
    call = spawn(time_to_fail(pool, delay=10))
    await asyncio.sleep(5)
    connector.silence()
    assert await call < 20


@virtual
async def test_a_connect_args_function_that_hangs_says_nothing_of_the_server():
    calls = iter([takes(0)])

    async def connect_args():
        await next(calls, hang)()
        return {}

    pool, _ = await full_pool(ProbedConnector(), max_size=1, connect_args=connect_args)
    await use(pool, 100)


@virtual
async def test_a_silence_that_ends_in_time_is_forgotten():
    pool, connector = await full_pool(ProbedConnector(), max_size=1)
    call = spawn(use(pool, 100))
    for _ in range(3):
        connector.made[0].silent = True
        await asyncio.sleep(8)
        connector.made[0].silent = False
        await asyncio.sleep(8)
    await call


@virtual
async def test_none_turns_it_off_until_reconfigured():
    pool, connector = await full_pool(ProbedConnector(), max_size=1, stall_timeout=None)
    connector.silence()
    call = spawn(time_to_fail(pool))
    await asyncio.sleep(100)
    pool.reconfigure(stall_timeout="5")
    assert 100 < await call <= 105


@virtual
async def test_closing_ends_a_look():
    pool, connector = await full_pool(ProbedConnector(), max_size=1)
    connector.silence(new_ones_too=True)
    call = spawn(use(pool))
    await asyncio.sleep(3)
    assert connector.calls["connect"] == 2
    await pool.close()
    assert not pool._state.tasks
    with pytest.raises(ConnectionResetError):
        await call
