"""Choosing among the hosts of a connection string, so that a silent one holds up no other."""

from __future__ import annotations

import asyncio
import math
import random
import re
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from enum import IntEnum, auto
from typing import Generic, NamedTuple, TypeVar

from asyncpool.base.errors import ConfigError
from asyncpool.drivers.urls import split_hosts

Conn = TypeVar("Conn")

# Seconds before the next server is tried as well. The order of the hosts is a preference, and is
# given time, unless only the primary will do.
_ATTEMPT_DELAY, _PRIMARY_ATTEMPT_DELAY = 1.0, 0.25
_CANCEL_TIMEOUT = 0.25
_PRIMARY_TARGETS = ("primary", "read-write")

#: If this is an address and port that has been connected to before, no other is tried.
only_address: ContextVar[object] = ContextVar("asyncpool.only_address", default=None)


class Server(NamedTuple):
    """One place to connect to, and the `target_session_attrs` that it must have."""

    host: str  # for certificates and the password file; empty for the driver's default
    port: int
    address: str  # an IP address, where one is known
    target: str

    def __str__(self) -> str:
        name = self.host or self.address or "the default host"
        label = f"[{name}]:{self.port}" if ":" in name else f"{name}:{self.port}"
        return label if self.address in ("", name) else f"{label} ({self.address})"


class Failure(IntEnum):
    """How far a failed attempt got."""

    UNREACHABLE = auto()
    UNSUITABLE = auto()  # starting up, the wrong kind of server, or a bad certificate
    REFUSED = auto()  # it would not let this client log in


def count_hosts(keywords: Mapping[str, str]) -> int:
    """How many hosts are listed, before defaults are filled in and names are looked up."""
    return (keywords.get("host") or keywords.get("hostaddr", "")).count(",") + 1


def list_servers(keywords: Mapping[str, str]) -> list[Server]:
    """Pair up libpq's lists `host`, `hostaddr` and `port`."""
    addresses = keywords.get("hostaddr", "").replace(" ", "").split(",")
    names = keywords.get("host") or "," * (len(addresses) - 1)
    hosts = split_hosts(names, keywords.get("port", ""))
    if addresses == [""]:
        addresses *= len(hosts)
    if len(addresses) != len(hosts):
        raise ConfigError(f"hostaddr has {len(addresses)} addresses for {len(hosts)} hosts.")
    target = keywords.get("target_session_attrs", "any")
    return [
        Server(host.name, host.port or 5432, address, target)
        for host, address in zip(hosts, addresses, strict=True)
    ]


class HostSelector(Generic[Conn]):
    """Tries servers in order, with overlapping attempts, and keeps the first connection made."""

    def __init__(
        self,
        classify: Callable[[BaseException], Failure],
        discard: Callable[[Conn], None],
        *,
        resolves_names: bool = True,
    ) -> None:
        self._classify = classify
        self._discard = discard
        self._resolves_names = resolves_names
        self._last_primary: tuple[Server, ...] = ()  # with its address, and without
        self._reached: dict[object, Server] = {}  # by address and port

    async def connect(
        self,
        keywords: Mapping[str, str],
        connect: Callable[[Server], Awaitable[Conn]],
        timeout: float | None,
    ) -> Conn:
        """Connect to a server that `keywords` allow, giving each `timeout` seconds."""
        untried = self._ordered(list_servers(keywords), keywords)
        if (server := self._reached.get(only_address.get())) is not None:
            if not any((each.host, each.port) == (server.host, server.port) for each in untried):
                raise LookupError(f"the pool no longer connects to {server}")
            untried = [server._replace(target="any")]
        target = untried[0].target
        if target == "prefer-standby":
            untried = [s._replace(target=kind) for kind in ("standby", "any") for s in untried]
        tried: list[Server] = []  # the server of each task
        tasks: list[asyncio.Task[Conn]] = []

        async def attempt(position: int) -> Conn:
            try:
                async with asyncio.timeout(timeout) as deadline:
                    if self._resolves_names and _needs_lookup(tried[position]):
                        # Each of the name's addresses counts as a host.
                        found = self._ordered(await _look_up(tried[position]), keywords)
                        tried[position], untried[:0] = found[0], found[1:]
                    return await connect(tried[position])
            except TimeoutError:
                if not deadline.expired():
                    raise
                raise TimeoutError(f"{tried[position]} did not answer in {timeout:g} s") from None

        delay = _PRIMARY_ATTEMPT_DELAY if target in _PRIMARY_TARGETS else _ATTEMPT_DELAY
        winner = None
        try:
            while True:
                contenders, is_refused = self._up_to_refusal(tasks, target)
                if winner := next(filter(_has_connected, contenders), None):
                    break
                running = [task for task in contenders if not task.done()]
                if untried and not is_refused:
                    tried.append(untried.pop(0))
                    tasks.append(asyncio.create_task(attempt(len(tasks))))
                    running.append(tasks[-1])
                elif not running:
                    raise self._most_telling_error(tried, contenders)
                # However short the timeout, every server gets its turn within it.
                share = (timeout or math.inf) / (len(tried) + len(untried) + 1)
                await asyncio.wait(
                    running, timeout=min(delay, share), return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            await self._cancel_all_but(winner, tasks)
        server = tried[tasks.index(winner)]
        self._reached[server.address or server.host, server.port] = server
        if target in _PRIMARY_TARGETS:
            self._last_primary = (server, server._replace(address=""))
        return winner.result()

    def _ordered(self, servers: list[Server], keywords: Mapping[str, str]) -> list[Server]:
        if keywords.get("load_balance_hosts") == "random":
            return random.sample(servers, len(servers))
        return sorted(servers, key=lambda server: server not in self._last_primary)

    def _up_to_refusal(
        self, tasks: list[asyncio.Task[Conn]], target: str
    ) -> tuple[list[asyncio.Task[Conn]], bool]:
        """With no target, a refused login ends the list, as in libpq.

        A full primary or a wrong password must not send writes to a standby.
        """
        for position, task in enumerate(tasks if target == "any" else ()):
            error = task.exception() if task.done() else None
            if error is not None and self._classify(error) is Failure.REFUSED:
                return tasks[: position + 1], True
        return tasks, False

    def _most_telling_error(
        self, servers: list[Server], tasks: list[asyncio.Task[Conn]]
    ) -> BaseException:
        errors = [error for task in tasks if (error := task.exception()) is not None]
        chosen = max(errors, key=self._classify)
        if len(errors) > 1:
            for server, error in zip(servers, errors, strict=False):
                chosen.add_note(f"{server}: {type(error).__name__}: {error}")
        return chosen

    async def _cancel_all_but(
        self, winner: asyncio.Task[Conn] | None, tasks: list[asyncio.Task[Conn]]
    ) -> None:
        losers = [task for task in tasks if task is not winner]
        for task in losers:
            _cancel(task)
            task.add_done_callback(self._discard_result)
        try:
            if losers:
                await asyncio.wait(losers, timeout=_CANCEL_TIMEOUT)
        except BaseException:
            if winner is not None:
                self._discard_result(winner)
            raise

    def _discard_result(self, task: asyncio.Task[Conn]) -> None:
        if not task.cancelled() and _has_connected(task):
            self._discard(task.result())


def _cancel(task: asyncio.Task[Conn]) -> None:
    """Insist: a driver that uses `asyncio.wait_for` on Python 3.11 can miss a cancellation."""
    if task.cancel():
        task.get_loop().call_later(_CANCEL_TIMEOUT / 2, _cancel, task)


def _has_connected(task: asyncio.Task[Conn]) -> bool:
    return task.done() and task.exception() is None


def _needs_lookup(server: Server) -> bool:
    is_path_or_address = re.match(r"[/@]|[\d.]*$|.*:", server.host)
    return not (server.address or is_path_or_address)


async def _look_up(server: Server) -> list[Server]:
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(server.host, server.port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        error.strerror = f"cannot resolve {server.host}: {error.strerror}"
        raise
    places = dict.fromkeys((str(entry[4][0]), int(entry[4][1])) for entry in found)
    return [server._replace(address=address, port=port) for address, port in places]
