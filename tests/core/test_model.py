"""Random histories. The virtual loop checks the invariants on every turn of each."""

import asyncio
import contextlib

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from asyncpool import PoolError
from tests.core import fakes
from tests.core.invariants import check_always, check_closed
from tests.core.virtual import full_pool, shut, spawn, use, virtual_loop

_OPTIONS = st.fixed_dictionaries(
    {"max_size": st.integers(1, 3), "close_timeout": st.just(0.5)},
    optional={
        "min_idle": st.integers(0, 1),
        "max_idle": st.integers(1, 2),
        "max_uses": st.just(2),
        "max_waiters": st.integers(0, 3),
        "validate_after": st.sampled_from([0, None]),
        "max_lifetime": st.just(1),
        "idle_timeout": st.just(0.4),
        "keepalive": st.just(0.7),
        "max_checkout_time": st.just(0.3),
    },
)
_CONNECTORS = (fakes.FakeConnector, fakes.QuickConnector, fakes.SingleWriterConnector)
_TROUBLE = (fakes.hang, fakes.refuse, fakes.explode, fakes.raise_cancelled, fakes.takes(0.2))
_WORK = ("nothing", "query", "open transaction", "transaction", "nested", "evict", "failover")


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.loop = self.stack.enter_context(virtual_loop())
        self.pool = None
        self.borrowers = []  # each a task, and the event that lets it finish
        self.owners = set()

    def run(self, action):
        async def step():
            action()

        self.loop.run_until_complete(step())

    @initialize(options=_OPTIONS, connector=st.sampled_from(_CONNECTORS))
    def create(self, options, connector):
        self.pool, self.connector = self.loop.run_until_complete(full_pool(connector(), **options))

    async def borrower(self, work, timeout, finish):
        pool = self.pool
        borrow = pool.transaction if work == "transaction" else pool.acquire
        with contextlib.suppress(PoolError, OSError, fakes.ReadOnly):
            async with borrow(timeout=timeout) as conn:
                number = conn.number
                assert number not in self.owners
                assert work == "transaction" or self.connector.made[number].is_clean
                self.owners.add(number)
                try:
                    if work == "query":
                        await conn.query(0.01)
                    elif work == "open transaction":
                        await conn.begin("row")
                    elif work == "nested":
                        await use(pool)
                    elif work == "evict":
                        pool.evict(conn)
                    elif work == "failover":
                        await conn.fail(fakes.ReadOnly())
                    await finish.wait()
                finally:
                    self.owners.remove(number)

    @rule(works=st.lists(st.sampled_from(_WORK), min_size=1, max_size=4), data=st.data())
    def borrow(self, works, data):
        timeout = data.draw(st.sampled_from([0, 0.2, 5, None]))

        def start():
            for work in works:
                finish = asyncio.Event()
                self.borrowers.append((spawn(self.borrower(work, timeout, finish)), finish))

        self.run(start)

    @precondition(lambda self: self.borrowers)
    @rule(ends=st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=3))
    def finish_or_cancel(self, ends):
        for index, cancel in ends:
            task, finish = self.borrowers[index % len(self.borrowers)]
            self.run(task.cancel if cancel else finish.set)

    @rule(seconds=st.sampled_from([0, 0.001, 0.05, 0.3, 1.1]))
    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    @rule(
        step=st.sampled_from(["connect", "set_baseline", "ping", "rollback", "reset", "close"]),
        trouble=st.sampled_from([*_TROUBLE, fakes.swallow_cancel]),
    )
    def sabotage(self, step, trouble):
        self.connector.once[step] = trouble

    @rule(how=st.sampled_from(["dead", "silent"]))
    def lose_connections(self, how):
        for conn in self.connector.live:
            setattr(conn, how, True)

    @precondition(lambda self: self.pool.is_open)
    @rule(control=st.sampled_from(["suspend", "resume", "expire", "freeze", "health", 1, 2, 4]))
    def steer(self, control):
        pool = self.pool
        if control in ("suspend", "resume"):
            self.run(lambda: pool.is_open and getattr(pool, control)())
        elif control == "expire":
            with contextlib.suppress(PoolError):
                self.loop.run_until_complete(pool.expire_connections())
        elif control == "freeze":
            self.loop.wall_offset += 60
        elif control == "health":
            self.run(lambda: spawn(pool.health()))
        else:
            self.run(lambda: pool.reconfigure(max_size=control))

    @rule(terminate=st.booleans())
    def close_and_reopen(self, terminate):
        self.loop.run_until_complete(shut(self.pool, terminate=terminate))
        check_closed(self.pool)
        self.connector.once.clear()
        self.loop.run_until_complete(self.pool.open())

    @invariant()
    def holds(self):
        check_always(self.pool)
        for task, _ in self.borrowers:
            if task.done() and not task.cancelled():
                task.result()
        self.borrowers = [pair for pair in self.borrowers if not pair[0].done()]

    async def recover(self):
        """Whatever happened, every borrower ends and every slot can be had again."""
        self.connector.once.clear()
        self.pool.resume()
        for task, _ in self.borrowers:
            task.cancel()
        await asyncio.sleep(15)
        assert all(task.done() for task, _ in self.borrowers)
        assert self.pool.stats().in_use == self.pool.stats().waiting == 0
        self.pool.reconfigure(max_waiters=None, max_checkout_time=None)
        size = self.pool.config.max_size
        held = [await self.pool.acquire() for _ in range(size)]
        assert len({conn.number for conn in held}) == size
        for conn in held:
            await self.pool.release(conn)

    def teardown(self):
        with self.stack:
            if self.pool is not None:
                self.loop.run_until_complete(self.recover())


TestPoolMachine = PoolMachine.TestCase
TestPoolMachine.settings = settings(
    max_examples=150,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
