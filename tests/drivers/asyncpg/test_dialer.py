"""The dialer and its socket helpers, on real servers."""

import asyncio
import fcntl
import itertools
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
from asyncpool.drivers.asyncpg import dialer as dialer_module
from asyncpool.drivers.asyncpg.dialer import Dialer
from asyncpool.drivers.sockets import has_input
from tests.rig import Postgres, eventually

PASSWORD = "Zq@/#?&%é 7931"
USES_TLS = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
PORT = "select inet_server_port()"


@pytest.fixture(autouse=True)
def no_ambient_configuration(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="module")
def primary():
    with Postgres() as server:
        server.create_role("app", PASSWORD)
        yield server


@pytest.fixture(scope="module")
def standby(primary):
    with Postgres(standby_of=primary) as server:
        yield server


@pytest.fixture(scope="module")
def secure():
    with Postgres() as server:
        server.authority = server.enable_tls()
        yield server


@pytest.fixture
def silent(primary, relay):
    link = relay(primary.url)
    link.black_hole()
    return link


@pytest.fixture
def down(primary, relay):
    link = relay(primary.url)
    link.stop_listening()
    return link


@pytest.fixture
def patient(monkeypatch):
    """Keeps a loaded machine from making the preferred host too slow."""
    monkeypatch.setattr(dialer_module, "_PATIENCE", 30)


def url_of(*servers, target="any", user="postgres"):
    hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    return f"postgresql://{user}@{hosts}/postgres?target_session_attrs={target}"


async def ask(url, query, **arguments):
    dialer = url if isinstance(url, Dialer) else Dialer(url)
    connection = await dialer.dial(arguments, None)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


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
        ("targetServerType=preferSecondary", {"target_session_attrs": "prefer-standby"}),
        ("hostaddr=127.0.0.1&port=7", {"host": "127.0.0.1", "port": 7}),
        ("channel_binding=prefer&gssencmode=disable&reWriteBatchedInserts=true&keepalives=1", {}),
    ],
)
def test_parameters_become_asyncpg_keywords(query, keywords):
    dialer = Dialer(f"postgresql://?{query}")
    assert (dialer.parameters, dialer.pool_options) == (keywords, {})


def test_jdbc_ssl_verifies_the_server_unless_told_not_to():
    url = "jdbc:postgresql://db/x?ssl=true"
    assert Dialer(url).parameters["ssl"] == "verify-full"
    trusting = f"{url}&sslfactory=org.postgresql.ssl.NonValidatingFactory"
    assert Dialer(trusting).parameters["ssl"] == "require"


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
def test_pool_options_go_to_the_pool(query, options):
    dialer = Dialer(f"postgresql://?{query}")
    assert (dialer.parameters, dialer.pool_options) == ({}, options)


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("channel_binding=require", "cannot honour channel_binding.*psycopg"),
        ("channelBinding=require", "cannot honour channelBinding"),
        ("gssencmode=require", "cannot honour"),
        ("require_auth=scram-sha-256", "cannot honour"),
        ("requirepeer=postgres", "cannot honour"),
        ("sslcrldir=/crl", "cannot honour"),
        ("ssl=true&sslmode=prefer", "ask for require"),
        ("sslrootcert=system&sslmode=require", "ask for verify-full"),
        ("sslrootcert=system&sslcrl=/crl", "cannot combine"),
        ("hostaddr=127.0.0.1&sslmode=verify-full", "hostaddr"),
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
        Dialer(f"postgresql://db/x?{query}")


@settings(max_examples=500, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*"@#/?:&=,% ", "Zq", "7931", "&ssl=", "&port="])),
    st.sampled_from(["app:{}@db/x", "app:{}", "db/x?password={}", "db/x?sslpassword={}"]),
)
def test_no_part_of_a_password_shows(pieces, form):
    try:
        dialer = Dialer("postgresql://" + form.format("".join(pieces)))
        shown = repr([dialer, dialer.parameters, dialer.pool_options])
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
async def test_settings_reach_the_server(primary, query, setting, value):
    assert await ask(f"{primary.url}?{query}", f"show {setting}") == value


def test_the_servers_session_settings_are_known(primary):
    rows = primary.sql(
        "select name from pg_settings where context = 'user' and category <> 'Developer Options'"
        " and name not like 'transaction\\_%' and name <> 'tcp_user_timeout'"
    )
    query = "&".join(f"{name}=1" for (name,) in rows)
    assert len(Dialer(f"postgresql://?{query}").parameters["server_settings"]) == len(rows) > 100


async def test_arguments_override_the_url_and_settings_merge(primary, down):
    dialer = Dialer(url_of(down, down) + "&a.x=url&a.y=url")
    address = {"host": "127.0.0.1", "port": primary.port}
    assert (dialer.host_count({}), dialer.host_count(address)) == (2, 1)
    both = "select current_setting('a.x') || current_setting('a.y')"
    assert await ask(dialer, both, **address, server_settings={"a.y": "arg"}) == "urlarg"
    assert await ask(dialer, both, dsn=primary.url) == "urlurl"


async def test_a_bare_url_leaves_the_environment_in_charge(primary, monkeypatch):
    monkeypatch.setenv("PGHOST", "127.0.0.1")
    monkeypatch.setenv("PGPORT", str(primary.port))
    monkeypatch.setenv("PGUSER", "postgres")
    assert await ask("postgresql://", PORT) == primary.port


async def test_service_file(primary, tmp_path):
    file = tmp_path / "services"
    file.write_text(f"[main]\nhost=127.0.0.1\nport={primary.port}\nuser=postgres\n")
    assert await ask(f"postgresql://?service=main&servicefile={file}", PORT) == primary.port


async def test_scram(primary):
    assert await ask(primary.url_for(user="app", password=PASSWORD), "select user") == "app"
    stale = primary.url_for(user="app", password="Zq" + "stale")
    assert await ask(stale, "select user", password=lambda: PASSWORD) == "app"
    with pytest.raises(asyncpg.InvalidPasswordError) as caught:
        await ask(stale, "select 1")
    assert "Zq" not in "".join(traceback.format_exception(caught.value))


async def test_unix_socket(primary):
    encoded = f"postgresql://postgres@{quote(str(primary.folder), safe='')}:{primary.port}"
    for url in (primary.socket_url(), encoded):
        assert await ask(url, "select inet_server_addr() is null")


async def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    server = Postgres(listen_addresses="::1")
    with (server.data / "pg_hba.conf").open("a") as rules:
        rules.write("host all all ::1/128 trust\n")
    with server:
        url = f"postgresql://postgres@[::1]:{server.port}"
        assert await ask(url, "select host(inet_server_addr())") == "::1"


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
async def test_tls_modes(secure, query, encrypted):
    assert await ask(f"{secure.url}?{query.format(secure.authority)}", USES_TLS) is encrypted


@pytest.mark.parametrize("query", ["sslmode=verify-ca&sslrootcert={}", "sslrootcert=system"])
async def test_a_strangers_certificate_is_refused(secure, down, query, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    with pytest.raises(ssl.SSLCertVerificationError):
        await ask(f"{url_of(down, secure)}&{query.format(tmp_path / 'other.pem')}", "select 1")


async def test_required_tls_is_never_dropped(primary):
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
    connection = await Dialer(f"{secure.url}?{query}").dial({}, None)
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


@pytest.mark.parametrize(
    ("order", "target", "winner"),
    [
        ("primary standby", "any", "primary"),
        ("down standby primary", "any", "standby"),
        ("standby primary", "read-write", "primary"),
        ("standby primary", "primary", "primary"),
        ("primary standby", "standby", "standby"),
        ("primary standby", "read-only", "standby"),
        ("primary standby", "prefer-standby", "standby"),
        ("down primary", "prefer-standby", "primary"),
    ],
)
async def test_the_right_host_is_chosen(primary, standby, down, patient, order, target, winner):
    servers = {"primary": primary, "standby": standby, "down": down}
    url = url_of(*map(servers.get, order.split()), target=target)
    assert await ask(url, PORT) == servers[winner].port
    await eventually(lambda: not primary.backends() and not standby.backends())


@pytest.mark.parametrize("target", ["any", "read-write", "prefer-standby"])
async def test_a_silent_first_host_is_passed_over_and_hung_up_on(primary, silent, target):
    tasks = asyncio.all_tasks()
    assert await ask(url_of(silent, primary, target=target), PORT) == primary.port
    assert asyncio.all_tasks() == tasks
    silent.restore()
    await eventually(lambda: not silent.connections)


async def test_a_slow_first_host_is_still_preferred(primary, standby, silent, patient):
    asking = asyncio.create_task(ask(url_of(silent, standby), PORT))
    await eventually(standby.backends)
    silent.restore()
    assert await asking == primary.port
    await eventually(lambda: not standby.backends())


@pytest.mark.parametrize(("target", "first_tried"), [("read-write", 1), ("any", 0)])
async def test_only_a_primary_is_remembered(primary, down, target, first_tried):
    ports = []

    async def connect(**keywords):
        ports.append(keywords["port"])
        return await asyncpg.connect(**keywords)

    dialer = Dialer(url_of(down, primary, target=target), connect=connect)
    await ask(dialer, PORT)
    ports.clear()
    await ask(dialer, PORT)
    assert ports[0] == (down, primary)[first_tried].port


async def test_load_balancing_reaches_every_host(primary, standby):
    dialer = Dialer(url_of(primary, standby) + "&load_balance_hosts=random")
    seen = set()

    async def has_seen_both():
        seen.add(await ask(dialer, PORT))
        return len(seen) == 2

    await eventually(has_seen_both, timeout=60)


async def test_a_refusal_does_not_divert_to_a_standby(secure, standby, patient):
    url = url_of(secure, standby, user=f"app:{quote(PASSWORD, safe='')}")
    with pytest.raises(asyncpg.InvalidAuthorizationSpecificationError):
        await ask(url, PORT)
    assert await ask(url, PORT, target_session_attrs="standby") == standby.port


async def test_the_most_telling_error_is_raised(primary, standby, down):
    with pytest.raises(asyncpg.TargetServerAttributeNotMatched) as caught:
        await ask(url_of(down, standby, down, target="read-write"), PORT)
    assert f"127.0.0.1:{down.port}: ConnectionRefusedError" in caught.value.__notes__[0]
    with pytest.raises(asyncpg.InvalidPasswordError):
        await ask(url_of(down, primary, down, target="read-write", user="app:wrong"), PORT)


@pytest.mark.parametrize("hosts", [1, 2])
async def test_a_timeout_names_the_host(silent, hosts):
    with pytest.raises(TimeoutError, match=rf":{silent.port} did not answer in 0\.05 s"):
        await Dialer(url_of(*[silent] * hosts)).dial({}, 0.05)


@pytest.mark.parametrize("repeatedly", [False, True])
async def test_cancelling_at_any_step_leaks_nothing(primary, standby, monkeypatch, repeatedly):
    # Connections are made beforehand, so that the steps do not depend on the network's timing.
    monkeypatch.setattr(dialer_module, "_HEAD_START", 0)
    tasks = asyncio.all_tasks()
    given_out = []

    async def connect(port, **_):
        for _ in range({1: 1, 2: 8, 3: 1000}[port]):
            await asyncio.sleep(0)
        given_out.append(spares.pop(port))
        return given_out[-1]

    dialer = Dialer("postgresql://a:1,b:2,c:3?target_session_attrs=prefer-standby", connect=connect)
    spares = {}
    for steps in itertools.count():
        for port, server in ((1, primary), (2, standby)):
            spares[port] = spares.get(port) or await asyncpg.connect(server.url)
        dialing = asyncio.create_task(dialer.dial({}, None))
        for _ in range(steps):
            await asyncio.sleep(0)
        while dialing.cancel() and repeatedly:
            await asyncio.sleep(0)
        await asyncio.wait([dialing])
        await eventually(lambda: asyncio.all_tasks() == tasks)
        still_open = [connection for connection in given_out if not connection.is_closed()]
        if not dialing.cancelled():
            break
        assert not still_open
    assert steps > 8
    assert still_open == [dialing.result()]
    assert await dialing.result().fetchval(PORT) == standby.port
    await dialing.result().close()
