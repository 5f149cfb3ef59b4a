"""`run_transaction` and `join=True` where the outcome depends on timing, on the virtual clock."""

import asyncio
import contextlib

import pytest

from asyncpool import ConfigError, ConnectionReleased, UncommittedWork
from tests.core.fakes import explode, hang
from tests.core.virtual import full_pool, now, settle, started, use, virtual
from tests.sql.fakes import SessionConnector, lent


class Conflict(Exception):
    sqlstate = "40001"


async def conflict(conn=None):
    raise Conflict


async def lose_connection():
    raise ConnectionResetError


@pytest.mark.parametrize(
    ("options", "limit"),
    [({}, 10), ({"timeout": None}, 10), ({"timeout": 2}, 2), ({"retry_for": "60"}, 60)],
)
@virtual
async def test_retries_end_with_the_last_error(options, limit):
    pool, connector = await full_pool()
    began = now()
    with pytest.raises(Conflict):
        await pool.run_transaction(conflict, **options)
    assert limit - 0.51 <= now() - began <= limit + 0.01
    assert 3 < connector.calls["begin"] < 15 * limit


@pytest.mark.parametrize(
    ("step", "fault", "repeats"),
    [
        ("begin", lose_connection, True),
        ("begin", explode, False),
        ("commit", conflict, True),
        ("commit", lose_connection, False),
        ("commit", explode, False),
    ],
)
@virtual
async def test_what_is_repeated(step, fault, repeats):
    pool, connector = await full_pool()
    connector.once[step] = fault
    with contextlib.nullcontext() if repeats else pytest.raises((OSError, RuntimeError)):
        await pool.run_transaction(lambda conn: conn.begin("row"))
    assert (connector.calls["begin"], connector.committed) == (1 + repeats, ["row"] * repeats)


@virtual
async def test_a_network_error_of_the_works_own_is_not_repeated():
    pool, connector = await full_pool()
    with pytest.raises(ConnectionResetError):
        await pool.run_transaction(lambda conn: lose_connection())
    assert connector.calls["begin"] == 1
    with pytest.raises(ConfigError, match="async function"):
        await pool.run_transaction("select 1")


@virtual
async def test_joined_work_is_repeated_by_the_outermost_call_alone():
    pool, connector = await full_pool(SessionConnector())
    outcomes = [None, Conflict()]

    async def inner(conn):
        if error := outcomes.pop():
            raise error

    await pool.run_transaction(lambda _: pool.run_transaction(inner, join=True), join=True)
    assert (connector.calls["begin"], connector.calls["savepoint_savepoint"]) == (2, 2)


@pytest.mark.parametrize("fault", [hang, explode])
@virtual
async def test_a_joined_block_that_cannot_be_undone_ends_the_transaction(fault):
    pool, connector = await full_pool(SessionConnector())
    connector.once["rollback_savepoint"] = fault
    with pytest.raises(UncommittedWork, match="could not be undone"):
        async with pool.transaction():
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(1), pool.transaction(join=True) as conn:
                    await conn.begin("half")
                    await hang()
    assert connector.committed == []


@virtual
async def test_an_unfinished_generator_cannot_commit_half_a_block():
    pool, connector = await full_pool(SessionConnector())

    async def rows():
        async with pool.transaction(join=True) as conn:
            await conn.begin("half")
            yield

    async with pool.transaction(), contextlib.aclosing(rows()) as closed_in_time:
        await anext(closed_in_time)
    assert connector.calls["rollback_savepoint"] == 1
    connector.committed.clear()
    with pytest.raises(UncommittedWork, match="out of order"):
        async with pool.transaction():
            await anext(rows())
            await settle()
    assert connector.committed == []


@virtual
async def test_a_transaction_that_was_taken_away_is_not_replaced_by_a_new_one():
    pool, _ = await full_pool(SessionConnector(), max_size=1, max_checkout_time=1)
    with pytest.raises(ConnectionReleased, match="overdue"):
        async with pool.transaction():
            await (await started(use(pool)))
            await pool.transaction(join=True).__aenter__()


@virtual
async def test_the_innermost_transaction_on_the_same_pool_is_joined():
    pool, _ = await full_pool(SessionConnector())
    other, _ = await full_pool(SessionConnector())
    async with pool.transaction(join=True) as first, other.transaction(join=True) as elsewhere:
        assert lent(pool) is not lent(other)
        async with pool.transaction() as second, pool.transaction(join=True) as joined:
            assert joined is second is not first
        async with pool.transaction(join=True) as joined:
            assert joined is first is not elsewhere
    assert not pool._transactions


@virtual
async def test_options_must_agree():
    pool, _ = await full_pool(SessionConnector())
    outer = {"readonly": True, "isolation": "serializable", "settings": {"a": 1, "b": 2}}
    async with pool.transaction(**outer):
        for same in ({}, outer, {"isolation": "SERIALIZABLE", "settings": {"a": "1"}}):
            async with pool.transaction(join=True, **same):
                pass
        for option, value in [
            ("readonly", False),
            ("deferrable", True),
            ("isolation", "read_committed"),
            ("settings", {"a": 2}),
            ("settings", {"c": 1}),
        ]:
            with pytest.raises(ConfigError, match=f"differ in `{option}`"):
                await pool.transaction(join=True, **{option: value}).__aenter__()


@virtual
async def test_a_savepoint_that_a_cancellation_left_is_never_rolled_back_to():
    class Stack(SessionConnector):
        """Runs each statement, and may then be slow to answer."""

        async def execute_in_transaction(self, conn, sql):
            command, name = sql.split()[0], sql.split()[-1]
            if command == "SAVEPOINT":
                savepoints.append((name, len(conn.writes)))
            else:
                index = max(n for n, (other, _) in enumerate(savepoints) if other == name)
                if command == "ROLLBACK":
                    del conn.writes[savepoints[index][1] :]
                del savepoints[index + (command == "ROLLBACK") :]
            await self.step(command)

    savepoints = []
    pool, connector = await full_pool(Stack())
    with pytest.raises(UncommittedWork):
        async with pool.transaction() as conn:
            for slow in ("SAVEPOINT", "RELEASE"):
                await conn.begin("row")
                connector.once[slow] = hang
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(1), pool.transaction(join=True):
                        pass
    assert connector.committed == []
