"""libpq's keywords, and where it looks for those that a connection string leaves out."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from asyncpool.base.errors import ConfigError

_NAMED_LIKE_THEIR_VARIABLE = """channel_binding client_encoding gssdelegation gssencmode gsslib host
    hostaddr krbsrvname load_balance_hosts max_protocol_version min_protocol_version options
    passfile password port require_auth requirepeer service ssl_max_protocol_version
    ssl_min_protocol_version sslcert sslcertmode sslcompression sslcrl sslcrldir sslkey sslmode
    sslnegotiation sslrootcert sslsni target_session_attrs user"""
_WITHOUT_VARIABLE = """fallback_application_name keepalives keepalives_count keepalives_idle
    keepalives_interval oauth_client_id oauth_client_secret oauth_issuer oauth_scope replication
    scram_client_key scram_server_key sslkeylogfile sslpassword tcp_user_timeout"""
_VARIABLES = {
    **{name: "PG" + name.upper().replace("_", "") for name in _NAMED_LIKE_THEIR_VARIABLE.split()},
    "application_name": "PGAPPNAME",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "dbname": "PGDATABASE",
}
_SETTING_VARIABLES = {"timezone": "PGTZ", "datestyle": "PGDATESTYLE", "geqo": "PGGEQO"}
# libpq has one compiled in. These are Debian's, Red Hat's and a source build's.
_SYSTEM_FOLDERS = ("/etc/postgresql-common", "/etc/sysconfig/pgsql", "/usr/local/pgsql/etc")

KEYWORDS = (*_VARIABLES, *_WITHOUT_VARIABLE.split())


def defaults(keywords: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Give each default's name, value and source. Of two for one name, the first counts."""
    present = {name: os.environ[name] for name in os.environ if name.startswith("PG")}
    if service := keywords.get("service", present.get("PGSERVICE")):
        yield from _service_entries(service, keywords.get("servicefile"))
    for name, variable in (_VARIABLES | _SETTING_VARIABLES).items():
        value = present.get(variable)
        if value and not (name in _SETTING_VARIABLES and value.lower() == "default"):
            yield name, value, variable
    if present.get("PGREQUIRESSL", "").startswith("1"):
        yield "sslmode", "require", "PGREQUIRESSL"


def _service_entries(service: str, file: str | None) -> Iterator[tuple[str, str, str]]:
    own = r"%APPDATA%\postgresql\.pg_service.conf" if os.name == "nt" else "~/.pg_service.conf"
    folders = [os.environ["PGSYSCONFDIR"]] if os.getenv("PGSYSCONFDIR") else _SYSTEM_FOLDERS
    paths = [
        file or os.getenv("PGSERVICEFILE") or os.path.expanduser(os.path.expandvars(own)),
        *(os.path.join(folder, "pg_service.conf") for folder in folders),
    ]
    # Not configparser, which lets the last of two entries win, and quotes lines in its errors.
    for path in filter(os.path.exists, paths):
        is_inside = False
        for number, line in enumerate(Path(path).read_bytes().splitlines(), 1):
            text = os.fsdecode(line.strip())
            if text.startswith("["):
                if is_inside:
                    return
                is_inside = text.startswith(f"[{service}]")
            elif is_inside and text and not text.startswith(("#", ";")):
                name, equals, value = map(str.strip, text.partition("="))
                name = "dbname" if name == "database" else name
                if not equals or name not in KEYWORDS or name == "service":
                    raise ConfigError(f"Line {number} of {path} does not set a libpq keyword.")
                yield name, value, f"{name} in {path}"
        if is_inside:
            return
    raise ConfigError(f"The service {service!r} is not defined in {' or '.join(paths)}.")
