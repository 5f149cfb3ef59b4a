"""`python -m asyncpool check`, on real servers."""

import contextlib
import os
import re
import sqlite3
import subprocess
import sys

import pytest

from asyncpool.cli.check import check
from tests.rig import MariaDB, free_port, with_port

SECRET = "hunter2-s3cret"


def run(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "DATABASE_URL"}
    done = subprocess.run(
        [sys.executable, "-W", "error", "-m", "asyncpool", *arguments],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert SECRET not in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def on_driver(url, driver):
    return url.replace("postgresql:", f"postgresql+{driver}:")


def test_the_url_and_options_default_to_the_environment(postgres):
    done = run("check", DATABASE_URL=postgres.url, ASYNCPOOL_MAX_SIZE="7", ASYNCPOOL_MIN_IDLE="5")
    assert (done.returncode, done.stderr) == (0, "")
    assert re.fullmatch(
        r"connect +[\d.]+ ms\nround trip +[\d.]+ ms\nserver +PostgreSQL [\d.]+, primary\n"
        r"TLS +off\nconnections +\d+ of \d+ in use .*; each pool takes up to 7\n"
        r"timeouts +none shorter than keepalive or max_lifetime\n",
        done.stdout,
    )


async def test_postgres_on_both_drivers(own_postgres):
    server = own_postgres
    if server.sql("select current_setting('idle_session_timeout', true)") == [(None,)]:
        pytest.skip("idle_session_timeout came with PostgreSQL 14")
    server.enable_tls()
    server.create_role("app", SECRET)
    server.sql("alter role app connection limit 4")
    for name, value in {"idle_session": "1min", "statement": "10min", "lock": "1h"}.items():
        server.sql(f"alter role app set {name}_timeout = '{value}'")
    [(limit,)] = server.sql("show max_connections")
    url = server.url_for(user="app", password=SECRET)
    with server.standby() as standby:
        for driver in ("asyncpg", "psycopg"):
            report = await check(on_driver(url, driver), 30)
            assert report["TLS"].startswith("TLSv1.")
            assert re.match(
                rf"[1-3] of {limit} in use.*; [12] of 4 for this role", report["connections"]
            )
            assert report["timeouts"].splitlines() == [
                "idle_session_timeout is 60 s, shorter than keepalive (120 s) and max_lifetime "
                "(1800 s): the server will close idle connections; set keepalive below it",
                "statement_timeout is 600 s, shorter than max_lifetime (1800 s)",
            ]
            report = await check(on_driver(f"{standby.url}?sslmode=disable", driver), 30)
            assert report["server"].endswith("standby")
            assert report["TLS"] == "off"
    report = await check(f"{url}?keepalive=30", 30)
    assert (
        "idle_session_timeout is 60 s, shorter than max_lifetime (1800 s)\n" in report["timeouts"]
    )

    done = run("check", server.url_for(user="app", password=f"wrong-{SECRET}"))
    assert done.returncode == 1
    assert 'password authentication failed for user "app"' in done.stderr


async def test_behind_pgbouncer(pgbouncer_url):
    report = await check(f"{pgbouncer_url}?pgbouncer=true", 30)
    assert report["TLS"] == "off (behind PgBouncer)"


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_pooler_that_was_not_announced_is_reported(pgbouncer_url, driver):
    report = await check(on_driver(pgbouncer_url, driver), 30)
    assert report["pooler"] == "yes, in transaction mode; pass pgbouncer=True"
    assert report["reset"].startswith("rollback only")
    assert report["TLS"] == "off (behind the pooler)"


async def test_why_the_reset_is_not_pipelined_is_reported(postgres):
    report = await check(f"host=127.0.0.1 port={postgres.port} user=postgres pipelining=off", 30)
    assert re.match("awaited: .*pipelining", report["reset"])


def test_each_host_that_fails_is_named():
    first, second = free_port(), free_port()
    done = run("check", f"host=127.0.0.1,127.0.0.1 port={first},{second} password={SECRET}")
    assert done.returncode == 1
    assert re.search(rf"\n  127.0.0.1:{first}: .*\n  127.0.0.1:{second}: ", done.stderr)


async def test_mariadb(mariadb):
    assert (await check(mariadb.url, 30))["server"].endswith("primary")
    with MariaDB(wait_timeout=90, read_only=1, max_connections=33) as server:
        report = await check(server.url, 30)
    product = "MySQL" if server.is_oracle else "MariaDB"
    assert re.fullmatch(rf"{product} [\d.]+, read-only", report["server"])
    assert report["TLS"].startswith("TLSv1." if server.is_oracle else "off")
    assert re.match("[12] of 33 in use", report["connections"])
    assert report["timeouts"].startswith("wait_timeout is 90 s, shorter than keepalive (120 s)")


async def test_sqlite_is_left_as_it_was(tmp_path):
    path = tmp_path / "app.db"
    with contextlib.closing(sqlite3.connect(path)) as conn:
        conn.execute("create table t (n)")
    before = path.read_bytes()
    report = await check(f"sqlite:///{path}", 30)
    assert report["database"] == f"SQLite {sqlite3.sqlite_version}, 1 table"
    assert report["journal"].startswith("delete;")
    assert report["busy timeout"] == "5 s"
    assert "0 tables" in (await check("sqlite:///:memory:", 30))["database"]

    done = run("check", f"sqlite:///{tmp_path}/missing.db")
    assert done.returncode != 0
    assert "there is no file" in done.stderr
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg", "mysql"])
def test_nobody_listening(scheme):
    done = run("check", with_port(f"{scheme}://app:{SECRET}@127.0.0.1:1/db", free_port()))
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"check failed: .*(refused|Connect call failed).*\n", done.stderr, re.I)


def test_a_silent_server_is_given_up_on(postgres, relay):
    link = relay(postgres.url_for(password=SECRET))
    link.black_hole()
    done = run("check", link.url, "--timeout", "200ms")
    assert done.returncode == 1
    assert "no answer within 0.2 s" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["check"], "DATABASE_URL is not set"),
        (["check", f"oracle://app:{SECRET}@127.0.0.1"], "no driver for oracle://"),
        ([f"postgresql://app:{SECRET}@127.0.0.1"], "invalid choice"),
        (["check", "host=127.0.0.1", f"password={SECRET}"], "unrecognized arguments"),
        (["check", f"mysql://127.0.0.1:1/db?user=app;password={SECRET}"], "separators"),
        (["check", "--timeout", f"postgresql://app:{SECRET}@127.0.0.1"], "--timeout: invalid"),
    ],
)
def test_bad_input(arguments, reason):
    done = run(*arguments)
    assert done.returncode == 2
    assert reason in done.stderr
