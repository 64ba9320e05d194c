"""A TCP relay in front of a server, which can fail or tamper with requests while that lives on."""

import re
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
        self._traps = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def crash(self, seconds):
        """Cuts every connection, and each new one for a while."""
        self._down_until = time.monotonic() + seconds
        for link in list(self._links):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def intercept(self, pattern, action, times=1):
        """Calls `action` with each match in a request. Text that it returns replaces the match."""
        self._traps += [(re.compile(pattern), action)] * times

    @property
    def unsprung(self):
        return len(self._traps)

    def _tamper(self, chunk):
        for trap in list(self._traps):
            if match := trap[0].search(chunk.decode("latin1")):
                self._traps.remove(trap)
                # Padded, since the request has announced its length.
                text = (trap[1](match) or match[0]).ljust(len(match[0]))
                return chunk[: match.start()] + text.encode("latin1") + chunk[match.end() :]
        return chunk

    def finish_request(self, client, _):
        if time.monotonic() < self._down_until:
            return
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            self._links |= {client, server}
            back = threading.Thread(target=_pump, args=(server, client), daemon=True)
            back.start()
            _pump(client, server, self._tamper)
            back.join()
            self._links -= {client, server}


def _pump(origin, destination, change=bytes):
    with suppress(OSError):
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := origin.recv(65536):
            destination.sendall(change(chunk))
    with suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)
