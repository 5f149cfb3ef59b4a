"""A relay that adds an accurate round-trip time at little cost, in a process of its own.

An event loop's timers are good to a millisecond at best, so this is a bare select() loop. The
whole delay is put on the replies, which a client cannot tell from half each way.
"""

import collections
import contextlib
import select
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit


class DelayLine:
    """Adds `round_trip` seconds between a client and the loopback server of `url`."""

    def __init__(self, url, round_trip):
        from .ports import HOST, with_port  # this file also runs as a script, outside the package

        with socket.create_server((HOST, 0), backlog=256) as listener:
            self.port = listener.getsockname()[1]
            arguments = [listener.fileno(), urlsplit(url).port, round_trip]
            self._process = subprocess.Popen(
                [sys.executable, "-I", __file__, *map(str, arguments)],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self.url = with_port(url, self.port)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def close(self):
        """End the process, which leaves when its input does."""
        self._process.communicate()


def _forward(listener, target_port, round_trip):
    peers = {}
    servers = set()
    replies = collections.deque()  # (due, client, data), in order because the delay is constant

    def accept():
        client, _ = listener.accept()
        server = socket.create_connection((listener.getsockname()[0], target_port))
        for sock in (client, server):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peers[client], peers[server] = server, client
        servers.add(server)

    def deliver(destination, data):
        if data:
            try:
                destination.sendall(data)
            except OSError:
                return  # its own end of file follows
        else:
            peers.pop(destination, None)
            servers.discard(destination)
            destination.close()

    while True:
        timeout = max(0, replies[0][0] - time.monotonic()) if replies else None
        for source in select.select([sys.stdin, listener, *peers], [], [], timeout)[0]:
            if source is sys.stdin:
                return
            if source is listener:
                accept()
            elif source in peers:
                data = b""
                with contextlib.suppress(OSError):
                    data = source.recv(65536)
                if source in servers:
                    replies.append((time.monotonic() + round_trip, peers[source], data))
                else:
                    deliver(peers[source], data)
                if not data:
                    deliver(source, b"")
        while replies and replies[0][0] <= time.monotonic():
            deliver(*replies.popleft()[1:])


if __name__ == "__main__":
    _forward(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), float(sys.argv[3]))
