"""Real servers and a faulty network, for the tests and the benchmarks.

Everything here listens on a free loopback port, is a context manager (`with Postgres() as pg`)
and is stopped even if this process is killed. All methods are synchronous and have taken effect
when they return; use `await asyncio.to_thread(pg.restart)` where the loop must run meanwhile.

Servers, each with `port`, `url`, `start()`, `stop()`, `crash()`, `restart()` and `log()`:

    Postgres    sql(), database(), url_for(), socket_url(), backends(), terminate_backends(),
                configure(), create_role(), enable_tls(), standby(), promote()
    PgBouncer   transaction mode, in front of every database of a Postgres; route(url)
    MariaDB     sql(), database(), url_for()

The network:

    Relay       a TCP relay in a thread: route(url), delay(), delay_connects(), split_replies(),
                throttle_requests(), black_hole(), black_hole_existing(), refuse(),
                stop_listening(), drop_all(), restore(); counters `attempts`, `connections` and
                `peak_connections`
    DelayLine   a relay in its own process that only adds an accurate round-trip time

Helpers: `await eventually(predicate)`, `free_port()`, `with_port(url, port)`.

Fixtures, from tests/conftest.py:

    postgres, mariadb           servers shared by the session: never stop or reconfigure them
    postgres_url, mariadb_url   an empty database on the shared server, dropped afterwards
    pgvector_url                the same, on a server that can `create extension vector`
    own_postgres, own_mariadb   a running server for this test alone
    pgbouncer, pgbouncer_url    PgBouncer before `postgres`; `postgres_url` by way of it
    relay                       `link = relay(postgres_url)`, then connect to `link.url`
    loop_errors                 autouse: fails the test if the loop's exception handler was
                                called; a test that expects that inspects and clears the list
    loop_factory                makes the loop that `--loop` chose, for a test's own `Runner`

`pytest --loop=uvloop` runs the async tests, and those that use `loop_factory`, on uvloop.
A server that is not installed raises `MissingServer`: a failure if CI is set, otherwise a skip.
TEST_POSTGRES_BIN names the folder of PostgreSQL's programs, if it is not found by itself.
TEST_MYSQL_BIN names the folder of Oracle's `mysqld`, which then runs wherever MariaDB would.
"""

from .delay_line import DelayLine
from .mariadb import MariaDB
from .pgbouncer import PgBouncer
from .ports import free_port, with_port
from .postgres import Postgres
from .relay import Relay
from .server import MissingServer
from .waiting import eventually

__all__ = [
    "DelayLine",
    "MariaDB",
    "MissingServer",
    "PgBouncer",
    "Postgres",
    "Relay",
    "eventually",
    "free_port",
    "with_port",
]
