"""Requests and replies over loopback."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit
from xml.sax.saxutils import escape

_PIECE = 2**18


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes


@dataclass
class Reply:
    body: bytes | str = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    # Closes the connection after so many bytes.
    cut_at: int | None = None
    bytes_a_second: float | None = None


class RefusalError(Exception):
    def __init__(self, status, code, message="Refused by the stand-in"):
        fields = tags(Code=code, Message=message, RequestId="request-1", HostId="stand-in")
        self.reply = Reply(f"<Error>{fields}</Error>", status)


def tags(**texts):
    return "".join(f"<{name}>{escape(str(text))}</{name}>" for name, text in texts.items())


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def respond(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        try:
            reply = self.server.answer(Request(self.command, url.path, query, self.headers, body))
        except RefusalError as refusal:
            reply = refusal.reply
        content = memoryview(reply.body.encode() if isinstance(reply.body, str) else reply.body)
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(content), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = reply.cut_at is not None
        content, began = content[: reply.cut_at], time.monotonic()
        for start in range(0, len(content), _PIECE):
            if reply.bytes_a_second:
                time.sleep(max(began + start / reply.bytes_a_second - time.monotonic(), 0))
                # Time in which the client was not reading earns it no burst later.
                began = max(began, time.monotonic() - start / reply.bytes_a_second - 0.01)
            self.wfile.write(content[start : start + _PIECE])

    do_GET = do_POST = do_PUT = respond  # noqa: N815

    def log_message(self, *_):
        pass
