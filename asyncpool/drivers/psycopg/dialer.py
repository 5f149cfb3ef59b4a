"""From a PostgreSQL URL to an open psycopg connection on the right host."""

from __future__ import annotations

import asyncio
import difflib
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg import conninfo, pq

from asyncpool.base.errors import ConfigError
from asyncpool.drivers.psycopg.session import AsyncConnection
from asyncpool.drivers.sockets import enable_keepalive
from asyncpool.drivers.urls import ServerUrl, parse_server_url

# Seconds that an address has to itself before the next is tried as well. Where any server will
# do, the order is a preference, and is given longer.
_HEAD_START, _PREFERRED_HEAD_START = 0.25, 1.0

_LIBPQ_KEYWORDS = [option.keyword.decode() for option in pq.Conninfo.get_defaults()]
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_CLIENT_KEYWORDS = ("autocommit", "prepare_threshold", "context", "row_factory", "cursor_factory")


class Dialer:
    """Opens psycopg connections for one URL, which is checked here, without I/O."""

    def __init__(self, url: object) -> None:
        parts = parse_server_url(url)
        self.parameters = _keywords(parts)
        self.pool_options: dict[str, Any] = dict(parts.pool_options)
        if self.pool_options.get("connect_timeout", "").strip() == "0":  # libpq's "no limit"
            self.pool_options["connect_timeout"] = None

    def merge(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Lay `arguments` over the URL. As in psycopg, None leaves one of libpq's as it is."""
        given = {
            name: value
            for name, value in arguments.items()
            if value is not None or name == "prepare_threshold"
        }
        return self.parameters | given

    async def dial(self, keywords: dict[str, Any], timeout: float | None) -> AsyncConnection:
        """Connect, allowing each address `timeout` seconds."""
        client = {name: keywords.pop(name) for name in _CLIENT_KEYWORDS if name in keywords}
        cache_size = keywords.pop("prepared_max", None)
        parameters = conninfo.conninfo_to_dict(keywords.pop("conninfo", ""), **keywords)

        async def attempt(address: Mapping[str, Any]) -> AsyncConnection:
            try:
                async with asyncio.timeout(timeout):
                    return await AsyncConnection.connect(**address, **client)
            except TimeoutError:
                where = f"{address.get('host')}, port {address.get('port', 'default')}"
                raise psycopg.errors.ConnectionTimeout(f"no answer from {where}") from None

        addresses: list[Any] = await conninfo.conninfo_attempts_async(parameters)
        if len(addresses) == 1:
            conn = await AsyncConnection.connect(**addresses[0], **client)
        else:
            is_choosy = parameters.get("target_session_attrs") in ("read-write", "primary")
            head_start = _HEAD_START if is_choosy else _PREFERRED_HEAD_START
            conn = await _first_to_connect(addresses, attempt, head_start)
        conn.prepared_max = cache_size or conn.prepared_max
        _keep_alive(conn)
        return conn


def _keep_alive(conn: AsyncConnection) -> None:
    """Fill in what libpq was not told, and would leave to the system's hours."""
    given = {option.keyword.decode(): option.val for option in conn.pgconn.info if option.val}
    if given.get("keepalives") == b"0":
        return
    tuning: dict[str, Any] = {
        name: int(given[f"keepalives_{name}"])
        for name in ("idle", "interval", "count")
        if f"keepalives_{name}" in given
    }
    if "tcp_user_timeout" in given:
        tuning["user_timeout"] = int(given["tcp_user_timeout"]) / 1000
    with conn.session.link.socket() as sock:
        enable_keepalive(sock, **tuning)


async def _first_to_connect(addresses: list[Any], attempt: Any, head_start: float) -> Any:
    attempts: list[asyncio.Task[AsyncConnection]] = []
    winner = None
    try:
        while True:
            if addresses:
                attempts.append(asyncio.create_task(attempt(addresses.pop(0))))
            running = [task for task in attempts if not task.done()]
            if not running:
                *earlier, last = (task.exception() for task in attempts)
                assert last is not None
                if not isinstance(last, psycopg.OperationalError):
                    raise last
                raise type(last)("\n".join(map(str, (*earlier, last))))
            limit = head_start if addresses else None
            await asyncio.wait(running, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            for winner in (task for task in attempts if task.done() and not task.exception()):
                return winner.result()
    finally:
        for task in attempts:
            if task is not winner:
                task.cancel()
                task.add_done_callback(_close_loser)


def _close_loser(task: asyncio.Task[AsyncConnection]) -> None:
    if not task.cancelled() and task.exception() is None:
        task.result().session.link.drop()


def _keywords(url: ServerUrl) -> dict[str, Any]:
    ports = [str(host.port or "") for host in url.hosts]
    keywords: dict[str, Any] = {
        "host": ",".join(host.name for host in url.hosts),
        "port": ",".join(ports) if any(ports) else None,
        "user": url.user,
        "password": url.password,
        "dbname": url.database,
    }
    keywords = {name: value for name, value in keywords.items() if value}
    spellings = {name.replace("_", ""): name for name in _LIBPQ_KEYWORDS}
    for written, value in url.parameters.items():
        name, word = written.lower().replace("_", ""), value.strip().lower()
        if name in spellings:
            _put(keywords, spellings[name], value)
        elif name == "ssl":
            mode = "require" if word in _TRUE else "disable" if word in _FALSE else word
            if word not in _TRUE or "sslmode" not in url.parameters:
                _put(keywords, "sslmode", mode)
            elif url.parameters["sslmode"] in ("disable", "allow", "prefer"):
                raise ConfigError("ssl and sslmode in the database URL contradict each other.")
        elif name == "autocommit" and word in _TRUE + _FALSE:
            keywords["autocommit"] = word in _TRUE
        elif name == "preparethreshold" and (word.isdecimal() or word == "none"):
            keywords["prepare_threshold"] = int(word) if word.isdecimal() else None
        elif name.removeprefix("prepared") == "statementcachesize" and word.isdecimal():
            size = int(word)
            keywords.update({"prepared_max": size} if size else {"prepare_threshold": None})
        else:
            raise _unknown(written, url)
    return keywords


def _put(keywords: dict[str, Any], name: str, value: str) -> None:
    if keywords.setdefault(name, value) != value:
        raise ConfigError(f"The database URL gives {name} twice, with different values.")


def _unknown(name: str, url: ServerUrl) -> ConfigError:
    if url.has_secret_parameter:
        return ConfigError(
            "psycopg cannot use one of the parameters in the database URL. If it is part of a "
            "password, percent-encode that."
        )
    known = [*_LIBPQ_KEYWORDS, "autocommit", "prepare_threshold"]
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    if nearest == [name]:
        return ConfigError(f"{name} in the database URL has a value that psycopg cannot use.")
    advice = f"Did you mean {nearest[0]}?" if nearest else "Server settings go in settings={...}."
    return ConfigError(f"psycopg has no URL parameter {name!r}. {advice}")
