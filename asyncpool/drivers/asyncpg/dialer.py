"""From a PostgreSQL URL to an open asyncpg connection on the right host."""

from __future__ import annotations

import asyncio
import os
import random
import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import asyncpg

from asyncpool.base.errors import ConfigError
from asyncpool.drivers.asyncpg.parameters import Keywords, Translation
from asyncpool.drivers.sockets import enable_keepalive
from asyncpool.drivers.urls import Host, parse_server_url

_HEAD_START = 0.25  # seconds that a host has to itself before the next is tried as well
_PATIENCE = 1.0  # seconds that a second-best connection is held while a better one may come


_connect_utils: Any = asyncpg.connect_utils


class _QuietTlsUpgrade(_connect_utils.TLSUpgradeProto):  # type: ignore[misc]
    """Keeps a connect that is cancelled as its socket opens from logging an unretrieved error.

    asyncpg has no hook for this, so the class is replaced. Nothing else about it changes.
    """

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if not self.on_data.cancelled():
            self.on_data.exception()


_connect_utils.TLSUpgradeProto = _QuietTlsUpgrade


class Dialer:
    """Opens asyncpg connections for one URL, which is checked here, without I/O."""

    def __init__(
        self, url: object, *, connect: Callable[..., Awaitable[Any]] | None = None
    ) -> None:
        self._url = Translation(parse_server_url(url))
        self._connect = connect
        self._last_primary: Host | None = None
        self.pool_options: Mapping[str, str] = self._url.pool_options
        self.parameters: Mapping[str, Any] = self._url.keywords

    def host_count(self, arguments: Mapping[str, Any]) -> int:
        """Return how many hosts `dial` may try. Those left to asyncpg's defaults count as one."""
        return len(_take_hosts(self._merge(arguments)))

    async def dial(self, arguments: Mapping[str, Any], timeout: float | None) -> asyncpg.Connection:
        """Connect, allowing each host `timeout` seconds. `arguments` override the URL."""
        keywords = self._merge(arguments)
        timeout = keywords.pop("timeout", timeout)
        hosts = _take_hosts(keywords)
        if len(hosts) == 1:
            return await self._dial_host(hosts[0], keywords, timeout)

        target = keywords.get("target_session_attrs") or os.getenv("PGTARGETSESSIONATTRS", "any")
        if self._url.shuffles_hosts:
            random.shuffle(hosts)
        elif target in ("primary", "read-write"):
            hosts.sort(key=lambda host: host != self._last_primary)
        race = _Race(hosts, target, lambda host: self._dial_host(host, keywords, timeout))
        host, connection = await race.run(timeout)
        self._last_primary = host
        return connection

    def _merge(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        # To asyncpg None means "not given", so ssl=None must not undo the URL's sslmode.
        given = {name: value for name, value in arguments.items() if value is not None}
        inner = Dialer(given.pop("dsn")).parameters if "dsn" in given else {}
        keywords = Keywords()
        settings: dict[str, str] = {}
        for layer in (self.parameters, inner, given):
            keywords.update(layer)
            settings.update(layer.get("server_settings", {}))
        if settings:
            keywords["server_settings"] = settings
        if "service" in keywords:
            keywords.setdefault("dsn", "postgresql://")  # asyncpg reads no service without one
        return keywords

    async def _dial_host(
        self, host: Host, keywords: Mapping[str, Any], timeout: float | None
    ) -> asyncpg.Connection:
        connect: Callable[..., Awaitable[Any]] = self._connect or asyncpg.connect
        address = {key: value for key, value in (("host", host.name), ("port", host.port)) if value}
        try:
            async with asyncio.timeout(timeout) as deadline:
                connection: asyncpg.Connection = await connect(**keywords, **address, timeout=None)
        except TimeoutError:
            if deadline.expired():
                raise TimeoutError(f"{_label(host)} did not answer in {timeout:g} s") from None
            raise
        try:
            sock = connection._transport.get_extra_info("socket")  # type: ignore[attr-defined]
            if sock is not None and self._url.keepalive is not None:
                enable_keepalive(sock, **self._url.keepalive)
        except BaseException:
            connection.terminate()
            raise
        return connection


class _Race:
    """One staggered attempt on several hosts, of which at most one connection survives."""

    def __init__(
        self, hosts: Sequence[Host], target: str, dial: Callable[[Host], Awaitable[Any]]
    ) -> None:
        self._hosts = hosts
        self._target = target
        self._dial = dial
        self._attempts: list[asyncio.Task[None]] = []
        self._open: dict[int, asyncpg.Connection] = {}  # by position in _hosts, like the next two
        self._errors: dict[int, Exception] = {}
        self._last_resorts: set[int] = set()  # not known to be the standby that is preferred
        self._is_over = False

    async def run(self, timeout: float | None) -> tuple[Host, asyncpg.Connection]:
        try:
            try:
                winner = await self._choose(min(_PATIENCE, timeout / 2) if timeout else _PATIENCE)
            finally:
                self._is_over = True
                if losers := [attempt for attempt in self._attempts if attempt.cancel()]:
                    await asyncio.wait(losers, timeout=_HEAD_START)
            return self._hosts[winner], self._open.pop(winner)
        finally:
            for connection in self._open.values():
                connection.terminate()

    async def _choose(self, patience: float) -> int:
        clock = asyncio.get_running_loop().time
        started_at = 0.0
        while True:
            # With no target, only an unreachable host is passed over, as in libpq: a full
            # primary or a wrong password must not send writes to a standby.
            refused = [i for i, error in self._errors.items() if _is_refusal(error)]
            end = min(refused) if refused and self._target == "any" else len(self._hosts)
            running = {i: task for i, task in enumerate(self._attempts[:end]) if not task.done()}
            ready = [i for i in self._open if i < end and i not in running]
            best = min(ready, key=lambda i: (i in self._last_resorts, i), default=None)
            count = len(self._attempts)

            if count < end and (best is None or best in self._last_resorts):
                deadline = started_at + _HEAD_START
                if count - 1 not in running or clock() >= deadline:
                    self._attempts.append(asyncio.create_task(self._attempt(count)))
                    started_at = clock()
                    continue
            elif best is not None:
                deadline = started_at + patience
                may_improve = any(i < best or best in self._last_resorts for i in running)
                is_the_primary = self._target in ("primary", "read-write")
                if is_the_primary or not may_improve or clock() >= deadline:
                    return best
            elif running:
                deadline = None
            else:
                raise self._most_telling_error()
            await asyncio.wait(
                running.values(),
                timeout=None if deadline is None else deadline - clock(),
                return_when=asyncio.FIRST_COMPLETED,
            )

    async def _attempt(self, index: int) -> None:
        try:
            connection = await self._dial(self._hosts[index])
            if self._is_over:  # the connect function outlived its cancellation
                connection.terminate()
                return
            self._open[index] = connection
            if self._target == "prefer-standby" and not await _is_standby(connection):
                self._last_resorts.add(index)
        except Exception as error:
            self._errors[index] = error
            if index in self._open:
                self._open.pop(index).terminate()

    def _most_telling_error(self) -> Exception:
        errors = [error for _, error in sorted(self._errors.items())]
        # The further an attempt got, the more its error says.
        kinds = (ssl.SSLError, asyncpg.PostgresError, asyncpg.TargetServerAttributeNotMatched)
        chosen = max(
            errors,
            key=lambda error: (_is_refusal(error), *(isinstance(error, kind) for kind in kinds)),
            default=ConnectionError("Every connection attempt was cancelled."),
        )
        for index, error in sorted(self._errors.items()):
            chosen.add_note(f"{_label(self._hosts[index])}: {type(error).__name__}: {error}")
        return chosen


async def _is_standby(connection: asyncpg.Connection) -> bool:
    # Servers before version 14, and poolers, do not report it unasked.
    if reported := getattr(connection.get_settings(), "in_hot_standby", None):
        return bool(reported == "on")
    return bool(await connection.fetchval("SELECT pg_catalog.pg_is_in_recovery()"))


def _is_refusal(error: Exception) -> bool:
    """Whether the error is about this client, not about the host being down or the wrong kind."""
    return not isinstance(
        error,
        OSError
        | asyncpg.CannotConnectNowError
        | asyncpg.ConnectionDoesNotExistError
        | asyncpg.TargetServerAttributeNotMatched,
    )


def _label(host: Host) -> str:
    name = f"[{host.name}]" if ":" in host.name else host.name or "the default host"
    return f"{name}:{host.port}" if host.port else name


def _take_hosts(keywords: dict[str, Any]) -> list[Host]:
    names: list[Any]
    ports: list[Any]
    names, ports = (
        list(value) if isinstance(value, list | tuple) else [value]
        for value in (keywords.pop("host", None) or "", keywords.pop("port", None) or None)
    )
    if len(set(ports)) == 1:
        ports = ports[:1] * len(names)
    if len(ports) != len(names):
        raise ConfigError(f"The URL and connect_args give {len(ports)} ports, {len(names)} hosts.")
    return [Host(os.fspath(name), port) for name, port in zip(names, ports, strict=True)]
