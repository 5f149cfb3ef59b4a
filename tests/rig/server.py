"""What all throwaway servers share: a folder, a port and a process that cannot outlive us."""

import atexit
import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from .ports import free_port, release_port
from .waiting import block_until


class MissingServer(Exception):
    """A server program is not installed. The message says what to install."""


def find_program(name, package):
    """Return the path of a program, which may be in an sbin folder that is not on PATH."""
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if path is None:
        raise MissingServer(f"{name} was not found: install it (on Debian, apt install {package})")
    return path


def _server_account():
    # The servers refuse to run as root.
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def hand_over(path):
    """Make a file or folder the property of the account that runs the servers."""
    if account := _server_account():
        os.chown(path, account["user"], account["group"])


def make_folder(label):
    """Return a new temporary folder that a server can write to, removed at exit."""
    folder = Path(tempfile.mkdtemp(prefix=f"asyncpool-{label}-"))
    hand_over(folder)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def run_tool(*command):
    """Run a program to its end under the servers' account."""
    done = subprocess.run(command, cwd="/", capture_output=True, text=True, **_server_account())
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")


class Server:
    """A server process. Subclasses give `_command` and `_is_ready`."""

    _stop_signal = signal.SIGTERM
    _crash_signal = signal.SIGKILL

    def __init__(self):
        self.folder = make_folder(type(self).__name__.lower())
        self.port = free_port()
        self._process = None
        self._watchdog = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()

    def start(self):
        """Start the server, unless it is running, and wait until it answers."""
        if self._process is not None:
            return
        with open(self.folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                self._command(),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **_server_account(),
            )
        # Its input ends only if this process dies without stopping the server.
        script = 'read _; kill -"$1" "$2"; sleep 1; rm -rf "$3"'
        arguments = [str(self._crash_signal.value), str(self._process.pid), self.folder]
        self._watchdog = subprocess.Popen(
            ["sh", "-c", script, "watchdog", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        block_until(self._has_started, f"{type(self).__name__} to start")

    def stop(self):
        """Shut down cleanly, ending the clients' sessions. The data and the port are kept."""
        self._end(self._stop_signal)

    def crash(self):
        """End the server at once, with no clean shutdown. The data and the port are kept."""
        self._end(self._crash_signal)

    def restart(self):
        """Stop, then start on the same port."""
        self.stop()
        self.start()

    def close(self):
        """End the server and delete its data."""
        self.crash()
        release_port(self.port)
        shutil.rmtree(self.folder, ignore_errors=True)

    def log(self):
        """Return what the server has logged so far."""
        return (self.folder / "log").read_text(errors="replace")

    def cpu_seconds(self):
        """Return the CPU time used so far by the server and its children, living or not."""
        server = psutil.Process(self._process.pid)
        total = 0.0
        for process in [server, *server.children()]:
            with contextlib.suppress(psutil.NoSuchProcess, OSError):  # it has just ended
                times = process.cpu_times()
                total += times.children_user + times.children_system
                if psutil.LINUX:
                    # The process's CPU clock counts nanoseconds, where `times` counts 10 ms ticks.
                    total += time.clock_gettime(~process.pid << 3 | 2)
                else:
                    total += times.user + times.system
        return total

    def _has_started(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log()}")
        return self._is_ready()

    def _end(self, signal_number):
        if self._process is None:
            return
        self._process.send_signal(signal_number)
        self._process.wait(60)
        self._watchdog.kill()
        self._watchdog.communicate()
        self._process = self._watchdog = None
