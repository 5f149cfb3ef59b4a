"""URLs, hosts and sockets on psycopg."""

import socket
from urllib.parse import urlsplit

import psycopg
import pytest

import asyncpool
from asyncpool import ConfigError
from tests.rig import free_port


def with_ports(url, *ports):
    parts = urlsplit(url)
    hosts = ",".join(f"{parts.hostname}:{port}" for port in ports)
    return parts._replace(netloc=f"{parts.username}@{hosts}").geturl()


async def test_url_parameters_go_to_libpq_psycopg_or_the_pool(open_pool, url):
    query = "ApplicationName=shop&options=-c%20work_mem%3D9MB&autocommit=true&connect_timeout=0"
    pool = await open_pool(f"{url}?{query}&statement_cache_size=0")
    assert pool.config.connect_timeout is None
    async with pool.acquire() as conn:
        assert (conn.autocommit, conn.prepare_threshold) == (True, None)
        assert conn.info.parameter_status("application_name") == "shop"
    assert await pool.fetchval("show work_mem") == "9MB"


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("sslmod=require", "sslmode"),
        ("work_mem=9MB", "settings"),
        ("autocommit=perhaps", "value"),
        ("ssl=true&sslmode=disable", "contradict"),
        ("ssl=false&sslmode=require", "twice"),
        ("pgbouncer=true&prepare_threshold=5", "prepare_threshold"),
    ],
)
def test_a_parameter_that_cannot_hold_is_refused_at_once(query, named):
    with pytest.raises(ConfigError, match=named):
        asyncpool.create_pool(f"postgresql+psycopg://app@db.invalid/app?{query}")


@pytest.mark.parametrize("query", ["ssl=true", "ssl=require", "sslmode=require"])
async def test_tls_that_is_asked_for_is_never_dropped(open_pool, url, query):
    with pytest.raises(psycopg.OperationalError, match="SSL"):
        await open_pool(f"{url}?{query}", connect_args={"sslmode": None})


async def test_dead_and_silent_hosts_are_passed_over(open_pool, postgres, url, relay):
    silent = relay(url)
    silent.black_hole()
    hosts = with_ports(url, free_port(), urlsplit(silent.url).port, postgres.port)
    pool = await open_pool(f"{hosts}?target_session_attrs=read-write", connect_timeout=100)
    async with pool.acquire() as conn:
        assert conn.info.port == postgres.port


async def test_when_no_host_answers_each_is_named(open_pool, url):
    first, second = free_port(), free_port()
    with pytest.raises(psycopg.OperationalError, match=f"(?s){first}.*{second}"):
        await open_pool(with_ports(url, first, second))


@pytest.mark.parametrize(("query", "idle"), [("", 30), ("?keepalives_idle=7", 7)])
async def test_tcp_keepalive_is_on_unless_tuned(open_pool, url, query, idle):
    pool = await open_pool(url + query)
    async with pool.acquire() as conn:
        with socket.fromfd(conn.fileno(), socket.AF_INET, socket.SOCK_STREAM) as sock:
            assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == idle
