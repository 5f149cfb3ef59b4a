"""The query parameters of a PostgreSQL URL, in asyncpg's terms."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from asyncpool.base.errors import ConfigError
from asyncpool.drivers.urls import Host, ServerUrl

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_TARGETS = ("any", "primary", "standby", "prefer-standby", "read-write", "read-only")
_JDBC_TARGETS = {
    **dict.fromkeys(("primary", "master"), "read-write"),
    **dict.fromkeys(("secondary", "slave"), "read-only"),
    **dict.fromkeys(("prefersecondary", "preferslave"), "prefer-standby"),
}
# Parameter names are compared in lower case. These are JDBC's, Prisma's and SQLAlchemy's.
_ALIASES = {
    "applicationname": "application_name",
    "channelbinding": "channel_binding",
    "connection_limit": "max_size",
    "connecttimeout": "connect_timeout",
    "currentschema": "search_path",
    "kerberosservername": "krbsrvname",
    "loadbalancehosts": "load_balance_hosts",
    "logintimeout": "connect_timeout",
    "prepared_statement_cache_size": "statement_cache_size",
    "requireauth": "require_auth",
    "socket_timeout": "command_timeout",
    "sockettimeout": "command_timeout",
    "targetservertype": "target_session_attrs",
    "tcpkeepalive": "keepalives",
    "timeout": "connect_timeout",
}
# What asyncpg cannot do, with the values that ask nothing of it.
_UNSUPPORTED = {
    "channel_binding": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "allow", "prefer"),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    **dict.fromkeys(("require_auth", "requirepeer", "sslcrldir", "sslidentity"), ()),
    "sslhostnameverifier": (),
    "replication": ("0", "false", "no", "off"),
}
# Tuning of other clients' internals, and hosting providers' markers.
_WITHOUT_EFFECT = """assumeminserverversion binarytransfer defaultrowfetchsize loggerlevel
    preparedstatementcachequeries preparedstatementcachesizemib rewritebatchedinserts
    sslcompression stringtype supa tcpnodelay uselibpqcompat"""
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
    transaction_timeout transform_null_equals work_mem xmlbinary xmloption"""
_SETTING_FAMILIES = re.compile(
    r"\w+(\.[\w$]+)+|(jit|geqo)(_\w+)?"
    r"|(debug|enable|log|(max_|min_)?parallel|trace|track|vacuum|wal)_\w+"
)


class Keywords(dict[str, Any]):
    def __repr__(self) -> str:
        return f"<asyncpg.connect keywords: {', '.join(self)}>"  # values may be passwords


class Translation:
    """A URL in asyncpg's terms. Each step takes out the parameters that it understands."""

    def __init__(self, url: ServerUrl) -> None:
        if url.scheme.partition("+")[0] not in ("postgresql", "postgres", "postgis", "pgsql"):
            raise ConfigError(f"asyncpg needs a postgresql:// URL, not {url.scheme}://.")
        self._left: dict[str, str] = {}
        self._spelling: dict[str, str] = {}
        for written, value in {**url.parameters, **url.pool_options}.items():
            name = _ALIASES.get(written.lower(), written.lower())
            if name != written.lower() and name in url.pool_options:
                continue  # the pool's own spelling wins
            self._left[name], self._spelling[name] = value, written
        self._asked = set(self._left) & set(_WITHOUT_EFFECT.split())  # names that are understood
        self.keywords = Keywords()
        self._set(user=url.user, password=url.password, database=url.database)
        self._refuse_unsupported()
        self._read_tls()
        self._read_hosts(url.hosts)
        self._read_client()
        self.keepalive = self._read_keepalive()
        balance = self._choice("load_balance_hosts", ("disable", "random", *_BOOLEANS))
        self.shuffles_hosts = balance == "random" or _BOOLEANS.get(balance, False)
        self.pool_options = self._read_pool_options(url.pool_options)
        self._read_server_settings(may_quote=not url.has_secret_parameter)

    def _set(self, **keywords: object) -> None:
        self.keywords.update({k: v for k, v in keywords.items() if v not in (None, "", {})})

    def _take(self, name: str) -> str:
        self._asked.add(name)
        return self._left.pop(name, "")

    def _invalid(self, name: str, expected: str) -> ConfigError:
        return ConfigError(f"{self._spelling[name]} in the database URL must be {expected}.")

    def _choice(self, name: str, choices: Sequence[str]) -> str:
        value = self._take(name).lower()
        if value and value not in map(str.lower, choices):
            raise self._invalid(name, "one of " + ", ".join(choices))
        return value

    def _flag(self, name: str) -> bool | None:
        return _BOOLEANS.get(self._choice(name, list(_BOOLEANS)))

    def _integer(self, name: str, maximum: int = 2**31 - 1) -> int | None:
        value = self._take(name)
        if value and not (re.fullmatch("[0-9]{1,10}", value) and int(value) <= maximum):
            raise self._invalid(name, f"a whole number from 0 to {maximum}")
        return int(value) if value else None

    def _refuse_unsupported(self) -> None:
        for name, harmless in _UNSUPPORTED.items():
            if self._take(name).lower() not in ("", *harmless):
                raise ConfigError(
                    f"asyncpg cannot honour {self._spelling[name]} as the database URL sets it. "
                    "Use the psycopg driver (postgresql+psycopg://) for libpq's parameters, or "
                    "remove it; sslmode=verify-full with sslrootcert authenticates the server."
                )

    def _read_tls(self) -> None:
        # asyncpg takes these only from a DSN.
        names = ("sslrootcert", "sslcert", "sslkey", "sslpassword", "sslcrl")
        extras = {name: self._take(name) for name in names}
        for name in ("ssl_min_protocol_version", "ssl_max_protocol_version"):
            version = self._choice(name, ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"))
            extras[name] = version.replace("tls", "TLS")
        extras["sslnegotiation"] = self._choice("sslnegotiation", ("postgres", "direct"))
        self._set(direct_tls=self._flag("direct_tls"))

        if "sslmode" in self._left:
            self._left["sslmode"] = self._left["sslmode"].replace("_", "-")
        mode = self._choice("sslmode", (*_SSL_MODES, "no-verify")).replace("no-verify", "require")
        switch = self._choice("ssl", (*_SSL_MODES, *_BOOLEANS))
        # Each of these is a floor, which an explicit sslmode may raise but not lower.
        floors = {True: ["require"], False: ["disable"], None: [switch]}[_BOOLEANS.get(switch)]
        if self._flag("requiressl"):
            floors.append("require")
        accept = self._choice("sslaccept", ("strict", "accept_invalid_certs"))
        if accept and not extras["sslrootcert"] and not extras["sslkey"]:
            extras["sslrootcert"], extras["sslcert"] = extras["sslcert"], ""  # Prisma's meaning
        factories = ("NonValidatingFactory", "DefaultJavaSSLFactory")
        factory = self._choice("sslfactory", [f"org.postgresql.ssl.{name}" for name in factories])
        if accept == "strict" or "defaultjava" in factory:
            extras["sslrootcert"] = extras["sslrootcert"] or "system"
            if mode != "disable":
                mode = "verify-full"
        if extras["sslrootcert"] == "system":
            floors.append("verify-full")
        floor = max(filter(None, floors), key=_SSL_MODES.index, default="")
        if mode and floor and _SSL_MODES.index(mode) < _SSL_MODES.index(floor):
            raise ConfigError(
                f"The database URL has sslmode={mode}, but its other TLS parameters ask for "
                f"{floor}. Remove one or the other."
            )
        self._set(ssl=mode or floor)
        if extras["sslrootcert"] == "system":
            if any(extras[name] for name in extras.keys() - {"sslrootcert", "sslnegotiation"}):
                raise ConfigError(
                    "asyncpg cannot combine the system's root certificates with other TLS files "
                    "or versions. Name a file in sslrootcert, or an SSLContext in connect_args."
                )
            self.keywords["ssl"], extras["sslrootcert"] = True, ""
        if query := urlencode({name: value for name, value in extras.items() if value}):
            self._set(dsn=f"postgresql://?{query}")

    def _read_hosts(self, hosts: Sequence[Host]) -> None:
        names = [host.name for host in hosts]
        if addresses := self._take("hostaddr"):
            if any(names) and self.keywords.get("ssl") in (True, "verify-full"):
                raise self._invalid("hostaddr", "left out, or asyncpg cannot verify the host name")
            if any(names) and addresses.count(",") + 1 != len(names):
                raise self._invalid("hostaddr", "one address for each host")
            names = addresses.split(",")
        self._set(host=names[0] if len(names) == 1 else names or None)
        if any(host.port for host in hosts):
            ports = [host.port or 5432 for host in hosts]
            self._set(port=ports[0] if len(ports) == 1 else ports)
        is_jdbc = self._spelling.get("target_session_attrs", "").lower() == "targetservertype"
        target = self._choice(
            "target_session_attrs", ("any", *_JDBC_TARGETS) if is_jdbc else _TARGETS
        )
        self._set(target_session_attrs=_JDBC_TARGETS.get(target, target) if is_jdbc else target)

    def _read_client(self) -> None:
        for name in ("passfile", "service", "servicefile", "krbsrvname"):
            self._set(**{name: self._take(name)})
        for name in (
            "statement_cache_size",
            "max_cached_statement_lifetime",
            "max_cacheable_statement_size",
        ):
            self._set(**{name: self._integer(name)})
        if self._integer("preparethreshold") == 0:
            self._set(statement_cache_size=0)
        self._set(gsslib=self._choice("gsslib", ("gssapi", "sspi")))
        seconds = self._take("command_timeout") or "0"
        if not re.fullmatch(r"[0-9]*\.?[0-9]+", seconds):
            raise self._invalid("command_timeout", "a number of seconds")
        self._set(command_timeout=float(seconds) or None)

    def _read_keepalive(self) -> dict[str, Any] | None:
        milliseconds = self._integer("tcp_user_timeout")
        values = {
            "idle": self._integer("keepalives_idle", 32767),  # the maxima are Linux's
            "interval": self._integer("keepalives_interval", 32767),
            "count": self._integer("keepalives_count", 127),
            "user_timeout": None if milliseconds is None else milliseconds / 1000,
        }
        if self._flag("keepalives") is False:
            return None
        return {name: value for name, value in values.items() if value is not None}

    def _read_pool_options(self, known: Mapping[str, str]) -> dict[str, str]:
        options = {}
        # To libpq, JDBC and Prisma a timeout of zero is no limit.
        for name, option in (("connect_timeout",) * 2, ("pool_timeout", "acquire_timeout")):
            if value := self._take(name):
                options[option] = "none" if value == "0" else value
        if size := self._take("max_size"):
            options["max_size"] = size
        for name in [name for name in self._left if self._spelling[name] in known]:
            options[self._spelling[name]] = self._take(name)
        return options

    def _read_server_settings(self, *, may_quote: bool) -> None:
        settings = {}
        if name := self._take("fallback_application_name"):
            settings["application_name"] = name
        if schema := self._take("schema"):
            settings["search_path"] = '"' + schema.replace('"', '""') + '"'
        if self._flag("readonly"):
            settings["default_transaction_read_only"] = "on"
        if self._left.get("client_encoding") == "auto":
            self._take("client_encoding")
        known = _SERVER_SETTINGS.split()
        for name, value in self._left.items():
            if name in known or _SETTING_FAMILIES.fullmatch(name):
                settings[name] = value
            elif name not in self._asked:
                nearest = difflib.get_close_matches(name, [*known, *self._asked], 1, 0.75)
                raise ConfigError(
                    f"Unknown parameter {self._spelling[name]!r} in the database URL. "
                    + (f"Did you mean {nearest[0]}? " if nearest else "")
                    + "Any server setting can be given as options=-c%20name%3Dvalue."
                    if may_quote
                    else "The database URL has an unknown parameter, not shown as it may be part "
                    "of the password; percent-encode an & in a password as %26."
                )
        self._set(server_settings=settings)
