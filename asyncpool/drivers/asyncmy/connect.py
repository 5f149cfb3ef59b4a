"""From a MySQL URL to an open asyncmy connection."""

from __future__ import annotations

import codecs
import inspect
import ssl
from collections.abc import Callable, Mapping
from typing import Any

import asyncmy
from asyncmy.charset import charset_by_name
from asyncmy.constants import CLIENT
from asyncmy.errors import Error

from asyncpool.base.errors import ConfigError
from asyncpool.base.parsing import BOOLEANS, normalize_name
from asyncpool.drivers.asyncmy import private
from asyncpool.drivers.sockets import enable_keepalive
from asyncpool.drivers.urls import ServerUrl, parse_server_url

_NO_LIMIT = 31_536_000  # the longest connect_timeout that asyncmy takes; the pool has its own
# Hosting services add these for other clients. They ask for nothing that the pool does not do.
_IGNORED = (
    *("reconnect", "autoreconnect", "workaround", "parsetime", "interpolateparams"),
    *("multistatements", "allowmultiqueries", "rewritebatchedstatements", "cacheprepstmts"),
)

# How much is asked of TLS, from least to most.
_DISABLED, _PREFERRED, _REQUIRED, _VERIFY_CA, _VERIFY_IDENTITY = range(5)
# MySQL's names, then those of libpq, MariaDB's JDBC driver, Go's driver, Prisma and Node's.
_TLS_MODES = {
    **dict.fromkeys(("disabled", "disable"), _DISABLED),
    **dict.fromkeys(("preferred", "prefer"), _PREFERRED),
    **dict.fromkeys(("required", "require", "trust", "skipverify"), _REQUIRED),
    "acceptinvalidcerts": _REQUIRED,
    "verifyca": _VERIFY_CA,
    **dict.fromkeys(("verifyidentity", "verifyfull", "strict"), _VERIFY_IDENTITY),
    '{"rejectunauthorized":true}': _VERIFY_IDENTITY,
}


def _switch(text: str) -> bool:
    return BOOLEANS[text.strip().lower()]


def parse_charset(text: str) -> str:
    """Return asyncmy's name for a character set, or raise `LookupError`."""
    name = {"utf-8": "utf8mb4", "utf8mb3": "utf8"}.get(
        text.strip().lower(), normalize_name(text.strip())
    )
    charset = charset_by_name(name)
    codecs.lookup(charset.encoding if charset else "none")
    return name


def _tls_mode(text: str) -> int:
    word = normalize_name(text.strip())
    if word in BOOLEANS:
        return _VERIFY_IDENTITY if BOOLEANS[word] else _DISABLED
    return _TLS_MODES[word]


# A parameter's own name, how to read it, and what other clients call it.
_PARAMETERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "allow_public_key_retrieval": (_switch, ""),
    "autocommit": (_switch, ""),
    "binary_prefix": (_switch, ""),
    "charset": (parse_charset, "characterencoding encoding"),
    "client_flag": (int, ""),
    "enable_cleartext_plugin": (_switch, "allowcleartextpasswords"),
    "init_command": (str, ""),
    "local_infile": (_switch, ""),
    "max_allowed_packet": (int, ""),
    "program_name": (str, "applicationname"),
    "read_default_file": (str, ""),
    "read_default_group": (str, ""),
    "read_timeout": (float, ""),
    "sql_mode": (str, ""),
    "stmt_cache_size": (int, "statementcachesize"),
    "unix_socket": (str, "socket socketpath"),
    "use_unicode": (_switch, ""),
    "ssl_mode": (_tls_mode, "sslaccept"),
    "ssl": (_tls_mode, "tls usessl requiressl"),
    "ssl_disabled": (_switch, ""),
    "ssl_ca": (str, "sslrootcert"),
    "ssl_capath": (str, ""),
    "ssl_cert": (str, ""),
    "ssl_key": (str, ""),
    "ssl_password": (str, ""),
    "ssl_cipher": (str, ""),
    "ssl_verify_cert": (_switch, "verifyservercertificate"),
    "ssl_verify_identity": (_switch, "sslcheckhostname sslverifyservercert"),
}
_SPELLINGS = {
    spelling: name
    for name, (_, others) in _PARAMETERS.items()
    for spelling in (normalize_name(name), *others.split())
}


class Server:
    """Where a URL leads, and how to connect there. The URL is checked here."""

    def __init__(self, url: object) -> None:
        parts = parse_server_url(url)
        if len(parts.hosts) > 1:
            raise ConfigError("asyncmy connects to one host, and the database URL has several.")
        given = _read_parameters(parts)
        self._tls = {name: given.pop(name) for name in list(given) if name.startswith("ssl")}
        self._tls_mode = _tls_asked_for(self._tls)
        self._context: ssl.SSLContext | None = None
        host, port = parts.hosts[0] if parts.hosts else ("", None)
        address = {
            "unix_socket" if host.startswith("/") else "host": host,
            "port": port,
            "user": parts.user,
            "password": parts.password,
            "database": parts.database,
        }
        self._keywords = {name: value for name, value in address.items() if value} | given
        self.pool_options: dict[str, Any] = dict(parts.pool_options)
        if self.pool_options.get("connect_timeout", "").strip() == "0":
            self.pool_options["connect_timeout"] = None

    async def connect(self, arguments: Mapping[str, Any]) -> private.Connection:
        """Connect. `arguments` override the URL, except that they cannot turn its TLS off."""
        keywords: dict[str, Any] = {"connect_timeout": _NO_LIMIT, **self._keywords}
        if "db" in arguments:
            keywords.pop("database", None)
        keywords |= {k: v for k, v in arguments.items() if v is not None or k == "autocommit"}
        keywords["client_flag"] = keywords.get("client_flag", 0) | CLIENT.SESSION_TRACK
        if make_password := keywords.pop("password_creator", None):
            made = make_password()
            keywords["password"] = await made if inspect.isawaitable(made) else made
        if isinstance(keywords.get("password"), str):
            # asyncmy would use Latin-1, where the server's own clients use UTF-8.
            keywords["password"] = keywords["password"].encode(errors="surrogateescape")
        is_optional = self._tls_mode == _PREFERRED and not keywords.keys() & {"ssl", "sock"}
        if self._tls_mode > _PREFERRED:
            if keywords.get("ssl") is False:
                raise ConfigError("connect_args has ssl=False, but the database URL asks for TLS.")
            keywords["ssl"] = keywords.get("ssl") or self._tls_context()
        return await _open(keywords, self._tls_context() if is_optional else None)

    def _tls_context(self) -> ssl.SSLContext:
        tls = self._tls
        if self._context is None or "ssl_cert" in tls:  # client certificates are renewed often
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = self._tls_mode == _VERIFY_IDENTITY
            try:
                if self._tls_mode < _VERIFY_CA:
                    context.verify_mode = ssl.CERT_NONE
                elif "ssl_ca" in tls or "ssl_capath" in tls:
                    context.load_verify_locations(tls.get("ssl_ca"), tls.get("ssl_capath"))
                else:
                    context.load_default_certs()
                if "ssl_cert" in tls:
                    passphrase = tls.get("ssl_password", "")  # None would prompt on the terminal
                    context.load_cert_chain(tls["ssl_cert"], tls.get("ssl_key"), passphrase)
                if "ssl_cipher" in tls:
                    context.set_ciphers(tls["ssl_cipher"])
            except OSError as error:
                raise ConfigError(
                    f"The URL's TLS files or ciphers are unusable: {error}"
                ) from error
            self._context = context
        return self._context


async def _open(
    keywords: dict[str, Any], optional_tls: ssl.SSLContext | None
) -> private.Connection:
    conn: private.Connection = asyncmy.Connection(**keywords)  # type: ignore[no-untyped-call, assignment]
    private.record_sql(conn)
    try:
        await private.connect(conn, optional_tls)
        if "sock" not in keywords:
            enable_keepalive(private.open_transport(conn).get_extra_info("socket"))
    except BaseException as error:
        private.abort(conn)
        # An old server may offer only versions or ciphers of TLS that Python refuses.
        if isinstance(error, Error) and optional_tls and private.failed_at(conn, optional_tls):
            return await _open(keywords, None)
        raise
    return conn


def _read_parameters(url: ServerUrl) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for written, text in url.parameters.items():
        if normalize_name(written) in _IGNORED:
            continue
        name = _SPELLINGS.get(normalize_name(written))
        if name is None:
            raise url.unknown_parameter(written, _PARAMETERS, "Server settings go in settings.")
        try:
            value = _PARAMETERS[name][0](text)
        except (LookupError, ValueError):
            raise ConfigError(
                f"{name} in the database URL has a value that is not known."
            ) from None
        if given.setdefault(name, value) != value:
            raise ConfigError(f"The database URL gives {name} twice, with different values.")
    return given


def _tls_asked_for(tls: Mapping[str, Any]) -> int:
    """Work out one mode from all the TLS parameters, or refuse those that contradict each other."""
    if not tls:
        return _PREFERRED
    if "ssl_cert" not in tls and ("ssl_key" in tls or "ssl_password" in tls):
        raise ConfigError("The database URL has ssl_key or ssl_password, but no ssl_cert.")
    least, most = _DISABLED, _VERIFY_IDENTITY
    if any(isinstance(value, str) for value in tls.values()):
        least = _REQUIRED
    if tls.get("ssl") == _VERIFY_IDENTITY:  # ssl=true, which leaves the details to the others
        least = _REQUIRED
    elif "ssl" in tls:
        least, most = max(least, tls["ssl"]), tls["ssl"]
    if "ssl_mode" in tls:
        least, most = max(least, tls["ssl_mode"]), min(most, tls["ssl_mode"])
    if tls.get("ssl_disabled"):
        most = _DISABLED
    for name, mode in (("ssl_verify_cert", _VERIFY_CA), ("ssl_verify_identity", _VERIFY_IDENTITY)):
        if tls.get(name):
            least = max(least, mode)
        elif name in tls:
            most = min(most, mode - 1)
    if least > most:
        raise ConfigError("The TLS parameters in the database URL contradict each other.")
    names_authority = "ssl_ca" in tls or "ssl_capath" in tls
    if most == _REQUIRED and names_authority and "ssl_verify_cert" not in tls:
        return _VERIFY_CA  # as in MySQL's own clients
    return most
