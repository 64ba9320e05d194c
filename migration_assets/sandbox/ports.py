"""Free loopback ports."""

import secrets
import socket

LOOPBACK = "127.0.0.1"

# Below the range that the kernel lends to outgoing connections, so that none of those takes a
# port while its server is starting or has been killed.
_CANDIDATES = range(20_000, 32_768)
_handed_out: set[int] = set()


def free_port() -> int:
    while True:
        port = secrets.choice(_CANDIDATES)
        if port not in _handed_out and _can_bind(port):
            _handed_out.add(port)
            return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _can_bind(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
        return True
