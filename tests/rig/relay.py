"""A loopback TCP relay that misbehaves on request."""

import asyncio
import contextlib
import functools
import socket
import struct
import threading
import time
from urllib.parse import urlsplit

from .ports import HOST, free_port, release_port, with_port


def _in_relay_thread(method):
    """Turn an async method into a blocking one that runs on the relay's own loop."""

    @functools.wraps(method)
    def call(self, *args, **kwargs):
        return asyncio.run_coroutine_threadsafe(method(self, *args, **kwargs), self._loop).result()

    return call


def _reset_on_close(sock):
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class _Link:
    """One client's connection. Nothing passes, not even a close, while `flowing` is clear."""

    def __init__(self, client):
        self.client = client
        self.flowing = asyncio.Event()
        self.task = None


class Relay:
    """Forwards to the loopback server of a URL; `url` is that URL by way of the relay.

    It runs in a thread, so it works on while the test's loop is blocked. Faults add up until
    `restore`. `attempts` counts every connection that arrived, refused ones and PostgreSQL's
    cancel requests too; `connections` is how many are open, `peak_connections` the most so far.
    """

    def __init__(self, url):
        self.target_port = urlsplit(url).port
        self.port = free_port()
        self.url = self.route(url)
        self.attempts = 0
        self.peak_connections = 0
        self._links = set()
        self._listener = None
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="relay", daemon=True)
        self._thread.start()
        self.restore()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def connections(self):
        """How many connections are open."""
        return len(self._links)

    def route(self, url):
        """Return another URL of the same server by way of the relay."""
        return with_port(url, self.port)

    def delay(self, round_trip):
        """Add about this many seconds to every round trip, half each way."""
        self._one_way_delay = round_trip / 2

    def delay_connects(self, seconds):
        """Make each new connection wait this long before anything passes."""
        self._connect_delay = seconds

    def split_replies(self, size=1):
        """Deliver what the server sends in separate pieces of at most `size` bytes."""
        self._piece_size = size

    def throttle_requests(self, bytes_per_second):
        """Take what clients send at once, and pass it on at this rate, as a tunnel may."""
        self._request_rate = bytes_per_second

    def refuse(self):
        """Reset new connections as they arrive, counting them. Open ones carry on."""
        self._refusing = True

    @_in_relay_thread
    async def stop_listening(self):
        """Let new connections fail with ECONNREFUSED, uncounted. Open ones carry on."""
        if self._listener is not None:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    @_in_relay_thread
    async def black_hole_existing(self):
        """Silence the open connections, as a firewall that forgot them does. New ones work."""
        for link in self._links:
            link.flowing.clear()

    def black_hole(self):
        """Silence everything. New connections are accepted and never answered."""
        self._silent = True
        self.black_hole_existing()

    @_in_relay_thread
    async def drop_all(self):
        """Reset every open connection. Bytes that were held back are lost."""
        links = list(self._links)
        for link in links:
            _reset_on_close(link.client)
            link.task.cancel()
        await asyncio.gather(*(link.task for link in links), return_exceptions=True)

    @_in_relay_thread
    async def restore(self):
        """End all faults. As with TCP, what was sent into a black hole now arrives."""
        self._one_way_delay = self._connect_delay = 0
        self._piece_size = self._request_rate = None
        self._refusing = self._silent = False
        for link in self._links:
            link.flowing.set()
        if self._listener is None:
            self._listener = socket.create_server((HOST, self.port), backlog=1024)
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._accept)

    def close(self):
        """Drop everything and end the thread."""
        if self._loop.is_closed():
            return
        self.stop_listening()
        self.drop_all()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        release_port(self.port)

    def _accept(self):
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        self.attempts += 1
        if self._refusing:
            _reset_on_close(client)
            client.close()
            return
        link = _Link(client)
        if not self._silent:
            link.flowing.set()
        self._links.add(link)
        self.peak_connections = max(self.peak_connections, len(self._links))
        link.task = self._loop.create_task(self._serve(link))
        link.task.add_done_callback(lambda _: self._forget(link))

    def _forget(self, link):
        self._links.remove(link)
        link.client.close()

    async def _serve(self, link):
        await asyncio.sleep(self._connect_delay)
        await link.flowing.wait()
        with socket.socket() as server:
            try:
                for sock in (link.client, server):
                    sock.setblocking(False)
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._loop.sock_connect(server, (HOST, self.target_port))
            except OSError:
                _reset_on_close(link.client)
                return
            requests, replies = asyncio.Queue(256), asyncio.Queue(256)
            async with asyncio.TaskGroup() as group:
                readers = [
                    group.create_task(self._read(link.client, requests)),
                    group.create_task(self._read(server, replies)),
                ]
                writers = [
                    group.create_task(self._write(link, requests, server)),
                    group.create_task(self._write(link, replies, link.client)),
                ]
                await asyncio.wait(writers, return_when=asyncio.FIRST_COMPLETED)
                for task in readers + writers:
                    task.cancel()

    async def _read(self, source, queue):
        while True:
            try:
                data = await self._loop.sock_recv(source, 65536)
            except OSError:
                data = b""
            await queue.put((self._loop.time() + self._one_way_delay, data))
            if not data:
                return

    async def _write(self, link, queue, destination):
        while True:
            due, data = await queue.get()
            await asyncio.sleep(due - self._loop.time())
            await link.flowing.wait()
            if not data:
                return
            split = self._piece_size if destination is link.client else None
            rate = None if destination is link.client else self._request_rate
            size = split or (rate // 50 if rate else len(data))
            # If the destination has gone, its reader ends the link, after its last words.
            with contextlib.suppress(OSError):
                for start in range(0, len(data), size):
                    await link.flowing.wait()
                    await self._loop.sock_sendall(destination, data[start : start + size])
                    if rate and start + size < len(data):
                        await asyncio.sleep(size / rate)
                    if split:
                        time.sleep(0.0001)  # lets the client read; the loop's timers are too coarse
                        await asyncio.sleep(0)
