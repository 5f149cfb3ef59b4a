"""From a connection string and `connect_args` to an open psycopg connection."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg import pq

from asyncpool.base.errors import ConfigError
from asyncpool.drivers.postgres.hosts import (
    Failure,
    HostSelector,
    Server,
    count_hosts,
)
from asyncpool.drivers.postgres.parameters import ConnectionString, keep_alive, with_defaults

Connection = psycopg.AsyncConnection[Any]

_LIBPQ_KEYWORDS = {option.keyword.decode() for option in pq.Conninfo.parse(b"")}  # of this libpq
_URL_KEYWORDS = {*_LIBPQ_KEYWORDS, "autocommit", "prepare_threshold", "statement_cache_size"}


class ConnectionFactory:
    """Opens psycopg connections for one connection string, which is checked here."""

    def __init__(
        self, url: object, *, connection_class: type[Connection] = psycopg.AsyncConnection
    ) -> None:
        parsed = _parse(url)
        self._keywords = parsed.keywords
        self._connection_class = connection_class
        self._hosts = HostSelector(_classify, _discard)
        self.pool_options: Mapping[str, str] = parsed.pool_options
        #: The threshold that the connection string itself asks for, if it does.
        self.prepare_threshold = self._merge({})[1].get("prepare_threshold")

    def host_count(self, arguments: Mapping[str, Any]) -> int:
        """How many hosts the connection string and `arguments` name."""
        return count_hosts(self._merge(arguments)[0])

    async def connect(self, arguments: Mapping[str, Any], timeout: float | None) -> Connection:
        """Connect, allowing each host `timeout` seconds. `arguments` override the string."""
        keywords, rest = self._merge(arguments)
        keywords = _with_defaults(keywords)
        cache_size = rest.pop("prepared_max", None)

        async def connect_to(server: Server) -> Connection:
            own = {"host": server.host, "port": server.port, "target_session_attrs": server.target}
            chosen: dict[str, Any] = {name: own.get(name, keywords[name]) for name in keywords}
            if server.address or "hostaddr" in chosen:
                chosen["hostaddr"] = server.address
            try:
                return await self._connection_class.connect(**chosen, **rest)
            except asyncio.CancelledError as cancelled:
                # psycopg's frames may hold the socket open for as long as they live.
                raise cancelled.with_traceback(None) from None

        try:
            conn = await self._hosts.connect(keywords, connect_to, timeout)
        except OSError as error:  # a timeout of ours, or a name that does not resolve
            is_timeout = isinstance(error, TimeoutError)
            kind = psycopg.errors.ConnectionTimeout if is_timeout else psycopg.OperationalError
            raise kind(_all_failures(error)) from None
        except psycopg.OperationalError as error:
            error.args = (_all_failures(error),)
            raise
        try:
            conn.prepared_max = cache_size or conn.prepared_max
            with socket.socket(fileno=socket.dup(conn.fileno())) as sock:
                keep_alive(sock, keywords)
        except BaseException:
            _discard(conn)
            raise
        return conn

    def _merge(self, arguments: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        """Return libpq's keywords, and the arguments that are psycopg's own."""
        conninfo = arguments.get("conninfo")
        keywords = self._keywords | (_parse(conninfo).keywords if conninfo else {})
        rest: dict[str, Any] = {}
        if switch := keywords.pop("autocommit", None):
            rest["autocommit"] = switch == "1"
        if threshold := keywords.pop("prepare_threshold", None):
            rest["prepare_threshold"] = None if threshold == "none" else int(threshold)
        if size := keywords.pop("statement_cache_size", None):
            rest |= {"prepared_max": int(size)} if int(size) else {"prepare_threshold": None}
        for name, value in arguments.items():
            # As in psycopg, None leaves a keyword as it is.
            if name != "conninfo" and (value is not None or name == "prepare_threshold"):
                if name in _LIBPQ_KEYWORDS:
                    keywords[name] = str(value)
                else:
                    rest[name] = value
        return keywords, rest


def _parse(url: object) -> ConnectionString:
    parsed = ConnectionString(url)
    parsed.refuse_all_but(_URL_KEYWORDS, "Server settings go in settings={...}.")
    return parsed


def _with_defaults(keywords: dict[str, str]) -> dict[str, str]:
    """libpq would fill these in, but the hosts must be known first, and psycopg skips a service."""
    try:
        complete = with_defaults(keywords)
    except (ConfigError, OSError):
        return keywords  # libpq may know better, as with a service in LDAP, or else says why not
    if "connect_timeout" in complete:
        complete["connect_timeout"] = keywords.get("connect_timeout", "0")  # the pool took it over
    return {name: value for name, value in complete.items() if name in _LIBPQ_KEYWORDS}


def _classify(error: BaseException) -> Failure:
    """libpq gives no SQLSTATE here. It puts two spaces after the severity of a server's message."""
    if isinstance(error, OSError):
        return Failure.UNREACHABLE
    if not isinstance(error, psycopg.OperationalError):
        return Failure.REFUSED
    text = str(error)
    lacks_password = error.pgconn is not None and error.pgconn.needs_password
    is_refused = lacks_password or (":  " in text and "the database system is" not in text)
    return Failure.REFUSED if is_refused else Failure.UNSUITABLE


def _all_failures(error: BaseException) -> str:
    """As in psycopg, the message itself tells of every host."""
    return "\n".join(vars(error).pop("__notes__", [str(error)]))


def _discard(conn: Connection) -> None:
    conn.pgconn.finish()
