"""`Pool.listen`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from asyncpool.base.clock import NEVER
from asyncpool.base.connector import ListenConnector
from asyncpool.base.errors import ConfigError, PoolClosed
from asyncpool.base.parsing import count_parser
from asyncpool.core.engine import Engine
from asyncpool.core.lease import Lease
from asyncpool.sql.dedicated import Block, DedicatedConnection

_LONGEST_CHANNEL = 63  # in bytes; the server would cut a longer name short
_parse_count = count_parser(1)


@dataclass(frozen=True, slots=True)
class Notification:
    """One NOTIFY. A `payload` of None means that some on this channel may have been missed."""

    channel: str
    payload: str | None


class _Consumer(Block):
    """One block's buffer, and the iterator that the block is given."""

    def __init__(self, channels: Sequence[str], limit: int, caller: FrameType) -> None:
        super().__init__(caller)
        self.channels = dict.fromkeys(channels)
        self._limit = limit
        # Not anyio's memory stream, which loses an item if asyncio cancels its receiver just then.
        self._buffer: asyncio.Queue[Notification | Exception] = asyncio.Queue()
        self._last_gaps: dict[str, Notification] = {}  # unread, and last of their channel

    def put(self, channel: str, payload: str | None) -> None:
        if payload is not None and self._buffer.qsize() < self._limit:
            self._last_gaps.pop(channel, None)
            self._buffer.put_nowait(Notification(channel, payload))
        elif channel not in self._last_gaps:
            self._last_gaps[channel] = gap = Notification(channel, None)
            self._buffer.put_nowait(gap)

    def end(self, error: Exception) -> None:
        self._buffer.put_nowait(error)

    def __aiter__(self) -> _Consumer:
        return self

    async def __anext__(self) -> Notification:
        item = await self._buffer.get()
        if isinstance(item, Exception):
            self.end(item)  # for the next call
            raise item
        if self._last_gaps.get(item.channel) is item:
            del self._last_gaps[item.channel]
        return item


class Channels(DedicatedConnection[_Consumer, ListenConnector[Any]]):
    """The channels that one pool's blocks listen to."""

    feature = "listen()"

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._consumers: dict[str, dict[_Consumer, None]] = {}  # by channel
        self._unlisten: dict[str, Callable[[Any], Awaitable[object]]] = {}  # what the session has
        self._has_gap: set[str] = set()  # until the next session listens to them

    def __str__(self) -> str:
        return f"listen({', '.join(self._consumers)})"

    @property
    def connector(self) -> ListenConnector[Any]:
        connector = self.state.connector
        if not isinstance(connector, ListenConnector):
            raise ConfigError(
                f"listen() needs PostgreSQL; this pool has {type(connector).__name__}"
            )
        return connector

    @asynccontextmanager
    async def listen(
        self, channels: Sequence[str], buffer: int, caller: FrameType
    ) -> AsyncIterator[AsyncIterator[Notification]]:
        _check_channels(channels)
        consumer = _Consumer(channels, _parse_count("buffer", buffer) or 1, caller)
        self.enter(consumer)
        for channel in consumer.channels:
            self._consumers.setdefault(channel, {})[consumer] = None
        failure = None
        try:
            if not await self.wait_until_ready(consumer, limit := self.first_answer_timeout):
                raise self.timeout_error(limit)
            yield consumer
        except BaseException as error:
            failure = error
            raise
        finally:
            for channel in consumer.channels:
                del self._consumers[channel][consumer]
                if not self._consumers[channel]:
                    del self._consumers[channel]
                    self._has_gap.discard(channel)
            consumer.end(StopAsyncIteration())
            await self.leave(consumer, failure)

    def _deliver(self, channel: str, payload: str | None) -> None:
        for consumer in self._consumers.get(channel, ()):
            if consumer.is_ready and channel not in self._has_gap:
                consumer.put(channel, payload)

    async def update(self) -> float:
        for channel in self._unlisten.keys() - self._consumers.keys():
            await self.call(self._unlisten.pop(channel))
        for channel in self._consumers.keys() - self._unlisten.keys():
            await self._listen_to(channel)
        for consumer in self.blocks:
            if consumer.channels.keys() <= self._unlisten.keys():
                consumer.answer()
        return NEVER

    async def _listen_to(self, channel: str) -> None:
        try:
            self._unlisten[channel] = await self.call(self.connector.listen, channel, self._deliver)
        except Exception as error:
            consumers = self._consumers.get(channel, {})
            if not self.is_connected or any(consumer.is_ready for consumer in consumers):
                raise
            for consumer in consumers:  # the server has refused this channel, not the others
                consumer.answer(error)
        # Only now, or what is sent while a consumer catches up could be missed too.
        if channel in self._has_gap:
            self._has_gap.remove(channel)
            self._deliver(channel, None)

    def lost(self, error: Exception) -> None:
        self._unlisten.clear()
        self._has_gap = set(self._consumers)
        if isinstance(error, PoolClosed | ConfigError):
            for consumer in self.blocks:
                consumer.end(error)

    def must_move(self, lease: Lease[Any]) -> bool:
        # Age alone is no reason, as each move is a gap.
        return lease.is_outdated


def _check_channels(channels: Sequence[str]) -> None:
    if not channels:
        raise ConfigError('listen() needs at least one channel, as in listen("jobs", "alerts")')
    for name in channels:
        if (
            not isinstance(name, str)
            or "\0" in name
            or not 0 < len(name.encode()) <= _LONGEST_CHANNEL
        ):
            raise ConfigError(
                f"a channel's name must be text of 1 to {_LONGEST_CHANNEL} bytes, with no NUL; "
                f"got {name!r}"
            )
