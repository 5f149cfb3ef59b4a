"""Loopback ports that stay ours while a server is down, even beside other test processes."""

import random
import socket
from urllib.parse import urlsplit

HOST = "127.0.0.1"

# Below the ephemeral range, so that no outgoing connection takes a stopped server's port.
_CANDIDATES = range(15_000, 32_000)
_claims = {}


def free_port():
    """Return a TCP port that nothing listens on and that no other user of the rig will be given."""
    while True:
        port = random.SystemRandom().choice(_CANDIDATES)
        # Holding the UDP port of the same number is a lock that works across processes.
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            claim.close()
        else:
            _claims[port] = claim.detach()
            return port


def release_port(port):
    """Give back a port from `free_port`. Otherwise it is held until the process ends."""
    if port in _claims:
        socket.close(_claims.pop(port))


def with_port(url, port):
    """Return `url` pointing at another loopback port."""
    parts = urlsplit(url)
    credentials, at, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"{credentials}{at}{HOST}:{port}").geturl()
