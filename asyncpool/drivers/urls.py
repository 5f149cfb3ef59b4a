"""Database URLs as people write them, taken apart.

No error here quotes the URL: when it is malformed, any part of it may be a password. For the same
reason the authority is not left to `urlsplit`, which also ends it at a `#` and knows one host only.
"""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from asyncpool.base.config import is_pool_option
from asyncpool.base.errors import ConfigError
from asyncpool.base.parsing import closest_name, parse_bool

_MEMORY = ":memory:"
_SCHEME = re.compile(r"[a-z][\w+.-]*(?=://)|(?:sqlite(?:\+\w+)?|file)(?=:)", re.I | re.A)
_KEYWORD = re.compile(  # libpq's name=value, or name='a value'
    r"\s*([\w.]+)\s*=\s*+(?:'((?:\\.|[^\\'])*)'|(?!')((?:\\.?|[^\\\s])*))", re.S | re.A
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[\w:.%-]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[^:]*))?")
_SECRET_NAME = r"(pas+w\w*?d|pwd|secret|\bpass\b)"  # misspelled, or in another client's words
_EMBEDDED_SECRET = re.compile(rf"{_SECRET_NAME}\s*=|[?;&]\s*{_SECRET_NAME}|://[^/]*:.*@", re.I)
_CUSTOM_SETTING = re.compile(r"(-c\s*|--)\w+(\.\w+)+=|[\s,]@\w+")  # -c app.secret=, SET @secret
# A raw @ in one of these is taken at face value; anywhere else it may be the end of a password.
_MAY_HOLD_AT = re.compile(r"(?:user(?:name)?|(?:ssl)?password|application_?name)=[^/?]*", re.I)
_SQLITE_URI_PARAMETERS = ("cache", "immutable", "mode", "modeof", "nolock", "psow", "vfs")
_ENCODE = (
    "percent-encode special characters in the user name, password and parameters "
    "(@ is %40, / is %2F, ? is %3F, & is %26, % is %25), as urllib.parse.quote(text, safe='') does"
)


class Host(NamedTuple):
    """A host name, an IP address or a Unix socket path. An empty name is the driver's default."""

    name: str
    port: int | None = None


@dataclass(frozen=True, slots=True)
class ServerUrl:
    """The decoded parts of a database server's URL. What it leaves out is None or empty."""

    scheme: str
    hosts: tuple[Host, ...]
    user: str | None
    password: str | None = field(repr=False)
    database: str | None
    parameters: Mapping[str, str] = field(repr=False)  # may hold a key's passphrase
    pool_options: Mapping[str, str]
    # If true, errors must not quote parameters: after a raw &, one may be the rest of the secret.
    has_secret_parameter: bool = field(default=False, repr=False)

    def unknown_parameter(self, name: str, known: Collection[str], advice: str) -> ConfigError:
        """The error for a parameter that the driver cannot use. `advice` is for no near match."""
        if nearest := closest_name(name, known):
            advice = f"Did you mean {nearest}?"
        shown = "(not shown, as it may be part of the password)"
        shown = shown if self.has_secret_parameter else repr(name)
        return ConfigError(f"Unknown parameter {shown} in the database URL. {advice}")


@dataclass(frozen=True, slots=True)
class SqliteUrl:
    """The decoded parts of a SQLite URL."""

    path: str | None  # absolute, or None for a database in memory
    read_only: bool
    uri_parameters: Mapping[str, str]  # SQLite's own: mode, cache, immutable, vfs, ...
    parameters: Mapping[str, str] = field(repr=False)  # the rest, such as timeout
    pool_options: Mapping[str, str]
    memory_name: str | None = None  # the name in file:name?mode=memory

    @property
    def in_memory(self) -> bool:
        """Whether the database has no file."""
        return self.path is None


def clean_url(url: object) -> str:
    """Return the plain URL for text, a URL object, a secret that holds one, or a SQLite path."""
    text = _text_of(url)
    from_jdbc = False
    previous = None
    while text != previous:
        previous = text
        text = text.strip().removeprefix("\ufeff")
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            text = text[1:-1]
        if text[:5].lower() == "jdbc:":
            text, from_jdbc = text[5:], True
    if not text:
        raise ConfigError("The database URL is empty. Is DATABASE_URL, or its like, set?")
    if re.match(r"\w+\s*=", text, re.A):
        return _url_from_keywords(text)
    if scheme := _SCHEME.match(text):
        text = scheme[0].lower() + text[scheme.end() :]
    if from_jdbc and text.startswith("postgres") and not re.search("[?&]ssl(mode|factory)=", text):
        # JDBC's ssl=true verifies the server and libpq's does not; the prefix that told is gone.
        text = re.sub(r"(?<=[?&])ssl(=true)?(?=&|$)", "sslmode=verify-full", text, flags=re.I)
    return text


def scheme_of(url: str) -> str:
    """Return the scheme of a cleaned URL, such as `postgresql+asyncpg`, `sqlite` or `file`."""
    if scheme := _SCHEME.match(url):
        return scheme[0]
    raise ConfigError(
        "The database URL does not start with a scheme. Write postgresql://user@host/database "
        "or host=... dbname=... for a server, sqlite:///app.db or a pathlib.Path for a file, "
        "or sqlite:///:memory:."
    )


def parse_server_url(url: object) -> ServerUrl:
    """Take apart `scheme://user:password@host:port,host:port/database?name=value`.

    As in libpq, the parameters host, port, user, password and dbname replace those parts.
    """
    text = clean_url(url)
    scheme = scheme_of(text)
    if not text.startswith(f"{scheme}://"):
        raise ConfigError(f"A server's URL starts with {scheme}://, two slashes included.")
    location, _, query = text.removeprefix(f"{scheme}://").partition("?")
    authority, _, path = location.partition("/")
    _refuse_ambiguous_at_sign(authority, path, query)
    credentials, _, host_list = authority.rpartition("@")
    user, colon, password = credentials.partition(":")
    if password == "***":
        raise ConfigError(
            "The password in the database URL is a mask, as str() of a SQLAlchemy URL leaves it. "
            "Pass the URL object itself."
        )

    pairs = _parse_query(query)
    named = dict(pairs)
    has_secret_parameter = any(re.search(_SECRET_NAME, name, re.I) for name in named)
    _refuse_embedded_secret(*map(unquote, (user, host_list, path)))
    if not colon and "password" not in named:
        _refuse_mistyped_colon(user, host_list)
    listed = [_parse_host(entry) for entry in host_list.split(",")]
    named.pop("host", None)
    # SQLAlchemy repeats host= where libpq uses commas.
    names = ",".join(value for name, value in pairs if name == "host" and value)
    names = names or ",".join(host.name for host in listed)
    ports = named.pop("port", "") or ",".join(str(host.port or "") for host in listed)
    hosts = split_hosts(names or "," * ports.count(","), ports)
    if names and not all(host.name for host in hosts):
        raise ConfigError("The list of hosts in the database URL has an empty entry.")

    def part(written: str, *names: str) -> str | None:
        values = [named.pop(name, "") for name in names]
        return next(filter(None, values), _decode(written)) or None

    return ServerUrl(
        scheme=scheme,
        hosts=() if hosts == [Host("")] else tuple(hosts),
        user=part(user, "user", "username"),
        password=part(password, "password"),
        database=part(path, "dbname", "database"),
        pool_options=_take_pool_options(named),
        parameters=named,
        has_secret_parameter=has_secret_parameter,
    )


def split_hosts(names: str, ports: str) -> list[Host]:
    """Pair up two comma-separated lists. One port serves all, and a host may bring its own."""
    hosts = [_parse_host(entry, is_decoded=True) for entry in names.split(",")]
    numbers = [_parse_port(port.strip()) for port in ports.split(",")]
    if len(set(numbers)) == 1:
        numbers = numbers[:1] * len(hosts)
    if len(numbers) != len(hosts):
        raise ConfigError(f"The database is given {len(numbers)} ports for {len(hosts)} hosts.")
    return [Host(host.name, host.port or port) for host, port in zip(hosts, numbers, strict=True)]


def parse_sqlite_url(url: object) -> SqliteUrl:
    """Take apart SQLAlchemy's `sqlite:///path` or SQLite's `file:path`."""
    text = clean_url(url)
    scheme = scheme_of(text)
    if scheme.partition("+")[0] not in ("sqlite", "sqlite3", "file"):
        raise ConfigError(f"A SQLite URL starts with sqlite: or file:, not {scheme}:.")
    if scheme == "file":
        text = text.partition("#")[0]
    location, _, query = text.partition("?")
    _refuse_embedded_secret(location.rpartition("/")[2])
    name = _sqlite_name(location)
    named = dict(_parse_query(query))
    named.pop("uri", None)  # SQLAlchemy's switch for what is always understood here
    uri_parameters = {key: named.pop(key) for key in _SQLITE_URI_PARAMETERS if key in named}
    mode = uri_parameters.get("mode", "rwc")
    if mode not in ("ro", "rw", "rwc", "memory"):
        raise ConfigError("mode in a SQLite URL must be ro, rw, rwc or memory.")
    is_nameless = name in ("", _MEMORY)
    in_memory = is_nameless or mode == "memory" or uri_parameters.get("vfs") == "memdb"
    return SqliteUrl(
        path=None if in_memory else _absolute(name),
        read_only=mode == "ro" or bool(parse_bool(uri_parameters.get("immutable"))),
        uri_parameters=uri_parameters,
        pool_options=_take_pool_options(named),
        parameters=named,
        memory_name=name if in_memory and not is_nameless else None,
    )


def _text_of(url: object) -> str:
    if hasattr(url, "get_secret_value"):
        url = url.get_secret_value()
    if url is None:
        raise ConfigError("The database URL is None. Is DATABASE_URL, or its like, set?")
    if isinstance(url, os.PathLike):
        path = os.fsdecode(url)
        return "sqlite:///" + (path if path == _MEMORY else quote(os.fsencode(_absolute(path))))
    if hasattr(url, "render_as_string"):
        return _text_of_sqlalchemy_url(url)
    if isinstance(url, bytes):
        return os.fsdecode(url)
    if isinstance(url, str):
        return str.__str__(url)  # the value, for a member of a (str, Enum) too
    if not _SCHEME.match(text := str(url)):
        raise ConfigError(f"The database URL must be text or a URL, not {type(url).__name__}.")
    return text


def _text_of_sqlalchemy_url(url: Any) -> str:
    """SQLAlchemy 2.0 does not encode the database's name, so that is left out and put back."""
    text: str = url.set(database="").render_as_string(hide_password=False)
    location, mark, query = text.replace(" ", "%20").partition("?")
    return location + quote(url.database or "") + mark + query


def _url_from_keywords(text: str) -> str:
    """Rewrite libpq's `host=db dbname=orders`."""
    named, position = {}, 0
    while position < len(text):
        if not (item := _KEYWORD.match(text, position)):
            raise ConfigError(
                "The connection string is not a list of name=value. Put single quotes around a "
                "value that has spaces, and a backslash before a quote or backslash in it."
            )
        value = re.sub(r"\\(.?)", r"\1", item[2] or item[3] or "", flags=re.S)
        named[item[1]], position = quote(os.fsencode(value), safe=""), item.end()
    return "postgresql://?" + "&".join(f"{name}={value}" for name, value in named.items())


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _decode(text: str) -> str:
    if re.search("[\r\n]", text):
        raise ConfigError("The database URL has a line break in it.")
    # The error is raised outside the handler, because a UnicodeError holds the text.
    with suppress(UnicodeError):
        decoded = unquote(text, errors="strict")
        if b"\0" not in decoded.encode():
            return decoded
    raise ConfigError(f"The database URL does not decode to UTF-8 text without NULs; {_ENCODE}.")


def _parse_query(query: str) -> list[tuple[str, str]]:
    pairs = []
    for item in filter(None, query.split("&")):
        name, equals, value = item.partition("=")
        name = _decode(name)
        if not equals or not re.fullmatch(r"[\w.$-]+", name):
            raise ConfigError(f"A parameter in the database URL is not name=value; {_ENCODE}.")
        # Form encoders write a space as +, but in a generated password it is a plus.
        if not re.search(_SECRET_NAME, name, re.I):
            value = value.replace("+", " ")
        pairs.append((name, _decode(value)))
    _refuse_embedded_secret(*(v for name, v in pairs if not re.search(_SECRET_NAME, name, re.I)))
    return pairs


def _refuse_embedded_secret(*parts: str) -> None:
    """A mistyped separator leaves the password in a part that drivers and servers quote."""
    if any(_EMBEDDED_SECRET.search(_CUSTOM_SETTING.sub("", part)) for part in parts):
        raise ConfigError(
            "The database URL has a password inside another of its parts. Check the separators: "
            "? goes before the first parameter and & between them, or spaces in host=... form."
        )


def _take_pool_options(named: dict[str, str]) -> dict[str, str]:
    return {name: named.pop(name) for name in list(named) if is_pool_option(name)}


def _refuse_ambiguous_at_sign(authority: str, path: str, query: str) -> None:
    """In `user:1/x@host`, the authority seems to be the host `user` and the port 1."""
    doubtful = [path]
    doubtful += (item for item in query.split("&") if not (path and _MAY_HOLD_AT.fullmatch(item)))
    has_colon = ":" in f"{authority}/{path}?{query}".rpartition("@")[0]
    # Oracle's clients write user/password@host.
    may_be_user = "@" in path and "@" not in authority and authority not in ("", "localhost")
    if may_be_user or (has_colon and any("@" in text for text in doubtful)):
        raise ConfigError(
            f"The database URL has an @ after a / or ?, so its host is in doubt; {_ENCODE}."
        )


def _refuse_mistyped_colon(user: str, host: str) -> None:
    """In `user;password@host` the password is part of the user name, which servers quote."""
    name, _, domain = user.partition("@")
    # Cloud logins with a token are me@corp.com, and Azure's are me@db on the host db.azure.com.
    is_domain = re.fullmatch(r"([\w-]+\.)+[a-z]{2,}", domain) or host.startswith(f"{domain}.")
    if re.search(r"[;,=&|#@\\\s\N{FULLWIDTH COLON}]", name if is_domain else user):
        raise ConfigError(
            "The user name in the database URL has a special character in it. "
            f"Put a colon before the password, and {_ENCODE}."
        )


def _parse_host(entry: str, *, is_decoded: bool = False) -> Host:
    entry = entry.strip()
    if is_decoded and re.fullmatch(r"([/@]|\w:[\\/]).*|[\w.%-]*(:[\w.%-]*){2,}", entry):
        return Host(entry)  # a path or a bare IPv6 address: its colons mark no port
    if parts := _HOST.fullmatch(entry):
        port = _parse_port(parts["port"] or "")
        if parts["ipv6"]:
            return Host(parts["ipv6"].replace("%25", "%"), port)
        name = parts["name"] if is_decoded else _decode(parts["name"])
        if name.startswith("/") or re.fullmatch(r"([\w-]{1,63}(\.|$))*", name):
            return Host(name, port)
    raise ConfigError(
        "A host of the database is not a name, an address (IPv6 in [brackets]) or an "
        f"encoded socket directory. If it is part of a password, {_ENCODE}."
    )


def _parse_port(text: str) -> int | None:
    if not text:
        return None
    if re.fullmatch("[0-9]{1,5}", text) and 0 < int(text) < 65536:
        return int(text)
    raise ConfigError(
        "A port of the database is not a number from 1 to 65535. "
        f"If it is part of a password, add the @host and {_ENCODE}."
    )


def _sqlite_name(location: str) -> str:
    scheme, _, name = location.partition(":")
    if name.startswith("//") and name != f"//{_MEMORY}":
        host, slash, name = name[2:].partition("/")
        if host not in (("", "localhost") if scheme == "file" else ("",)):
            raise ConfigError(
                "A SQLite URL has no host. Write sqlite:///app.db (three slashes) for a relative "
                "path and sqlite:////data/app.db (four) for an absolute one."
            )
        if scheme == "file" and not (os.name == "nt" and name[1:2] == ":"):
            name = slash + name
    # SQLAlchemy encodes the colon when it renders a URL object.
    if scheme != "file" and name.startswith(("file:", "file%3A")):
        return _sqlite_name(name.replace("file%3A", "file:", 1))
    return _MEMORY if name == f"//{_MEMORY}" else _decode(name)
