"""Other processes: a second writer, a kill, an exit, a fork, and the quickstart."""

import asyncio
import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from asyncpool.drivers.aiosqlite.connection import runner_of
from tests.rig.waiting import eventually

ROOT = Path(__file__).parents[3]
PRELUDE = "import asyncio, os, sqlite3, sys, asyncpool; from pathlib import Path\n"


@contextlib.contextmanager
def python(program, *arguments):
    command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(program), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(program, *arguments):
    with python(program, *arguments) as process:
        output = process.communicate(timeout=60)[0]
        assert process.returncode == 0
    return output.strip()


async def test_a_thousand_transactions_beside_a_second_process(open_pool, path):
    pool = await open_pool(settings={"synchronous": "off"})
    second = """
        raw = sqlite3.connect(sys.argv[1], timeout=60)
        for n in range(200):
            with raw:
                raw.execute("update counter set n = n + 1000000")
            if n == 0:
                print("started")
    """

    async def increment():
        async with pool.transaction() as conn:
            async with conn.execute("select n from counter") as cursor:
                (n,) = await cursor.fetchone()
            await conn.execute("update counter set n = ?", (n + 1,))

    with python(second, path) as process:
        process.stdout.readline()
        await asyncio.gather(*(increment() for _ in range(1000)))
        assert process.wait(60) == 0
    assert await pool.fetchval("select n from counter") == 200_001_000


def test_every_acknowledged_commit_survives_a_kill(path, outsider):
    program = """
        async def write(pool):
            while True:
                print(await pool.fetchval("insert into items (name) values ('x') returning id"))

        async def main():
            async with asyncpool.create_pool(Path(sys.argv[1])) as pool:
                await asyncio.gather(*(write(pool) for _ in range(20)))

        asyncio.run(main())
    """
    with python(program, path) as process:
        lines = [process.stdout.readline() for _ in range(100)]
        process.kill()
        lines += process.stdout.readlines()
    stored = {id for (id,) in outsider.execute("select id from items")}
    assert {int(line) for line in lines} <= stored
    assert outsider.execute("pragma integrity_check").fetchall() == [("ok",)]


def test_a_pool_that_was_never_closed_lets_python_exit(endless):
    program = """
        pool = asyncpool.create_pool("sqlite://")

        async def main():
            await pool.open()
            print((await pool.fetchrow("pragma database_list"))[2])
            asyncio.create_task(pool.fetch(sys.argv[1] + "select count(*) from numbers"))
            await asyncio.sleep(0.05)

        asyncio.new_event_loop().run_until_complete(main())
    """
    assert not Path(output_of(program, endless)).parent.exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_memory_leaves_nothing_on_disk_after_a_kill(number):
    program = """
        async def main():
            async with asyncpool.create_pool("sqlite://") as pool:
                await pool.execute("create table t as select 'secret'")
                print((await pool.fetchrow("pragma database_list"))[2])
                await asyncio.Event().wait()

        asyncio.run(main())
    """
    with python(program) as process:
        folder = Path(process.stdout.readline().strip()).parent
        assert folder.name.startswith("asyncpool-memory-")
        os.killpg(process.pid, number)
        await eventually(lambda: not folder.exists())


async def test_without_a_shell_the_next_pool_removes_it(open_pool, tmp_path, monkeypatch):
    program = """
        import subprocess, tempfile

        def no_shell(*args, **kwargs):
            raise FileNotFoundError

        async def main():
            async with asyncpool.create_pool("sqlite://") as pool:
                print((await pool.fetchrow("pragma database_list"))[2])
                await asyncio.Event().wait()

        subprocess.Popen, tempfile.tempdir = no_shell, sys.argv[1]
        asyncio.run(main())
    """
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with python(program, tmp_path) as process:
        theirs = Path(process.stdout.readline().strip())
        ours = Path((await (await open_pool("sqlite://")).fetchrow("pragma database_list"))[2])
        assert theirs.exists()
    await open_pool("sqlite://")
    assert (theirs.parent.exists(), ours.exists()) == (False, True)


async def test_a_fork_does_not_wait_for_a_long_query(single, monkeypatch):
    loop, started, resume = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def slow():
        loop.call_soon_threadsafe(started.set)
        return resume.wait()

    async with single.acquire() as conn:
        await conn.create_function("slow", 0, slow)
        query = asyncio.ensure_future(conn.execute_fetchall("select slow()"))
        await started.wait()
        await asyncio.sleep(0.1)
        # Any wait for the query's thread would have a timeout above zero.
        worker, timeouts = runner_of(conn).worker, []
        lock = SimpleNamespace(acquire=lambda timeout: timeouts.append(timeout))
        with monkeypatch.context() as patch:
            patch.setattr(worker, "busy", lock)
            subprocess.run(["true"], preexec_fn=int, check=True)  # it forks as uvloop does
        resume.set()
        assert (await query, timeouts) == ([(1,)], [0])


def test_a_forked_childs_commits_survive_the_parents_close(path):
    program = """
        pool, loop = asyncpool.create_pool(Path(sys.argv[1])), asyncio.new_event_loop()
        loop.run_until_complete(pool.open())
        loop.run_until_complete(pool.execute("update counter set n = 1"))
        (parent_closed, tell_child), (child_wrote, tell_parent) = os.pipe(), os.pipe()

        async def in_child():
            await pool.execute("update counter set n = 2")
            os.write(tell_parent, b".")
            os.read(parent_closed, 1)
            await pool.execute("update counter set n = 3")
            os._exit(0)

        if (child := os.fork()) == 0:
            asyncio.run(in_child())
        os.read(child_wrote, 1)
        loop.run_until_complete(pool.close())
        os.write(tell_child, b".")
        print(os.waitpid(child, 0)[1])
    """
    assert output_of(program, path) == "0"
    with contextlib.closing(sqlite3.connect(path)) as raw:
        assert raw.execute("select n from counter").fetchall() == [(3,)]


def test_a_child_forked_inside_a_transaction_is_told_and_leaves_it_alone(path):
    program = """
        async def in_child(pool):
            try:
                await pool.acquire(timeout=0.3)
            except asyncpool.PoolTimeout as error:
                print("forked in the middle" in str(error))

        async def main():
            async with asyncpool.create_pool(Path(sys.argv[1])) as pool:
                async with pool.transaction() as conn:
                    await conn.execute("update counter set n = 5")
                    if (child := os.fork()) == 0:
                        asyncio.run(in_child(pool))
                        os._exit(0)
                    os.waitpid(child, 0)
                print(await pool.fetchval("select n from counter"))

        asyncio.run(main())
    """
    assert output_of(program, path).split() == ["True", "5"]


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_reader_that_may_not_write_sees_another_processs_writes(journal):
    program = """
        import asyncpool.drivers.aiosqlite

        async def main():
            async with asyncpool.create_pool(Path(sys.argv[1]), validate_after=0) as pool:
                while input():
                    print(await pool.fetchval("select count(*) from t"))
                async with pool.acquire() as conn:
                    print("borrowed")
                    input()
                    try:
                        print((await conn.execute_fetchall("select count(*) from t"))[0][0])
                    except sqlite3.OperationalError as error:
                        print(error)

        asyncio.run(asyncpool.create_pool("sqlite://").close())  # imports, while it still may
        if os.getuid() == 0:  # permissions mean nothing to root
            os.setuid(65534)
        asyncio.run(main())
    """

    def write(sql):
        Path(folder).chmod(0o755)
        path.touch()
        path.chmod(0o644)
        with contextlib.closing(sqlite3.connect(path)) as raw:
            raw.executescript(sql)
        path.chmod(0o444)
        Path(folder).chmod(0o555)

    def ask(line):
        print(line, file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "app.db")
        write(f"pragma journal_mode = {journal}; create table t (x)")
        with python(program, path) as process:
            assert ask("count") == "0"
            write("insert into t values (1)")
            assert ask("count") == "1"
            assert ask("") == "borrowed"
            write("insert into t values (2)")
            changed = f"{path} has changed since this connection opened it"
            assert ask("") in ("2", changed)  # fresh, or an error if it was opened as immutable


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_quickstart(database, request):
    arguments = [request.getfixturevalue("postgres_url")] if database == "postgres" else []
    program = "import runpy; runpy.run_path('examples/quickstart.py', run_name='__main__')"
    output = output_of(program, *arguments)
    assert "meanwhile: {10000}" in output
    assert "0 in use, 0 timeouts" in output
