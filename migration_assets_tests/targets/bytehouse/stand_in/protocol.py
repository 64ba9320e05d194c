"""The server's end of the native protocol. ClickHouse itself sends the rows of a SELECT."""

import socket
import struct
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

from migration_assets.sandbox.server import LOOPBACK
from migration_assets_tests.targets.bytehouse.stand_in.dialect import RefusalError

# The first revision that sends settings as text.
_REVISION = 54429
_HELLO, _QUERY, _DATA, _PING = 0, 1, 2, 4
_EXCEPTION, _PONG, _END_OF_STREAM = 2, 4, 5
_BLOCK_INFO = b"\x01\x00\x02\xff\xff\xff\xff\x00"


def _pack(*values):
    packed = bytearray()
    for value in values:
        body = value.encode() if isinstance(value, str) else b""
        number = len(body) if isinstance(value, str) else value
        while number > 127:
            packed.append(number & 127 | 128)
            number >>= 7
        packed += bytes([number]) + body
    return bytes(packed)


def _unpack(stream, shape):
    """In `shape`, n is a number and s a string."""
    values = []
    for kind in shape:
        number = shift = 0
        while True:
            if not (byte := stream.read(1)):
                raise EOFError
            number |= (byte[0] & 127) << shift
            shift += 7
            if byte[0] < 128:
                break
        values.append(number if kind == "n" else stream.read(number).decode())
    return values


class Gateway(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, tenant):
        self.tenant = tenant
        super().__init__((LOOPBACK, 0), _Session)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Session(StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        tenant = self.server.tenant
        with suppress(EOFError, OSError):
            *_, user, password = _unpack(self.rfile, "nsnnnsss")
            if (user, password) != (tenant.user, tenant.password):
                self._refuse(RefusalError(516, "Authentication failed"))
                return
            with socket.create_connection((LOOPBACK, tenant.backing.tcp_port)) as backing:
                backing.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                try:
                    self._greet(backing)
                    self._serve(backing)
                finally:
                    backing.shutdown(socket.SHUT_RDWR)

    def _greet(self, backing):
        server = self.server.tenant.backing
        backing.sendall(
            _pack(_HELLO, "gateway", 21, 8, _REVISION, "", server.user, server.password)
        )
        with backing.makefile("rb", buffering=1 << 16) as reply:
            zone = _unpack(reply, "nsnnnssn")[5]
        self.wfile.write(_pack(_HELLO, "ByteHouse", 21, 8, _REVISION, zone, "stand-in", 7))
        threading.Thread(target=self._relay, args=(backing,), daemon=True).start()

    def _relay(self, backing):
        with suppress(OSError):
            while chunk := backing.recv(1 << 16):
                self.request.sendall(chunk)
            self.request.shutdown(socket.SHUT_RDWR)

    def _serve(self, backing):
        while True:
            [packet] = _unpack(self.rfile, "n")
            if packet == _PING:
                self.wfile.write(_pack(_PONG))
            elif packet == _QUERY:
                self._query(backing)
            else:
                return

    def _query(self, backing):
        query_id, *client = _unpack(self.rfile, "s" + "nsssnsssnnnsn")
        settings = {}
        while name := _unpack(self.rfile, "s")[0]:
            settings[name] = _unpack(self.rfile, "ns")[1]
        stage, compression, sql, *_ = _unpack(self.rfile, "nns" + "ns")
        self.rfile.read(len(_BLOCK_INFO) + 2)
        try:
            select, settings = self.server.tenant.answer(sql, settings, query_id)
        except RefusalError as refusal:
            self._refuse(refusal)
            return
        if not select:
            self.wfile.write(_pack(_END_OF_STREAM))
            return
        pairs = [part for name, value in settings.items() for part in (name, 0, str(value))]
        query = _pack(_QUERY, query_id, *client, *pairs, "", stage, compression, select)
        backing.sendall(query + _pack(_DATA, "") + _BLOCK_INFO + _pack(0, 0))

    def _refuse(self, refusal):
        details = _pack("DB::Exception", f"DB::Exception: {refusal}", "", 0)
        self.wfile.write(_pack(_EXCEPTION) + struct.pack("<i", refusal.code) + details)
