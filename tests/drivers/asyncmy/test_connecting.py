"""MySQL URLs, TLS and sockets."""

import asyncio
import socket
import subprocess
import sys
from urllib.parse import quote

import psutil
import pytest
import trustme
from asyncmy import errors

import asyncpool
from asyncpool import ConfigError
from tests.rig import MariaDB, eventually


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A server whose certificate is for another name, and the folder of the files."""
    folder = tmp_path_factory.mktemp("tls")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other.pem")
    for name, subject in (("server", "db.invalid"), ("client", "client.invalid")):
        pem = authority.issue_cert(subject).private_key_and_cert_chain_pem
        pem.write_to_path(folder / f"{name}.pem")
    server = MariaDB()
    for name in ("server", "ca"):
        (server.folder / f"{name}.pem").write_bytes((folder / f"{name}.pem").read_bytes())
    own = server.folder / "server.pem"
    server._options |= {"ssl_cert": own, "ssl_key": own, "ssl_ca": server.folder / "ca.pem"}
    with server:
        yield server, folder


async def cipher(pool):
    return (await pool.fetchrow("show session status like 'Ssl_cipher'"))[1]


@pytest.mark.parametrize(
    "query",
    [
        "",
        "ssl-mode=REQUIRED",
        "sslMode=PREFERRED",
        "tls=skip-verify",
        "ssl=true&ssl_verify_cert=false",
        "ssl-mode=VERIFY_CA&ssl-ca={}/ca.pem",
        "ssl_ca={}/ca.pem&ssl_check_hostname=false",
    ],
)
async def test_tls_is_used_when_asked_for(open_pool, tls, query):
    server, folder = tls
    pool = await open_pool(f"{server.url}?{query.format(folder)}")
    assert all([await cipher(pool), await cipher(pool)])


@pytest.mark.parametrize(
    "query",
    [
        "ssl=true",
        'ssl={{"rejectUnauthorized":true}}',
        "ssl_ca={}/ca.pem",
        "ssl-mode=VERIFY_IDENTITY&ssl-ca={}/ca.pem",
        "ssl-mode=VERIFY_CA&ssl-ca={}/other.pem",
        "ssl-mode=REQUIRED&ssl-ca={}/other.pem",
    ],
)
async def test_a_server_that_fails_the_check_is_refused(open_pool, tls, query):
    server, folder = tls
    with pytest.raises(errors.OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
        await open_pool(f"{server.url}?{query.format(folder)}", connect_args={"ssl": None})


async def test_a_client_certificate_and_a_password_with_accents_are_presented(open_pool, tls):
    server, folder = tls
    server.sql("create user app identified by 'pässwörd€' require x509")
    url = server.url_for("", "app", "pässwörd€") + "?ssl-mode=required"
    with pytest.raises(errors.OperationalError, match="denied"):
        await open_pool(url)
    assert await cipher(await open_pool(f"{url}&ssl_cert={folder}/client.pem"))


@pytest.mark.parametrize("query", ["ssl=false", "ssl-mode=DISABLED"])
async def test_tls_can_be_turned_off(open_pool, tls, query):
    server, _ = tls
    assert not await cipher(await open_pool(f"{server.url}?{query}"))
    assert not await cipher(await open_pool(server.url, connect_args={"ssl": False}))


async def test_only_optional_tls_gives_way_to_a_server_with_old_ciphers(open_pool, tls):
    if tls[0].is_oracle:
        pytest.skip("Oracle's MySQL no longer starts with such a cipher")
    pem = tls[0].folder / "server.pem"
    server = MariaDB(tls_version="TLSv1.2", ssl_cipher="ECDHE-ECDSA-AES128-SHA")
    own = server.folder / "server.pem"
    own.write_bytes(pem.read_bytes())
    server._options |= {"ssl_cert": own, "ssl_key": own}
    with server:
        pool = await open_pool(server.url)
        assert not await cipher(pool)
        await pool.close()
        with pytest.raises(errors.OperationalError, match="Can't connect"):
            await open_pool(f"{server.url}?ssl-mode=REQUIRED")


async def test_a_refused_login_is_not_repeated_without_tls(tls, relay):
    link = relay(tls[0].url_for(user="nobody", password="wrong"))
    # For an unknown user, Oracle's MySQL picks a login method at random, even one that it lacks.
    with pytest.raises(errors.OperationalError, match=r"denied|not loaded"):
        await asyncpool.create_pool(link.url).connector.connect()
    assert link.attempts == 1


async def test_optional_tls_does_not_replace_an_option_files_check(open_pool, tls, tmp_path):
    server, folder = tls
    (tmp_path / "my.cnf").write_text(f"[client]\nssl-ca={folder}/other.pem\n")
    with pytest.raises(errors.OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
        await open_pool(f"{server.url}?read_default_file={tmp_path}/my.cnf")


async def test_a_plain_url_logs_in_after_the_servers_password_cache_is_emptied(
    open_pool, oracle, ordinary_url
):
    oracle.sql("flush privileges")
    assert await cipher(await open_pool(ordinary_url))


@pytest.fixture(scope="module")
def without_tls():
    with MariaDB(tls_version="") as server:
        yield server


async def test_only_preferred_does_without_tls(open_pool, without_tls):
    for query in ("", "ssl-mode=preferred"):
        assert not await cipher(await open_pool(f"{without_tls.url}?{query}"))
    # Enough of these would have the server block the client's host.
    assert without_tls.sql("show global status like 'Aborted_connects'")[0][1] == "0"
    with pytest.raises(errors.OperationalError, match="does not offer"):
        await open_pool(f"{without_tls.url}?ssl-mode=required")
    with pytest.raises(ConfigError, match="asks for TLS"):
        await open_pool(f"{without_tls.url}?ssl=true", connect_args={"ssl": False})


@pytest.mark.parametrize(
    ("rest", "named"),
    [
        ("/app?ssl=false&ssl_ca=ca.pem", "contradict"),
        ("/app?ssl-mode=verify_identity&ssl_verify_cert=0", "contradict"),
        ("/app?ssl-mode=preferred&useSSL=true", "contradict"),
        ("/app?ssl-mode=sometimes", "ssl_mode"),
        ("/app?ssl_key=key.pem", "ssl_cert"),
        ("/app?ssl-crl=revoked.pem", "ssl-crl"),
        ("/app?charst=utf8mb4", "charset"),
        ("/app?charset=klingon", "charset"),
        ("/app?pgbouncer=true", "PostgreSQL"),
        (",other.invalid/app", "one host"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_once(rest, named):
    with pytest.raises(ConfigError, match=named):
        asyncpool.create_pool(f"mysql://app@db.invalid{rest}")


async def test_url_parameters_go_to_asyncmy_or_the_pool(open_pool, mariadb):
    query = f"unix_socket={quote(str(mariadb.socket))}&charset=latin1&autocommit=1&max_uses=9"
    pool = await open_pool(f"mariadb://root@/mysql?{query}")
    assert pool.config.max_uses == 9
    for _ in range(2):
        assert await pool.fetchrow("select @@character_set_client, @@autocommit") == ("latin1", 1)


async def test_tcp_keepalive_is_on(pool):
    async with pool.acquire() as conn:
        sock = conn._transport.get_extra_info("socket")
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 30


@pytest.mark.parametrize("query", ["reconnect=true", "autoReconnect=true&parseTime=True"])
async def test_markers_for_other_clients_are_accepted(open_pool, mariadb_url, query):
    pool = await open_pool(f"{mariadb_url}?{query}&encoding=latin1")
    assert await pool.fetchval("select @@character_set_client") == "latin1"


async def test_a_password_from_a_function_is_sent_as_utf_8(open_pool, mariadb):
    async def password():
        return "pässwörd€"

    mariadb.sql("create user if not exists accents identified by 'pässwörd€'")
    url = mariadb.url_for("", "accents")
    pool = await open_pool(url, connect_args={"password_creator": password})
    assert await pool.fetchval("select current_user()") == "accents@%"


def test_a_missing_private_name_is_reported_at_import():
    code = (
        "import asyncmy; del asyncmy.Connection._close_on_cancel; import asyncpool.drivers.asyncmy"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ConfigError: this version of asyncmy has no _close_on_cancel" in done.stderr


async def test_a_tls_connection_that_is_cancelled_as_it_opens_leaves_no_socket(tls, relay):
    server, _ = tls
    link = relay(server.url)
    pool = asyncpool.create_pool(link.url)
    connecting = asyncio.create_task(pool.connector.connect(init_command="do sleep(3)"))
    running = "select 1 from information_schema.processlist where info like 'do sleep%'"
    await eventually(lambda: server.sql(running))
    link.black_hole()
    connecting.cancel()
    await asyncio.wait([connecting])
    sockets = psutil.Process().net_connections
    await eventually(lambda: not [s for s in sockets() if s.raddr and s.raddr.port == link.port])
