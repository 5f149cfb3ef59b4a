"""Connection strings, services and variables mean what they mean to libpq, which is the oracle."""

import asyncio
import socket
import ssl
from urllib.parse import quote

import asyncpg
import psycopg
import pytest
import trustme
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from psycopg import pq

import asyncpool
from asyncpool import ConfigError
from asyncpool.drivers.postgres import hosts, libpq
from asyncpool.drivers.postgres.parameters import ConnectionString
from asyncpool.drivers.psycopg import PsycopgConnector
from tests.rig import eventually

SESSION = """select concat_ws('|', user, current_database(), inet_server_port(),
    current_setting('application_name'), current_setting('timezone'), current_setting('work_mem'),
    current_setting('datestyle'), (select ssl from pg_stat_ssl where pid = pg_backend_pid()))"""
PORT = "select inet_server_port()"
FAILURES = (ConfigError, OSError, asyncpg.PostgresError, psycopg.OperationalError)


def libpq_session(conninfo):
    """What libpq itself connects to, or None if it fails."""
    conn = pq.PGconn.connect(conninfo.encode())
    try:
        if conn.status == pq.ConnStatus.OK:
            return conn.exec_(SESSION.encode()).get_value(0, 0).decode()
    finally:
        conn.finish()


@pytest.fixture
async def names(monkeypatch):
    """Maps a made-up name to the servers that it resolves to. Nothing asks a real resolver."""
    table = {}

    async def getaddrinfo(_, host, port, **options):
        if host not in table:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        places = [("127.0.0.1", server.port) for server in table[host]]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", place) for place in places]

    monkeypatch.setattr(type(asyncio.get_running_loop()), "getaddrinfo", getaddrinfo)
    return table


def test_the_keywords_and_variables_are_libpqs():
    for option in pq.Conninfo.parse(b""):
        assert option.keyword.decode() in (*libpq.KEYWORDS, "servicefile")
        if option.envvar and option.keyword != b"servicefile":
            assert libpq._VARIABLES[option.keyword.decode()] == option.envvar.decode()


@settings(
    max_examples=500,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.sampled_from([*" \t\n'\\=%&+@/?é", "a", " options=", " dbname = ", "''"])))
def test_the_keyword_form_is_read_as_libpq_reads_it(pieces):
    text = f"user=app password={''.join(pieces)} sslkey=k"
    try:
        expected = psycopg.conninfo.conninfo_to_dict(text)
    except psycopg.ProgrammingError:
        with pytest.raises(ConfigError):
            PsycopgConnector(text)
    else:
        found = ConnectionString(text).keywords
        assert {k: v for k, v in found.items() if v} == {k: v for k, v in expected.items() if v}


@pytest.mark.parametrize(
    "text",
    [
        "user=app;password=hunter2",
        "Host=127.0.0.1;Username=app;Password=hunter2",
        "user=app,password=hunter2",
        "user= password=hunter2",
        "user=app password hunter2",
        "user=app password=a hunter2",
        "user=app password=a hunter2=b",
        "user=app password='hunter2",
        "dbname=postgresql://app:hunter2@127.0.0.1",
        "DATABASE_URL=postgresql://app:hunter2@127.0.0.1",
    ],
)
def test_a_mistyped_keyword_string_does_not_show_the_password(client, text):
    with pytest.raises(ConfigError) as caught:
        client.factory(text)
    assert "hunter2" not in str(caught.value)


async def test_the_keyword_form_opens_a_pool(primary, monkeypatch):
    text = f"host=127.0.0.1 port={primary.port} user=app password='{primary.password}' "
    text += "dbname=postgres max_size=1"
    monkeypatch.setenv("DATABASE_URL", text)
    for pool in (asyncpool.from_env(), asyncpool.create_pool(PsycopgConnector(text))):
        async with pool:
            assert (await pool.fetchval("select user"), pool.config.max_size) == ("app", 1)


SERVICES = """
# a comment
[other]
not valid, and not read
[main]
host=127.0.0.1
port={port}
user=postgres
dbname=template1
application_name=from the service
application_name=a repeat
options=-c work_mem=7MB
[main]
sslmode=require
[strict]
sslmode=require
[bound]
channel_binding=require
[scram]
require_auth=scram-sha-256
[broken]
sslmod=require
[nested]
service=main
"""
HERE = "host=127.0.0.1 port={port} user=postgres "


@pytest.mark.parametrize(
    ("text", "variables", "connects"),
    [
        ("service=main", {}, True),
        ("postgresql://", {"PGSERVICE": "main"}, True),
        ("postgresql:///postgres?service=main&application_name=url", {"PGSERVICE": "strict"}, True),
        ("service=main", {"PGHOST": "/nowhere", "PGPORT": "1", "PGAPPNAME": "env"}, True),
        ("service=main options=''", {"PGOPTIONS": "-c work_mem=9MB", "PGTZ": "Asia/Tokyo"}, True),
        ("service=system", {}, True),
        (HERE, {"PGOPTIONS": "-c work_mem=9MB -c timezone=Asia/Dubai", "PGAPPNAME": "env"}, True),
        (HERE + "options='-c timezone=Asia/Dubai'", {"PGTZ": "Asia/Tokyo"}, True),
        (HERE, {"PGTZ": "DEFAULT", "PGDATESTYLE": "ISO, DMY", "PGDATABASE": "template1"}, True),
        (HERE + "fallback_application_name=last", {"PGAPPNAME": "env"}, True),
        (HERE + "sslmode=disable", {"PGSSLMODE": "require"}, True),
        ("user=postgres", {"PGHOSTADDR": "127.0.0.1", "PGPORT": "{port}"}, True),
        ("user=postgres port={down},{port}", {"PGHOST": "127.0.0.1,127.0.0.1"}, True),
        ("user=postgres port={down},{port}", {"PGHOSTADDR": "127.0.0.1,127.0.0.1"}, True),
        ("user=postgres hostaddr=127.0.0.1,127.0.0.1 port={down},{port}", {}, True),
        (HERE + "service=unknown", {}, False),
        (HERE, {"PGSERVICE": "unknown"}, False),
        (HERE + "service=broken", {}, False),
        (HERE + "service=nested", {}, False),
        (HERE + "service=strict", {"PGSSLMODE": "disable"}, False),
        (HERE + "service=bound", {}, False),
        (HERE + "service=scram", {}, False),
        (HERE, {"PGSSLROOTCERT": "system"}, False),
        (HERE + "sslmode=disable", {"PGSSLROOTCERT": "system"}, False),
        (HERE, {"PGCHANNELBINDING": "require"}, False),
        (HERE + "sslmode=disable", {"PGCHANNELBINDING": "require"}, False),
        ("host={folder} port={port} user=postgres", {"PGCHANNELBINDING": "require"}, False),
        ("host={folder} port={port} user=postgres", {"PGREQUIREPEER": "stranger"}, False),
        (HERE, {"PGREQUIREAUTH": "scram-sha-256"}, False),
        (HERE, {"PGREQUIRESSL": "1"}, False),
        (HERE, {"PGSSLCERTMODE": "require"}, False),
        (HERE, {"PGSSLMODE": "required"}, False),
    ],
)
async def test_services_and_variables(
    client, primary, down, tmp_path, monkeypatch, text, variables, connects
):
    places = {"port": primary.port, "down": down.port, "folder": primary.folder}
    (tmp_path / ".pg_service.conf").write_text(SERVICES.format(**places))
    (tmp_path / "pg_service.conf").write_text(
        f"[main]\nport=1\n[system]\nhost=127.0.0.1\nport={primary.port}\nuser=postgres"
    )
    text = text.format(**places)
    for name, value in {"PGSYSCONFDIR": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value.format(**places))
    expected = libpq_session(text)
    assert (expected is not None) == connects
    if connects:
        assert await client.ask(text, SESSION) == expected
    else:
        with pytest.raises(FAILURES):
            await client.ask(text, SESSION)


async def test_an_unknown_service_is_named(client):
    with pytest.raises(FAILURES, match=r"service .payroll. (is )?not"):
        await client.ask("service=payroll host=/nowhere", PORT)


@pytest.mark.parametrize(
    ("query", "variable", "seconds"), [("", "3", 3), ("", "0", None), ("connect_timeout=5", "3", 5)]
)
def test_pgconnect_timeout_is_the_pools(monkeypatch, query, variable, seconds):
    monkeypatch.setenv("PGCONNECT_TIMEOUT", variable)
    for scheme in ("postgresql", "postgresql+psycopg"):
        assert asyncpool.create_pool(f"{scheme}://?{query}").config.connect_timeout == seconds


async def test_a_connect_function_with_no_address_is_left_alone(primary, ask, monkeypatch):
    async def connect(**arguments):
        return await asyncpg.connect(primary.url, **arguments)

    monkeypatch.setenv("PGHOST", "/nowhere")
    factory = asyncpool.drivers.asyncpg.connect.ConnectionFactory("postgresql://", connect=connect)
    assert await ask(factory, PORT) == primary.port


async def test_hostaddr_leaves_the_name_for_the_password_file(client, primary, names, tmp_path):
    passfile = tmp_path / ".pgpass"
    passfile.write_text(f"127.0.0.1:*:*:*:wrong\ndb.test:{primary.port}:*:app:{primary.password}\n")
    passfile.chmod(0o600)
    text = f"host=db.test hostaddr=127.0.0.1 port={primary.port} user=app dbname=postgres"
    assert await client.ask(text, SESSION) == libpq_session(text)


async def test_hostaddr_leaves_the_name_for_the_certificate(client, secure, names):
    text = f"hostaddr=127.0.0.1 port={secure.port} user=postgres sslmode=verify-full "
    text += f"sslrootcert={secure.authority} host="
    assert await client.ask(text + "localhost", SESSION) == libpq_session(text + "localhost")
    assert libpq_session(text + "db.test") is None
    with pytest.raises(FAILURES, match=r"db\.test"):
        await client.ask(text + "db.test", SESSION)


async def test_a_client_certificate_beside_the_systems_roots(ask, secure, monkeypatch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(secure.folder / "clients.pem")
    secure.configure(ssl_ca_file=secure.folder / "clients.pem")
    certificate = authority.issue_cert("client.test", common_name="me")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "me.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.authority))
    monkeypatch.setenv("PGSSLCERT", str(tmp_path / "me.pem"))
    subject = "select client_dn from pg_stat_ssl where pid = pg_backend_pid()"
    assert "CN=me" in await ask(f"{secure.url}?sslrootcert=system", subject)


@pytest.mark.parametrize("more", ["", "&ssl_min_protocol_version=TLSv1.3"])
async def test_channel_binding_verifies_the_server_on_asyncpg(
    ask, secure, names, monkeypatch, tmp_path, more
):
    names["localhost"] = names["db.test"] = [secure]
    url = f"postgresql://postgres@localhost:{secure.port}?sslmode=require&channel_binding=require"
    url += more
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other.pem"))
    for arguments in ({}, {"ssl": "require"}, {"ssl": "prefer"}):
        with pytest.raises(ssl.SSLCertVerificationError):
            await ask(url, PORT, **arguments)
    assert await ask(f"{url}&sslrootcert={quote(str(secure.authority))}", PORT) == secure.port

    monkeypatch.setenv("SSL_CERT_FILE", str(secure.authority))
    assert await ask(url, PORT) == secure.port
    with pytest.raises(ssl.SSLCertVerificationError, match=r"db\.test"):
        await ask(url.replace("localhost", "db.test"), PORT)
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname = False
    for weaker in (False, "disable", trusting):
        with pytest.raises(ConfigError, match="channel_binding"):
            await ask(url, PORT, ssl=weaker)


async def test_the_systems_roots_from_the_environment(ask, secure, monkeypatch):
    monkeypatch.setenv("PGSSLROOTCERT", "system")
    with pytest.raises(ssl.SSLCertVerificationError):
        await ask(secure.url, PORT)
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.authority))
    assert await ask(secure.url, PORT) == secure.port


@pytest.mark.parametrize(
    ("order", "target", "winner"),
    [
        ("standby primary", "read-write", "primary"),
        ("silent primary", "any", "primary"),
        ("down primary standby", "prefer-standby", "standby"),
    ],
)
async def test_each_address_of_a_name_is_a_host(
    client, primary, standby, silent, down, names, monkeypatch, order, target, winner
):
    monkeypatch.setattr(hosts, "_ATTEMPT_DELAY", 0.02 if "silent" in order else 30)
    servers = {"primary": primary, "standby": standby, "silent": silent, "down": down}
    names["db.test"] = [servers[name] for name in order.split()]
    url = f"postgresql://postgres@unknown.test:1,db.test:1?target_session_attrs={target}"
    assert await client.ask(url, PORT) == servers[winner].port


async def test_a_name_that_does_not_resolve(client, names):
    kind = socket.gaierror if client.name == "asyncpg" else psycopg.OperationalError
    with pytest.raises(kind, match=r"unknown\.test"):
        await client.ask("host=unknown.test", PORT)


async def test_a_cancel_request_goes_to_the_sessions_address(primary, names):
    names["db.test"] = [primary]
    async with asyncpool.create_pool("postgresql://postgres@db.test", max_size=1) as pool:
        async with pool.acquire() as conn:
            del names["db.test"]
            with pytest.raises(TimeoutError):
                await conn.execute("select pg_sleep(60)", timeout=0.05)
            assert await conn.fetchval("select 1") == 1


async def test_cancelling_at_any_step_of_a_connect_logs_and_leaks_nothing(client, silent):
    factory = client.factory(silent.url)
    for steps in range(12):
        connecting = asyncio.create_task(factory.connect({}, None))
        for _ in range(steps):
            await asyncio.sleep(0)
        connecting.cancel()
        await asyncio.wait([connecting])
        assert connecting.cancelled()
    del connecting
    silent.restore()
    await eventually(lambda: not silent.connections)
