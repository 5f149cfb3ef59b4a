"""The parameters of a PostgreSQL URL, on real servers."""

import fcntl
import os
import re
import socket
import ssl
import traceback
from urllib.parse import quote

import asyncpg
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncpool.base.errors import ConfigError
from asyncpool.drivers.asyncpg.connect import ConnectionFactory
from asyncpool.drivers.sockets import has_input
from tests.rig import Postgres

USES_TLS = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
PORT = "select inet_server_port()"


async def arguments_for(url):
    """What `asyncpg.connect` would be called with."""

    async def connect(*, timeout, **arguments):
        raise LookupError(arguments)

    with pytest.raises(LookupError) as caught:
        await ConnectionFactory(url, connect=connect).connect({}, None)
    return caught.value.args[0]


@pytest.mark.parametrize(
    ("query", "keywords"),
    [
        ("", {}),
        ("ssl=true", {"ssl": "require"}),
        ("ssl=false", {"ssl": "disable"}),
        ("ssl=true&sslmode=verify-ca", {"ssl": "verify-ca"}),
        ("sslmode=VERIFY_FULL", {"ssl": "verify-full"}),
        ("sslrootcert=system", {"ssl": True}),
        ("sslmode=require&sslaccept=strict", {"ssl": True}),
        ("statement_cache_size=0", {"statement_cache_size": 0}),
        ("prepared_statement_cache_size=7", {"statement_cache_size": 7}),
        ("prepareThreshold=0", {"statement_cache_size": 0}),
        ("socketTimeout=2", {"command_timeout": 2}),
        ("channelBinding=require", {"ssl": True}),
        ("workaround=supabase-pooler.vercel&supa=base-pooler.x&reconnect=true", {}),
        ("channel_binding=prefer&gssencmode=disable&reWriteBatchedInserts=true&keepalives=1", {}),
    ],
)
async def test_parameters_become_asyncpg_keywords(query, keywords):
    assert await arguments_for(f"postgresql://db?{query}") == {"host": "db", **keywords}


async def test_jdbcs_kinds_of_server(ask, primary, standby):
    url = f"postgresql://postgres@127.0.0.1:{primary.port},127.0.0.1:{standby.port}/postgres"
    assert await ask(f"{url}?targetServerType=secondary", PORT) == standby.port


async def test_jdbc_ssl_verifies_the_server_unless_told_not_to():
    url = "jdbc:postgresql://db/x?ssl=true"
    assert (await arguments_for(url))["ssl"] == "verify-full"
    trusting = f"{url}&sslfactory=org.postgresql.ssl.NonValidatingFactory"
    assert (await arguments_for(trusting))["ssl"] == "require"


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ("max_size=5&pgbouncer=true", {"max_size": "5", "pgbouncer": "true"}),
        ("connection_limit=5&pool_timeout=2", {"max_size": "5", "acquire_timeout": "2"}),
        ("connectTimeout=3", {"connect_timeout": "3"}),
        ("connect_timeout=0", {"connect_timeout": "none"}),
        ("pool_size=5", {"pool_size": "5"}),
    ],
)
def test_pool_options_go_to_the_pool(client, query, options):
    assert client.factory(f"postgresql://?{query}").pool_options == options


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("gssencmode=require", "cannot honour gssencmode.*psycopg"),
        ("require_auth=scram-sha-256", "cannot honour"),
        ("requirepeer=postgres", "cannot honour"),
        ("sslcrldir=/crl", "cannot honour"),
        ("ssl=true&sslmode=prefer", "ask for require"),
        ("sslrootcert=system&sslmode=require", "ask for verify-full"),
        ("sslmode=required", "sslmode.*one of"),
        ("sslmod=require", "Did you mean sslmode"),
        ("statement_timout=1", "Did you mean statement_timeout"),
        ("target_session_attrs=writer", "read-write"),
        ("statement_cache_size=-1", "whole number"),
        ("keepalives_count=128", "0 to 127"),
        ("command_timeout=soon", "seconds"),
    ],
)
def test_bad_parameters_are_refused(query, complaint):
    with pytest.raises(ConfigError, match=complaint):
        ConnectionFactory(f"postgresql://db/x?{query}")


@settings(max_examples=500, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*"@#/?:&=,% ", "Zq", "7931", "&ssl=", "&port="])),
    st.sampled_from(["app:{}@db/x", "app:{}", "db/x?password={}", "db/x?sslpassword={}"]),
)
def test_no_part_of_a_password_shows(pieces, form):
    try:
        factory = ConnectionFactory("postgresql://" + form.format("".join(pieces)))
        shown = repr([factory, factory.pool_options])
    except ConfigError as error:
        assert error.__cause__ is error.__context__ is None
        shown = repr(error)
    assert not re.search("Zq|7931", re.sub("0x[0-9a-f]+", "", shown), re.I)


@pytest.mark.parametrize(
    ("query", "setting", "value"),
    [
        ("ApplicationName=a+b", "application_name", "a b"),
        ("fallback_application_name=a", "application_name", "a"),
        ("options=-c%20work_mem%3D9MB", "work_mem", "9MB"),
        ("statement_timeout=5s&connect_timeout=3&keepalives=1", "statement_timeout", "5s"),
        ("currentSchema=a,b", "search_path", "a,b"),
        ("schema=My%22App", "search_path", '"My""App"'),
        ("TimeZone=Asia/Tokyo", "timezone", "Asia/Tokyo"),
        ("app.tenant=7", "app.tenant", "7"),
        ("readOnly=true", "transaction_read_only", "on"),
    ],
)
async def test_settings_reach_the_server(ask, primary, query, setting, value):
    assert await ask(f"{primary.url}?{query}", f"show {setting}") == value


async def test_the_servers_session_settings_are_known(primary):
    rows = primary.sql(
        "select name from pg_settings where context = 'user' and category <> 'Developer Options'"
        " and name not like 'transaction\\_%' and name <> 'tcp_user_timeout'"
    )
    query = "&".join(f"{name}=1" for (name,) in rows)
    assert (
        len((await arguments_for(f"postgresql://?{query}"))["server_settings"]) == len(rows) > 100
    )


async def test_arguments_override_the_url_and_settings_merge(ask, primary, down):
    factory = ConnectionFactory(
        f"postgresql://postgres@127.0.0.1:{down.port},127.0.0.1:{down.port}?a.x=url&a.y=url"
    )
    address = {"host": "127.0.0.1", "port": primary.port}
    assert (factory.host_count({}), factory.host_count(address)) == (2, 1)
    both = "select current_setting('a.x') || current_setting('a.y')"
    assert await ask(factory, both, **address, server_settings={"a.y": "arg"}) == "urlarg"
    assert await ask(factory, both, dsn=primary.url) == "urlurl"


async def test_a_bare_url_leaves_the_environment_in_charge(client, primary, monkeypatch):
    monkeypatch.setenv("PGHOST", "127.0.0.1")
    monkeypatch.setenv("PGPORT", str(primary.port))
    monkeypatch.setenv("PGUSER", "postgres")
    assert await client.ask("postgresql://", PORT) == primary.port


async def test_service_file(ask, primary, tmp_path):
    file = tmp_path / "services"
    file.write_text(f"[main]\nhost=127.0.0.1\nport={primary.port}\nuser=postgres\n")
    assert await ask(f"postgresql://?service=main&servicefile={file}", PORT) == primary.port


async def test_scram(ask, primary):
    assert await ask(primary.url_for(user="app", password=primary.password), "select user") == "app"
    stale = primary.url_for(user="app", password="Zq" + "stale")
    assert await ask(stale, "select user", password=lambda: primary.password) == "app"
    with pytest.raises(asyncpg.InvalidPasswordError) as caught:
        await ask(stale, "select 1")
    assert "Zq" not in "".join(traceback.format_exception(caught.value))


async def test_unix_socket(client, primary):
    encoded = f"postgresql://postgres@{quote(str(primary.folder), safe='')}:{primary.port}"
    for url in (primary.socket_url(), encoded):
        assert await client.ask(url, "select inet_server_addr() is null")


async def test_ipv6(client):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    server = Postgres(listen_addresses="::1")
    with (server.data / "pg_hba.conf").open("a") as rules:
        rules.write("host all all ::1/128 trust\n")
    with server:
        url = f"postgresql://postgres@[::1]:{server.port}"
        assert await client.ask(url, "select host(inet_server_addr())") == "::1"


@pytest.mark.parametrize(
    ("query", "encrypted"),
    [
        ("", True),
        ("sslmode=disable", False),
        ("ssl=true", True),
        ("ssl=require&ssl_min_protocol_version=TLSv1.3", True),
        ("sslmode=verify-full&sslrootcert={}", True),
        ("sslmode=require&sslaccept=strict&sslcert={}", True),
    ],
)
async def test_tls_modes(client, secure, query, encrypted):
    assert await client.ask(f"{secure.url}?{query.format(secure.authority)}", USES_TLS) is encrypted


@pytest.mark.parametrize("query", ["sslmode=verify-ca&sslrootcert={}", "sslrootcert=system"])
async def test_a_strangers_certificate_is_refused(ask, secure, down, query, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    url = f"postgresql://postgres@127.0.0.1:{down.port},127.0.0.1:{secure.port}"
    with pytest.raises(ssl.SSLCertVerificationError):
        await ask(f"{url}?{query.format(tmp_path / 'other.pem')}", "select 1")


async def test_required_tls_is_never_dropped(ask, primary):
    with pytest.raises(ConnectionError, match="rejected SSL"):
        await ask(f"{primary.url}?ssl=true", "select 1", ssl=None)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="Linux's socket options")
@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("sslmode=disable", [1, 30, 10, 6, 90_000]),
        ("keepalives_idle=5&keepalives_interval=2&keepalives_count=3", [1, 5, 2, 3, 11_000]),
        ("tcp_user_timeout=1234", [1, 30, 10, 6, 1234]),
        ("keepalives=0", [0]),
    ],
)
async def test_keepalive(secure, query, expected):
    connection = await ConnectionFactory(f"{secure.url}?{query}").connect({}, None)
    sock = connection._transport.get_extra_info("socket")
    found = [sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)]
    for name in ("KEEPIDLE", "KEEPINTVL", "KEEPCNT", "USER_TIMEOUT"):
        found.append(sock.getsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}")))
    await connection.close()
    assert found[: len(expected)] == expected


def test_has_input_sees_data_and_hang_ups_on_any_descriptor():
    number = min(1024, os.sysconf("SC_OPEN_MAX") - 1)  # select() stops at 1023
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.socket(fileno=fcntl.fcntl(ours, fcntl.F_DUPFD, number)) as high:
        assert not has_input(high.fileno())
        theirs.send(b"x")
        assert has_input(high.fileno())
        assert ours.recv(1) == b"x"
        assert not has_input(high.fileno())
        theirs.close()
        assert has_input(high.fileno())
    assert has_input(high.fileno())
