"""Running a web server as a process of its own."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rig import eventually

ROOT = Path(__file__).parents[3]


def environment():
    """This process's variables, less any that would point a program at a real database."""
    theirs = ("DATABASE_", "ASYNCPOOL_", "ORDERS_", "NOTES_")
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(theirs)}
    return inherited | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}


async def is_listening(port):
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError:
        return False
    writer.close()
    return True


@contextlib.asynccontextmanager
async def server_process(arguments, port, *, cwd=ROOT, **variables):
    """Run Python with `arguments` until it listens. Gives the process, with `output()` added."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=cwd,
            env=environment() | variables,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        process.output = Path(log.name).read_text

        async def has_started():
            assert process.poll() is None, process.output()
            return await is_listening(port)

        try:
            await eventually(has_started, timeout=60, interval=0.05)
            yield process
        finally:
            process.terminate()  # so that it removes its temporary files
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
                process.wait()
