"""A TCP relay in front of the S3 server, whose objects live in memory and would die with it."""

import socket
import socketserver
import threading
import time
from contextlib import suppress


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self._port, self._links, self._down_until = port, set(), 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def crash(self, seconds):
        """Cuts every connection, and each new one for a while."""
        self._down_until = time.monotonic() + seconds
        for link in list(self._links):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def finish_request(self, client, _):
        if time.monotonic() < self._down_until:
            return
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            self._links |= {client, server}
            back = threading.Thread(target=_pump, args=(server, client), daemon=True)
            back.start()
            _pump(client, server)
            back.join()
            self._links -= {client, server}


def _pump(origin, destination):
    with suppress(OSError):
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := origin.recv(65536):
            destination.sendall(chunk)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)
