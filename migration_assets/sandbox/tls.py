"""TLS in front of plain ports, since chdb has no secure listeners."""

import selectors
import socket
import ssl
import threading
from contextlib import suppress
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer

from migration_assets.sandbox.ports import LOOPBACK

_CHUNK_BYTES = 1 << 16  # More than a TLS record, so no decrypted bytes wait unseen by select().


class TlsFront(ThreadingTCPServer):
    """Decrypts what arrives on `port` and relays it to `plain_port`, until it is closed."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int, plain_port: int, key_and_certificate: Path) -> None:
        self.plain_port = plain_port
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.context.load_cert_chain(key_and_certificate)
        super().__init__((LOOPBACK, port), _Relay)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Relay(BaseRequestHandler):
    server: TlsFront

    def handle(self) -> None:
        with (
            suppress(OSError),
            self.server.context.wrap_socket(self.request, server_side=True) as secure,
            socket.create_connection((LOOPBACK, self.server.plain_port)) as plain,
            selectors.DefaultSelector() as selector,
        ):
            for end in (secure, plain):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(end, selectors.EVENT_READ, end)
            while True:
                for sender in [key.data for key, _ in selector.select()]:
                    if not (chunk := sender.recv(_CHUNK_BYTES)):
                        return
                    (plain if sender is secure else secure).sendall(chunk)
