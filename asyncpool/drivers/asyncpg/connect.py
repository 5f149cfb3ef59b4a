"""From a connection string and `connect_args` to an open asyncpg connection."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlencode

import asyncpg

from asyncpool.base.errors import ConfigError
from asyncpool.drivers.asyncpg import private
from asyncpool.drivers.postgres import libpq
from asyncpool.drivers.postgres.hosts import (
    Failure,
    HostSelector,
    Server,
    count_hosts,
    list_servers,
)
from asyncpool.drivers.postgres.parameters import (
    SSL_MODES,
    ConnectionString,
    keep_alive,
    with_defaults,
)

if TYPE_CHECKING:
    from asyncpool.drivers.asyncpg.private import PlainConnection

# Keywords that asyncpg takes as arguments, with their types, and those it takes only in a DSN.
_ARGUMENTS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("user", "password", "passfile", "krbsrvname", "gsslib"), str),
    "command_timeout": lambda seconds: float(seconds) or None,
    "statement_cache_size": int,
    "max_cached_statement_lifetime": int,
    "max_cacheable_statement_size": int,
}
_TLS_KEYWORDS = """sslrootcert sslcert sslkey sslpassword sslcrl sslnegotiation
    ssl_min_protocol_version ssl_max_protocol_version""".split()  # noqa: SIM905
# What asyncpg cannot do, with the values that ask nothing of it.
_UNSUPPORTED = {
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    **dict.fromkeys(("require_auth", "requirepeer", "sslcrldir", "sslkeylogfile"), ()),
    **dict.fromkeys(("oauth_issuer", "scram_client_key", "sslidentity", "sslhostnameverifier"), ()),
}
_CLIENT_KEYWORDS = {*libpq.KEYWORDS, *_ARGUMENTS, *_UNSUPPORTED, "prepare_threshold", "servicefile"}
_CLIENT_KEYWORDS -= {"application_name", "client_encoding", "options"}
# What a session can set, apart from the families below and extensions' dotted names.
_SERVER_SETTINGS = """application_name array_nulls backend_flush_after backslash_quote bytea_output
    check_function_bodies client_connection_check_interval client_encoding client_min_messages
    commit_delay commit_siblings compute_query_id constraint_exclusion cpu_index_tuple_cost
    cpu_operator_cost cpu_tuple_cost createrole_self_grant cursor_tuple_fraction datestyle
    deadlock_timeout default_statistics_target default_table_access_method default_tablespace
    default_text_search_config default_toast_compression default_transaction_deferrable
    default_transaction_isolation default_transaction_read_only effective_cache_size
    effective_io_concurrency escape_string_warning exit_on_error extra_float_digits file_copy_method
    force_parallel_mode from_collapse_limit gin_fuzzy_search_limit gin_pending_list_limit
    hash_mem_multiplier icu_validation_level idle_in_transaction_session_timeout
    idle_session_timeout intervalstyle io_combine_limit join_collapse_limit lc_messages lc_monetary
    lc_numeric lc_time lo_compat_privileges local_preload_libraries lock_timeout
    logical_decoding_work_mem maintenance_io_concurrency maintenance_work_mem max_stack_depth
    md5_password_warnings operator_precedence_warning options password_encryption plan_cache_mode
    quote_all_identifiers random_page_cost recursive_worktable_factor
    restrict_nonsystem_relation_kind role row_security scram_iterations search_path seq_page_cost
    session_preload_libraries session_replication_role standard_conforming_strings statement_timeout
    stats_fetch_consistency synchronize_seqscans synchronous_commit tcp_keepalives_count
    tcp_keepalives_idle tcp_keepalives_interval temp_buffers temp_file_limit temp_tablespaces
    timezone timezone_abbreviations transaction_timeout transform_null_equals work_mem xmlbinary
    xmloption""".split()  # noqa: SIM905
_SETTING_FAMILIES = (
    r"\w+(\.[\w$]+)+|(jit|geqo)(_\w+)?"
    r"|(debug|enable|log|(max_|min_)?parallel|trace|track|vacuum|wal)_\w+"
)
_TARGET_CONDITIONS = {
    "primary": "NOT pg_catalog.pg_is_in_recovery()",
    "standby": "pg_catalog.pg_is_in_recovery()",
    "read-write": "pg_catalog.current_setting('transaction_read_only') = 'off'",
    "read-only": "pg_catalog.current_setting('transaction_read_only') = 'on'",
}


class ConnectionFactory:
    """Opens asyncpg connections for one connection string, which is checked here."""

    def __init__(
        self, url: object, *, connect: Callable[..., Awaitable[PlainConnection]] | None = None
    ) -> None:
        parsed = _parse(url)
        self._keywords = parsed.keywords
        self._connect = connect
        # A function of the user's may reach names that do not resolve here.
        self._hosts = HostSelector(_classify, _terminate, resolves_names=connect is None)
        self.pool_options: Mapping[str, str] = parsed.pool_options
        #: The size that the connection string itself asks for, if it does.
        self.statement_cache_size = _arguments(parsed.keywords).get("statement_cache_size")

    def host_count(self, arguments: Mapping[str, Any]) -> int:
        """How many hosts the connection string and `arguments` name."""
        return count_hosts(self._merge(arguments)[0])

    def address(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The first host with its port, the user and the database, for logs and traces."""
        keywords, rest = self._merge(arguments)
        with contextlib.suppress(ConfigError, OSError):  # connecting will report it
            keywords = with_defaults(keywords)
        host, port, address, _ = list_servers(keywords)[0]
        return {
            "host": host or address or None,
            "port": port,
            "username": rest.get("user", keywords.get("user")),
            "database": rest.get("database", keywords.get("dbname")),
        }

    async def connect(self, arguments: Mapping[str, Any], timeout: float | None) -> PlainConnection:
        """Connect, allowing each host `timeout` seconds. `arguments` override the string."""
        if self._connect is not None and not self._keywords:
            # The function finds the server itself, and PGHOST must not overrule it.
            given = {k: v for k, v in arguments.items() if v is not None and k != "timeout"}
            return await self._open({}, given, "any")
        keywords, rest = self._merge(arguments)
        keywords = with_defaults(keywords)
        timeout = rest.pop("timeout", timeout)
        arguments = _arguments(keywords) | _tls_arguments(keywords, rest.pop("ssl", None)) | rest
        if settings := _server_settings(keywords) | dict(rest.get("server_settings", {})):
            arguments["server_settings"] = settings
        open_one = functools.partial(self._connect_to, keywords, arguments)
        return await self._hosts.connect(keywords, open_one, timeout)

    def _merge(self, arguments: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        """Return libpq's keywords, and the arguments that go to asyncpg as they are."""
        # To asyncpg None means "not given", so ssl=None must not undo the URL's sslmode.
        rest = {name: value for name, value in arguments.items() if value is not None}
        keywords = self._keywords | (_parse(rest.pop("dsn")).keywords if "dsn" in rest else {})
        if rest.get("host"):
            keywords.pop("hostaddr", None)
        if isinstance(mode := rest.get("ssl"), str) and mode.replace("_", "-") in SSL_MODES:
            keywords["sslmode"] = rest.pop("ssl").replace("_", "-")
        for name in ("host", "port", "service", "servicefile", "target_session_attrs"):
            if value := rest.pop(name, None):
                values = value if isinstance(value, list | tuple) else [value]
                keywords[name] = ",".join(v if isinstance(v, str) else str(v) for v in values)
        return keywords, rest

    async def _connect_to(
        self, keywords: Mapping[str, str], arguments: dict[str, Any], server: Server
    ) -> PlainConnection:
        place = {
            "host": server.host or server.address,
            "port": (server.port != 5432 or "port" in keywords) and server.port,
            "target_session_attrs": "target_session_attrs" in keywords and "any",  # checked below
            "loop": (self._connect is None or server.address) and _Loop(server.address),
        }
        arguments = arguments | {name: value for name, value in place.items() if value}
        return await self._open(keywords, arguments, server.target)

    async def _open(
        self, keywords: Mapping[str, str], arguments: dict[str, Any], target: str
    ) -> PlainConnection:
        connect: Callable[..., Awaitable[PlainConnection]] = self._connect or asyncpg.connect
        conn = await connect(**arguments, timeout=None)
        try:
            _, transport = private.parts(cast(private.Connection, conn))
            if sock := transport.get_extra_info("socket"):
                keep_alive(sock, keywords)
            await _check_target(conn, target)
        except BaseException:
            conn.terminate()
            raise
        return conn


class _Loop:
    """The running loop, as asyncpg's `loop` argument, with its sockets sent to one address.

    asyncpg has no `hostaddr`. This way it keeps the host's name for the certificate, SNI, Kerberos
    and the password file, and its cancel requests reach the server that has the session.
    """

    __slots__ = ("_loop", "_address")

    def __init__(self, address: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._address = address

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)

    async def create_connection(
        self, factory: Callable[[], asyncio.Protocol], host: str, port: int, **options: Any
    ) -> tuple[asyncio.Transport, asyncio.Protocol]:
        if options.get("ssl"):
            options["server_hostname"] = host
        transport, _ = await self._loop.create_connection(
            asyncio.Protocol, self._address or host, port, **options
        )
        return _attach(factory, transport, host)

    async def create_unix_connection(
        self, factory: Callable[[], asyncio.Protocol], path: str
    ) -> tuple[asyncio.Transport, asyncio.Protocol]:
        transport, _ = await self._loop.create_unix_connection(asyncio.Protocol, path)
        return _attach(factory, transport, path)


def _attach(
    factory: Callable[[], asyncio.Protocol], transport: asyncio.Transport, server: str
) -> tuple[asyncio.Transport, asyncio.Protocol]:
    """asyncpg's protocol comes last: one that is made and then cancelled logs an error."""
    if transport.is_closing():
        raise ConnectionResetError(f"{server} closed the connection")
    protocol = factory()
    private.ignore_late_tls_answer(protocol)
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    return transport, protocol


async def _check_target(conn: PlainConnection, target: str) -> None:
    """asyncpg's own check takes a read-only server for writable before PostgreSQL 14."""
    if target == "any":
        return
    if target not in _TARGET_CONDITIONS:  # connect_args are not checked before
        raise ConfigError(f"target_session_attrs cannot be {target!r}.")
    # execute() prepares no statement.
    if await conn.execute(f"SELECT 1 WHERE {_TARGET_CONDITIONS[target]}") != "SELECT 1":
        raise asyncpg.TargetServerAttributeNotMatched(
            f"the server does not match the target attribute requirement {target!r}"
        )


def _parse(url: object) -> ConnectionString:
    parsed = ConnectionString(url)
    advice = "Any server setting can be given as options=-c%20name%3Dvalue."
    parsed.refuse_all_but({*_CLIENT_KEYWORDS, *_SERVER_SETTINGS}, advice, _SETTING_FAMILIES)
    return parsed


def _arguments(keywords: Mapping[str, str]) -> dict[str, Any]:
    for name, harmless in _UNSUPPORTED.items():
        if keywords.get(name, "").lower() not in ("", *harmless):
            raise ConfigError(
                f"asyncpg cannot honour {name} as it is set. "
                "Use the psycopg driver (postgresql+psycopg://) for libpq's parameters, or "
                "remove it; sslmode=verify-full with sslrootcert authenticates the server."
            )
    arguments = {
        name: read(keywords[name]) for name, read in _ARGUMENTS.items() if keywords.get(name)
    }
    if "dbname" in keywords:
        arguments["database"] = keywords["dbname"]
    if keywords.get("prepare_threshold") in ("0", "none"):  # JDBC's and psycopg's "never"
        arguments["statement_cache_size"] = 0
    return arguments


def _tls_arguments(keywords: Mapping[str, str], given: object) -> dict[str, Any]:
    """asyncpg's `ssl` and `dsn`. `given` is the `ssl` of `connect_args`, unless that is a mode."""
    tls = {name: keywords[name] for name in _TLS_KEYWORDS if keywords.get(name)}
    mode = keywords.get("sslmode") if given is None else given
    if keywords.get("channel_binding") == "require":
        # asyncpg has none. Its purpose is to authenticate the server, and a certificate does too.
        verifies = given is None or given is True or getattr(given, "check_hostname", False)
        uses_tcp = all(s.address or s.host[:1] not in "/@" for s in list_servers(keywords))
        if mode == "disable" or not verifies or not uses_tcp:
            raise ConfigError(
                "On asyncpg, channel_binding=require needs TLS with a check of the host name, "
                "which a Unix socket, sslmode=disable or the ssl in connect_args rules out."
            )
        mode = given or "verify-full"
        if not os.path.exists(os.path.expanduser("~/.postgresql/root.crt")):
            tls.setdefault("sslrootcert", "system")
    if tls.get("sslrootcert") == "system" and given is None:
        if mode != "verify-full":
            raise ConfigError(f"sslrootcert=system needs sslmode=verify-full, not {mode}.")
        paths = ssl.get_default_verify_paths()
        tls["sslrootcert"] = paths.cafile or paths.openssl_cafile
        if len(tls) == 1 and not os.path.exists(os.path.expanduser("~/.postgresql")):
            mode, tls = True, {}  # also finds roots that are not in one file, but takes no others
    arguments = {"ssl": mode, "dsn": f"postgresql://?{urlencode(tls)}" if tls else None}
    return {name: value for name, value in arguments.items() if value is not None}


def _server_settings(keywords: Mapping[str, str]) -> dict[str, str]:
    settings = {name: value for name, value in keywords.items() if name not in _CLIENT_KEYWORDS}
    if name := keywords.get("fallback_application_name"):
        settings.setdefault("application_name", name)
    unset = {("client_encoding", "auto"), ("client_encoding", ""), ("options", "")}
    return dict(item for item in settings.items() if item not in unset)


def _classify(error: BaseException) -> Failure:
    unsuitable = (
        ssl.SSLError,
        asyncpg.CannotConnectNowError,
        asyncpg.ConnectionDoesNotExistError,
        asyncpg.TargetServerAttributeNotMatched,
    )
    if isinstance(error, unsuitable):
        return Failure.UNSUITABLE
    return Failure.UNREACHABLE if isinstance(error, OSError) else Failure.REFUSED


def _terminate(conn: PlainConnection) -> None:
    conn.terminate()
