"""From a MySQL URL to an open asyncmy connection."""

from __future__ import annotations

import difflib
import ssl
from collections.abc import Callable, Mapping
from typing import Any

import asyncmy
from asyncmy.charset import charset_by_name
from asyncmy.constants import CLIENT

from asyncpool.base.errors import ConfigError
from asyncpool.drivers.sockets import enable_keepalive
from asyncpool.drivers.urls import ServerUrl, parse_server_url

_NO_LIMIT = 31_536_000  # the longest connect_timeout that asyncmy takes; the pool has its own
_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)

# How much is asked of TLS, from least to most.
_DISABLED, _PREFERRED, _REQUIRED, _VERIFY_CA, _VERIFY_IDENTITY = range(5)
# MySQL's names, then those of libpq, MariaDB's JDBC driver, Go's driver and Prisma.
_TLS_MODES = {
    **dict.fromkeys(("disabled", "disable"), _DISABLED),
    **dict.fromkeys(("preferred", "prefer"), _PREFERRED),
    **dict.fromkeys(("required", "require", "trust", "skipverify"), _REQUIRED),
    "acceptinvalidcerts": _REQUIRED,
    "verifyca": _VERIFY_CA,
    **dict.fromkeys(("verifyidentity", "verifyfull", "strict"), _VERIFY_IDENTITY),
}


def _squashed(text: str) -> str:
    return text.strip().lower().replace("_", "").replace("-", "")


def _switch(text: str) -> bool:
    return _SWITCHES[text.strip().lower()]


def _charset(text: str) -> str:
    name = _squashed(text)
    name = "utf8mb4" if text.lower() == "utf-8" else name
    if charset_by_name(name) is None:
        raise KeyError(name)
    return name


def _tls_mode(text: str) -> int:
    word = _squashed(text)
    if word in _SWITCHES:
        return _VERIFY_IDENTITY if _SWITCHES[word] else _DISABLED
    return _TLS_MODES[word]


# A parameter's own name, how to read it, and what other clients call it.
_PARAMETERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "allow_public_key_retrieval": (_switch, ""),
    "autocommit": (_switch, ""),
    "binary_prefix": (_switch, ""),
    "charset": (_charset, "characterencoding"),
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
    for spelling in (_squashed(name), *others.split())
}


class Dialer:
    """Opens asyncmy connections for one URL, which is checked here."""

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

    async def dial(self, arguments: Mapping[str, Any]) -> Any:
        """Connect. `arguments` override the URL, except that they cannot turn its TLS off."""
        keywords: dict[str, Any] = {"connect_timeout": _NO_LIMIT, **self._keywords}
        if "db" in arguments:
            keywords.pop("database", None)
        keywords |= {k: v for k, v in arguments.items() if v is not None or k == "autocommit"}
        keywords["client_flag"] = keywords.get("client_flag", 0) | CLIENT.SESSION_TRACK
        if isinstance(keywords.get("password"), str):
            # asyncmy would use Latin-1, where the server's own clients use UTF-8.
            keywords["password"] = keywords["password"].encode()
        if self._tls_mode == _DISABLED or keywords.get("ssl") not in (None, False):
            return await _connect(keywords)
        if self._tls_mode == _PREFERRED:
            return await self._connect_with_tls_if_offered(keywords)
        if "ssl" in keywords:
            raise ConfigError("connect_args has ssl=False, but the database URL asks for TLS.")
        return await _connect(keywords | {"ssl": self._tls_context()})

    async def _connect_with_tls_if_offered(self, keywords: dict[str, Any]) -> Any:
        try:
            return await _connect(keywords | {"ssl": self._tls_context()})
        except _NoTls:
            return await _connect(keywords)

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


class _NoTls(asyncmy.errors.OperationalError):
    """The server does not offer TLS."""


async def _connect(keywords: dict[str, Any]) -> Any:
    conn: Any = asyncmy.Connection(**keywords)  # type: ignore[no-untyped-call]
    if conn._client_flag & CLIENT.SSL:
        authenticate = conn._request_authentication

        async def authenticate_over_tls() -> Any:
            # asyncmy would start TLS regardless, and report a garbled handshake.
            if not conn.server_capabilities & CLIENT.SSL:
                raise _NoTls(2026, "TLS is required, but the server does not offer it")
            return await authenticate()

        conn._request_authentication = authenticate_over_tls
    try:
        await conn.connect()
        if "sock" not in keywords:
            enable_keepalive(conn._transport.get_extra_info("socket"))
    except BaseException:
        conn.close()
        raise
    finally:
        vars(conn).pop("_request_authentication", None)
    return conn


def _read_parameters(url: ServerUrl) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for written, text in url.parameters.items():
        name = _SPELLINGS.get(_squashed(written))
        if name is None:
            if url.has_secret_parameter:
                raise ConfigError(
                    "asyncmy cannot use one of the parameters in the database URL. If it is part "
                    "of a password, percent-encode that."
                )
            nearest = difflib.get_close_matches(written, _PARAMETERS, n=1, cutoff=0.75)
            advice = f"Did you mean {nearest[0]}?" if nearest else "Server settings go in settings."
            raise ConfigError(f"asyncmy cannot honour the URL parameter {written!r}. {advice}")
        try:
            value = _PARAMETERS[name][0](text)
        except (KeyError, ValueError):
            raise ConfigError(
                f"{name} in the database URL has a value that is not known."
            ) from None
        if given.setdefault(name, value) != value:
            raise ConfigError(f"The database URL gives {name} twice, with different values.")
    return given


def _tls_asked_for(tls: Mapping[str, Any]) -> int:
    """Work out one mode from all the TLS parameters, or refuse those that contradict each other."""
    if not tls:
        return _DISABLED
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
