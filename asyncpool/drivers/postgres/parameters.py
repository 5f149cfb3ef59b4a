"""What the parameters of a PostgreSQL connection string mean, whichever driver connects.

Other clients' spellings become libpq's keywords here. A driver maps those to its own arguments.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Mapping

from asyncpool.base.errors import ConfigError
from asyncpool.base.parsing import BOOLEANS, normalize_name
from asyncpool.drivers.postgres import libpq
from asyncpool.drivers.sockets import Socket, enable_keepalive
from asyncpool.drivers.urls import parse_server_url

SCHEMES = ("postgresql", "postgres", "postgis", "pgsql")
SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")  # weakest first

# Names are looked up in lower case, without underscores. The others are JDBC's, Prisma's and
# SQLAlchemy's.
_SPELLINGS = {normalize_name(name): name for name in libpq.KEYWORDS} | {
    "currentschema": "search_path",
    "kerberosservername": "krbsrvname",
    "preparedstatementcachesize": "statement_cache_size",
    "preparethreshold": "prepare_threshold",
    "sockettimeout": "command_timeout",
    "statementcachesize": "statement_cache_size",
    "tcpkeepalive": "keepalives",
}
_POOL_OPTIONS = {
    **dict.fromkeys(("connecttimeout", "logintimeout", "timeout"), "connect_timeout"),
    "connectionlimit": "max_size",
    "pooltimeout": "acquire_timeout",
}
# Tuning of other clients' internals, and hosting providers' markers.
_WITHOUT_EFFECT = """assumeminserverversion binaryparameters binarytransfer defaultrowfetchsize
    loggerlevel preparedstatementcachequeries preparedstatementcachesizemib reconnect
    rewritebatchedinserts stringtype supa tcpnodelay uselibpqcompat workaround
    """.split()  # noqa: SIM905


def _one_of(*words: str, **synonyms: str) -> Callable[[str], str]:
    spellings = {word: word for word in words} | synonyms
    meanings = {normalize_name(spelling): word for spelling, word in spellings.items()}

    def read(text: str) -> str:
        if word := meanings.get(normalize_name(text.strip())):
            return word
        raise ValueError("one of " + ", ".join(words))

    return read


def _boolean_as(true: str, false: str) -> dict[str, str]:
    return {word: true if value else false for word, value in BOOLEANS.items()}


def _number(maximum: int = 2**31 - 1, *words: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        text = text.strip().lower()
        if text not in words and not (re.fullmatch("[0-9]{1,10}", text) and int(text) <= maximum):
            raise ValueError(f"a whole number from 0 to {maximum}")
        return text

    return read


def _seconds(text: str) -> str:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text):
        raise ValueError("a number of seconds")
    return text


_switch = _one_of("0", "1", **_boolean_as("1", "0"))
_tls_version = _one_of("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")
_JDBC_TARGETS = {
    **dict.fromkeys(("primary", "master"), "read-write"),
    **dict.fromkeys(("secondary", "slave"), "read-only"),
    **dict.fromkeys(("preferSecondary", "preferSlave"), "prefer-standby"),
}
_JDBC_TRUSTING = "org.postgresql.ssl.NonValidatingFactory"
_JDBC_VERIFYING = "org.postgresql.ssl.DefaultJavaSSLFactory"
# Each gives a value in its plain form, or raises a ValueError that says what it must be.
_READERS = {
    **dict.fromkeys(("autocommit", "direct_tls", "keepalives", "readonly", "requiressl"), _switch),
    **dict.fromkeys(("ssl_min_protocol_version", "ssl_max_protocol_version"), _tls_version),
    **dict.fromkeys(("keepalives_idle", "keepalives_interval"), _number(32767)),  # Linux's maxima
    "keepalives_count": _number(127),
    "tcp_user_timeout": _number(),
    "statement_cache_size": _number(),
    "max_cached_statement_lifetime": _number(),
    "max_cacheable_statement_size": _number(),
    "prepare_threshold": _number(2**31 - 1, "none"),
    "command_timeout": _seconds,
    "channel_binding": _one_of("disable", "prefer", "require"),
    "gssencmode": _one_of("disable", "prefer", "require", allow="prefer"),
    "gsslib": _one_of("gssapi", "sspi"),
    "load_balance_hosts": _one_of("disable", "random", **_boolean_as("random", "disable")),
    "ssl": _one_of(*SSL_MODES, **_boolean_as("require", "disable")),
    "sslaccept": _one_of("strict", "accept_invalid_certs"),
    "sslfactory": _one_of(_JDBC_TRUSTING, _JDBC_VERIFYING),
    "sslmode": _one_of(*SSL_MODES, no_verify="require"),
    "sslnegotiation": _one_of("postgres", "direct"),
    "target_session_attrs": _one_of(
        "any", "primary", "standby", "prefer-standby", "read-write", "read-only"
    ),
    "targetservertype": _one_of("any", *_JDBC_TARGETS),
}


def _read_value(name: str, text: str, where: str) -> str:
    """Check one keyword's value. The error says `where` it was, and does not quote it."""
    try:
        return _READERS.get(name, str)(text)
    except ValueError as error:
        expected = str(error)
    raise ConfigError(f"The value of {where} must be {expected}.")


class ConnectionString:
    """A connection string's pool options, and all the rest as `keywords`."""

    def __init__(self, url: object) -> None:
        self._url = parts = parse_server_url(url)
        if parts.scheme.partition("+")[0] not in SCHEMES:
            raise ConfigError(f"A PostgreSQL URL starts with postgresql://, not {parts.scheme}://.")
        self.pool_options: dict[str, str] = {}
        address = {"user": parts.user, "password": parts.password, "dbname": parts.database}
        if any(host.name for host in parts.hosts):
            address["host"] = ",".join(host.name for host in parts.hosts)
        if any(host.port for host in parts.hosts):
            address["port"] = ",".join(str(host.port or "") for host in parts.hosts)
        self.keywords = {name: text for name, text in address.items() if text}

        for written, text in {**parts.parameters, **parts.pool_options}.items():
            plain = normalize_name(written)
            name = _SPELLINGS.get(plain, written.lower())
            if option := _POOL_OPTIONS.get(plain):
                if text and (written == option or option not in parts.pool_options):
                    self.pool_options[option] = (
                        text if option == "max_size" else _zero_as_none(text)
                    )
            elif written in parts.pool_options:
                self.pool_options[written] = text
            elif plain not in _WITHOUT_EFFECT and (text or name not in _READERS):
                self.keywords[name] = _read_value(name, text, f"{written} in the database URL")
        _translate(self.keywords)
        _translate_tls(self.keywords)
        with contextlib.suppress(ConfigError, OSError):  # connecting will report it
            if seconds := with_defaults(self.keywords).get("connect_timeout"):
                self.pool_options.setdefault("connect_timeout", _zero_as_none(seconds))

    def refuse_all_but(self, known: Collection[str], advice: str, pattern: str = "") -> None:
        """Raise for a keyword that is not in `known`, and does not match `pattern`."""
        for name in self.keywords:
            if name not in known and not re.fullmatch(pattern, name):
                raise self._url.unknown_parameter(name, known, advice)


def with_defaults(keywords: Mapping[str, str]) -> dict[str, str]:
    """Fill in what is left out from the service file, and then from the PG* variables."""
    complete = dict(keywords)
    for name, text, where in libpq.defaults(keywords):
        if name not in complete and (text or name not in _READERS):
            complete[name] = _read_value(name, text, where)
    if complete.get("sslrootcert") == "system":
        complete.setdefault("sslmode", "verify-full")
    return complete


def _zero_as_none(seconds: str) -> str:
    """To libpq, JDBC and Prisma a timeout of zero is no limit, and to libpq so is less."""
    return "none" if re.fullmatch(r"0|-\d+", seconds.strip()) else seconds


def _translate(keywords: dict[str, str]) -> None:
    if target := keywords.pop("targetservertype", None):
        keywords["target_session_attrs"] = _JDBC_TARGETS.get(target, target)
    if schema := keywords.pop("schema", None):
        keywords.setdefault("search_path", '"' + schema.replace('"', '""') + '"')
    if keywords.pop("readonly", None) == "1":
        keywords.setdefault("default_transaction_read_only", "on")
    if direct := keywords.pop("direct_tls", None):
        keywords["sslnegotiation"] = "direct" if direct == "1" else "postgres"


def _translate_tls(keywords: dict[str, str]) -> None:
    """Each way to ask for TLS sets a floor, which sslmode may raise but not lower."""
    floors = [keywords.pop("ssl")] if "ssl" in keywords else []
    if keywords.pop("requiressl", None) == "1":
        floors.append("require")
    accept, factory = keywords.pop("sslaccept", None), keywords.pop("sslfactory", None)
    if accept and "sslcert" in keywords and not keywords.keys() & {"sslrootcert", "sslkey"}:
        keywords["sslrootcert"] = keywords.pop("sslcert")  # Prisma's meaning
    if accept == "strict" or factory == _JDBC_VERIFYING:
        keywords["sslrootcert"] = keywords.get("sslrootcert") or "system"
        if keywords.get("sslmode") != "disable":
            keywords["sslmode"] = "verify-full"
    if keywords.get("sslrootcert") == "system":
        floors.append("verify-full")
    if floors:
        floor = max(floors, key=SSL_MODES.index)
        mode = keywords.setdefault("sslmode", floor)
        if SSL_MODES.index(mode) < SSL_MODES.index(floor) or floor == "disable" != mode:
            raise ConfigError(
                "The database URL sets TLS twice, in ways that contradict each other: it has "
                f"sslmode={mode}, but its other parameters ask for {floor}."
            )


def keep_alive(sock: Socket, keywords: Mapping[str, str]) -> None:
    """Apply libpq's keepalive keywords, with our defaults in place of the system's hours."""
    if keywords.get("keepalives") != "0":
        names = [name for name in ("idle", "interval", "count") if f"keepalives_{name}" in keywords]
        milliseconds = keywords.get("tcp_user_timeout")
        enable_keepalive(
            sock,
            user_timeout=int(milliseconds) / 1000 if milliseconds else None,
            **{name: int(keywords[f"keepalives_{name}"]) for name in names},
        )
