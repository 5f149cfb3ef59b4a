"""From a connection string and `connect_args` to an open asyncpg connection."""

from __future__ import annotations

import functools
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import asyncpg

from asyncpool.base.errors import ConfigError
from asyncpool.drivers.postgres.hosts import Failure, HostSelector, Server, list_servers
from asyncpool.drivers.postgres.parameters import LIBPQ_KEYWORDS, ConnectionString, keep_alive

if TYPE_CHECKING:
    Connection = asyncpg.Connection[asyncpg.Record]

# Keywords that asyncpg takes as arguments, with their types, and those it takes only in a DSN.
_ARGUMENTS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("user", "password", "passfile", "krbsrvname", "gsslib"), str),
    **dict.fromkeys(("service", "servicefile"), str),
    "command_timeout": lambda seconds: float(seconds) or None,
    "statement_cache_size": int,
    "max_cached_statement_lifetime": int,
    "max_cacheable_statement_size": int,
}
_TLS_KEYWORDS = """sslrootcert sslcert sslkey sslpassword sslcrl sslnegotiation
    ssl_min_protocol_version ssl_max_protocol_version""".split()  # noqa: SIM905
# What asyncpg cannot do, with the values that ask nothing of it.
_UNSUPPORTED = {
    "channel_binding": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    **dict.fromkeys(("require_auth", "requirepeer", "sslcrldir", "sslkeylogfile"), ()),
    **dict.fromkeys(("oauth_issuer", "scram_client_key", "sslidentity", "sslhostnameverifier"), ()),
}
_CLIENT_KEYWORDS = {*LIBPQ_KEYWORDS, *_ARGUMENTS, *_UNSUPPORTED, "prepare_threshold"}
_CLIENT_KEYWORDS -= {"application_name", "client_encoding", "options"}
# What a session can set, apart from the families below and extensions' dotted names.
_SERVER_SETTINGS = """application_name array_nulls backend_flush_after backslash_quote
    bytea_output check_function_bodies client_connection_check_interval client_encoding
    client_min_messages commit_delay commit_siblings compute_query_id constraint_exclusion
    cpu_index_tuple_cost cpu_operator_cost cpu_tuple_cost createrole_self_grant
    cursor_tuple_fraction datestyle deadlock_timeout default_statistics_target
    default_table_access_method default_tablespace default_text_search_config
    default_toast_compression default_transaction_deferrable default_transaction_isolation
    default_transaction_read_only effective_cache_size effective_io_concurrency
    escape_string_warning exit_on_error extra_float_digits force_parallel_mode from_collapse_limit
    gin_fuzzy_search_limit gin_pending_list_limit hash_mem_multiplier icu_validation_level
    idle_in_transaction_session_timeout idle_session_timeout intervalstyle io_combine_limit
    join_collapse_limit lc_messages lc_monetary lc_numeric lc_time lo_compat_privileges
    local_preload_libraries lock_timeout logical_decoding_work_mem maintenance_io_concurrency
    maintenance_work_mem max_stack_depth options password_encryption plan_cache_mode
    quote_all_identifiers random_page_cost recursive_worktable_factor
    restrict_nonsystem_relation_kind role row_security
    scram_iterations search_path seq_page_cost session_preload_libraries session_replication_role
    standard_conforming_strings statement_timeout stats_fetch_consistency synchronize_seqscans
    synchronous_commit tcp_keepalives_count tcp_keepalives_idle tcp_keepalives_interval
    temp_buffers temp_file_limit temp_tablespaces timezone timezone_abbreviations
    transaction_timeout transform_null_equals work_mem xmlbinary xmloption""".split()  # noqa: SIM905
_SETTING_FAMILIES = (
    r"\w+(\.[\w$]+)+|(jit|geqo)(_\w+)?"
    r"|(debug|enable|log|(max_|min_)?parallel|trace|track|vacuum|wal)_\w+"
)


class ConnectionFactory:
    """Opens asyncpg connections for one connection string, which is checked here."""

    def __init__(
        self, url: object, *, connect: Callable[..., Awaitable[Connection]] | None = None
    ) -> None:
        parsed = _parse(url)
        self._keywords = parsed.keywords
        self._connect = connect
        self._hosts = HostSelector(_classify, _terminate, resolves_names=False)
        self.pool_options: Mapping[str, str] = parsed.pool_options
        #: The size that the connection string itself asks for, if it does.
        self.statement_cache_size = _arguments(parsed.keywords).get("statement_cache_size")

    def host_count(self, arguments: Mapping[str, Any]) -> int:
        """How many hosts the connection string and `arguments` name."""
        return len(list_servers(self._merge(arguments)[0]))

    def address(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The first host with its port, the user and the database, for logs and traces."""
        keywords, rest = self._merge(arguments)
        host, port, address, _ = list_servers(keywords)[0]
        return {
            "host": host or address or None,
            "port": port,
            "username": rest.get("user", keywords.get("user")),
            "database": rest.get("database", keywords.get("dbname")),
        }

    async def connect(self, arguments: Mapping[str, Any], timeout: float | None) -> Connection:
        """Connect, allowing each host `timeout` seconds. `arguments` override the string."""
        keywords, rest = self._merge(arguments)
        timeout = rest.pop("timeout", timeout)
        arguments = _arguments(keywords) | rest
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
        for name in ("host", "port", "target_session_attrs"):
            if value := rest.pop(name, None):
                values = value if isinstance(value, list | tuple) else [value]
                keywords[name] = ",".join(v if isinstance(v, str) else str(v) for v in values)
        return keywords, rest

    async def _connect_to(
        self, keywords: Mapping[str, str], arguments: dict[str, Any], server: Server
    ) -> Connection:
        place = {
            "host": server.address or server.host,
            "port": "port" in keywords and server.port,
            "target_session_attrs": "target_session_attrs" in keywords and server.target,
        }
        arguments = arguments | {name: value for name, value in place.items() if value}
        conn: Connection = await (self._connect or asyncpg.connect)(**arguments, timeout=None)
        try:
            if sock := conn._transport.get_extra_info("socket"):  # type: ignore[attr-defined]
                keep_alive(sock, keywords)
        except BaseException:
            conn.terminate()
            raise
        return conn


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
    return arguments | _tls_arguments(keywords)


def _tls_arguments(keywords: Mapping[str, str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {"ssl": keywords["sslmode"]} if "sslmode" in keywords else {}
    tls = {name: keywords[name] for name in _TLS_KEYWORDS if keywords.get(name)}
    if {"host", "hostaddr"} <= keywords.keys() and keywords.get("sslmode") == "verify-full":
        raise ConfigError("With hostaddr, asyncpg cannot verify the host name.")
    if tls.get("sslrootcert") == "system":
        del tls["sslrootcert"]
        if tls.keys() - {"sslnegotiation"}:
            raise ConfigError(
                "asyncpg cannot combine the system's root certificates with other TLS files "
                "or versions. Name a file in sslrootcert, or an SSLContext in connect_args."
            )
        arguments["ssl"] = True
    if tls or "service" in keywords:
        arguments["dsn"] = f"postgresql://?{urlencode(tls)}"
    return arguments


def _server_settings(keywords: Mapping[str, str]) -> dict[str, str]:
    settings = {name: value for name, value in keywords.items() if name not in _CLIENT_KEYWORDS}
    if name := keywords.get("fallback_application_name"):
        settings.setdefault("application_name", name)
    if settings.get("client_encoding") in ("auto", ""):
        del settings["client_encoding"]
    return settings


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


def _terminate(conn: Connection) -> None:
    conn.terminate()
