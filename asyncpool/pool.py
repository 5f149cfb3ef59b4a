"""The pool, as its users see it."""

from __future__ import annotations

import contextlib
import inspect
import os
import weakref
from collections.abc import AsyncIterator, Generator
from sys import _getframe
from types import MappingProxyType
from typing import Any, Self, Unpack

from asyncpool.base.config import (
    POOL_DEFAULT,
    Config,
    Options,
    Seconds,
    build_config,
    parse_seconds,
)
from asyncpool.base.connector import Conn, Connector
from asyncpool.base.errors import ConfigError, PoolError
from asyncpool.base.events import Events, Listener
from asyncpool.base.handle import Handle
from asyncpool.base.stats import CloseReason, Counters, Health, Holder, PoolStats
from asyncpool.core.diagnosis import holders_of
from asyncpool.core.engine import Engine
from asyncpool.core.health import check_health
from asyncpool.core.lease import Lease
from asyncpool.queries import Queries

_new_lease = Lease.new


class Pool(Queries[Conn]):
    """A pool of connections for one event loop. Make one with `create_pool`."""

    def __init__(self, connector: Connector[Conn], **options: Unpack[Options]) -> None:
        config = build_config({**connector.pool_options, **options})
        connector.configure(config)
        self._engine = Engine(config, connector, Counters(), Events(config.name))
        self._openers = 0
        _pools.add(self)

    @property
    def config(self) -> Config:
        """The options in force."""
        return self._engine.config

    @property
    def connector(self) -> Connector[Conn]:
        """The connector that makes this pool's connections."""
        return self._engine.connector

    @property
    def is_open(self) -> bool:
        """Whether the pool has been opened and has not begun to close."""
        engine = self._engine
        return (engine.started or engine.starts_on_demand) and not engine.stopping

    async def open(self) -> Self:
        """Start the pool on the running loop, and prove a connection as `open_timeout` says."""
        engine = self._engine
        if engine.started and (engine.stopping or engine.clock.loop.is_closed()):
            await self.close()
            if self._engine is engine:
                self._renew()
            engine = self._engine
        if not engine.started:
            engine.start()
        engine.require_own_loop()
        self._openers += 1
        try:
            try:
                await engine.prove()
            finally:
                self._openers -= 1
        except BaseException as error:
            if not self._openers:  # or the outcome is left to those that still wait
                if isinstance(error, Exception):
                    await engine.close()
                else:
                    engine.terminate()
            raise
        return self

    async def close(self) -> None:
        """Fail the waiters, give borrowers `close_timeout` to finish, and close every connection.

        If this is cancelled, the pool is terminated.
        """
        engine = self._engine
        if not engine.started or engine.clock.loop.is_closed():
            self.terminate()
        elif not engine.stopping or engine.bag.entries:
            engine.require_own_loop()
            await engine.close()

    def terminate(self) -> None:
        """Drop every connection now, lent or not."""
        engine = self._engine
        engine.starts_on_demand = False
        if engine.started:
            if not engine.clock.loop.is_closed():
                engine.require_own_loop()
            engine.terminate()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def acquire(self, *, timeout: Seconds = POOL_DEFAULT, label: object = None) -> Lease[Conn]:
        """Borrow a connection, with `async with` or with `await`.

        `timeout` overrides `acquire_timeout`. `label` names the borrower in diagnoses.
        """
        engine = self._engine
        if timeout is POOL_DEFAULT:
            return _new_lease(engine, engine.config.acquire_timeout, label, _getframe(1))
        return _new_lease(engine, parse_seconds("timeout", timeout), label, _getframe(1))

    async def release(self, conn: Conn) -> None:
        """Give back a connection from `await pool.acquire()`. Doing so twice is harmless."""
        self._lease_of(conn).release()

    def stats(self) -> PoolStats:
        """Take a snapshot of the gauges and totals. Safe to call from any thread."""
        engine = self._engine
        bag, config = engine.bag, engine.config
        in_use = max(bag.in_use, 0)  # another thread can catch an entry between two states
        writers = 0 if engine.turn is None else len(engine.turn.line.waiters)
        closes = MappingProxyType(dict(engine.counters.closes))
        return PoolStats(
            name=config.name,
            max_size=config.max_size,
            min_idle=config.min_idle,
            size=bag.spare + in_use,
            idle=len(bag.idle),
            in_use=in_use,
            waiting=len(bag.waiters) + writers,
            connecting=len(bag.connecting),
            checking=len(bag.checking),
            resetting=len(bag.resetting),
            closing=len(bag.closing),
            **{**vars(engine.counters), "closes": closes},
        )

    def holders(self) -> list[Holder]:
        """List who holds each lent connection and where they are now, the longest held first."""
        return holders_of(self._engine)

    async def health(self, *, timeout: Seconds = 2) -> Health:
        """Find out, within `timeout`, whether the pool can give a working connection."""
        return await check_health(self._engine, parse_seconds("timeout", timeout))

    def add_listener(self, listener: Listener) -> None:
        """Start telling `listener` of this pool's events."""
        for event in vars(Listener):
            if inspect.iscoroutinefunction(getattr(listener, event, None)):
                raise ConfigError(f"{type(listener).__name__}.{event} must not be async")
        self._engine.events.listeners += (listener,)
        self._engine.refresh()

    def remove_listener(self, listener: Listener) -> None:
        """Stop telling `listener` of this pool's events."""
        events = self._engine.events
        events.listeners = tuple(other for other in events.listeners if other is not listener)
        self._engine.refresh()

    def suspend(self) -> None:
        """Stop lending and connecting. Borrowers wait, each until its own deadline."""
        self._engine.require_open()
        self._engine.set_paused(True)

    def resume(self) -> None:
        """Lend again after `suspend`."""
        self._engine.require_open()
        self._engine.set_paused(False)

    def evict(self, conn: Conn) -> None:
        """Have a borrowed connection closed and replaced when it is released."""
        self._lease_of(conn).discard()

    async def expire_connections(self) -> None:
        """Replace every connection: the idle ones now, the lent ones as they come back."""
        self._engine.require_open()
        self._engine.upkeep.expire_generation(CloseReason.EXPIRED)

    def reconfigure(self, **options: Unpack[Options]) -> None:
        """Change options, with effect at once. If one is refused, none is changed.

        New `connect_args`, `settings`, `init` or `reset` replace every connection.
        """
        engine = self._engine
        config = engine.config.changed(options)
        for fixed in ("name", "pgbouncer"):
            if getattr(config, fixed) != getattr(engine.config, fixed):
                raise ConfigError(f"{fixed} cannot be changed once the pool has been created")
        if engine.started and not engine.stopping:
            engine.require_own_loop()
        engine.connector.configure(config)
        engine.reconfigure(config)

    def __repr__(self) -> str:
        stats = self.stats()
        state = f"{stats.in_use} in use, {stats.idle} idle, {stats.waiting} waiting"
        return f"<Pool {stats.name}: {state if self.is_open else 'closed'}>"

    def _lease_of(self, conn: object) -> Lease[Conn]:
        lease = conn._lease if isinstance(conn, Handle) else None
        if not isinstance(lease, Lease) or lease.engine.events is not self._engine.events:
            raise PoolError(f"this {type(conn).__name__} was not borrowed from {self.config.name}")
        return lease

    def _renew(self) -> None:
        old = self._engine
        self._engine = Engine(old.config, old.connector, old.counters, old.events)

    @contextlib.asynccontextmanager
    async def _served_by(self, connector: Connector[Any], config: Config) -> AsyncIterator[None]:
        """For `asyncpool.testing`: lend another connector's connections for a while."""
        connector.configure(config)
        own = self._engine
        self._engine = Engine(config, connector, Counters(), own.events)
        try:
            async with self:
                yield
        finally:
            self._engine = own

    def _start_afresh_after_fork(self) -> None:
        inherited = self._engine
        if inherited.started:
            import ctypes

            # Finalizers would say goodbye on the parent's sockets, so none of it is ever freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
            self._renew()
            self._engine.starts_on_demand = not inherited.stopping or inherited.outlived_loop
            inherited.disown("it belongs to the process that forked this one")


def _after_fork() -> None:
    for pool in _pools:
        pool._start_afresh_after_fork()


_pools: weakref.WeakSet[Pool[Any]] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
