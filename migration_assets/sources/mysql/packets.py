"""The server's packets, for replies too long to go through the driver."""

import re
import struct
from collections.abc import Iterator

from pymysql.err import raise_mysql_exception

from migration_assets.sources.mysql.connection import Session

HEADER = 4
_LONGEST = 0xFFFFFF
_START = struct.Struct("<IB")
_ERROR, _END = 0xFF, 0xFE
_INTEGER_BYTES = {0xFC: 2, 0xFD: 3, 0xFE: 8}
_READ_BYTES = 2**18
_PATIENCE_SECONDS = 0.05
_END_PACKET = re.compile(rb"\x05\0\0.\xfe....", re.DOTALL)


class Packets:
    """`data[start:]` has arrived and is yet to be taken."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.data, self.start = b"", 0

    def take(self) -> bytes | None:
        """The next payload, or None at the end of a list. Raises the server's errors."""
        payload = self._take_one()
        if len(payload) == _LONGEST:
            pieces = [payload]
            while len(pieces[-1]) == _LONGEST:
                pieces.append(self._take_one())
            return b"".join(pieces)
        if payload[0] == _ERROR:
            raise_mysql_exception(payload)
        return None if payload[0] == _END and len(payload) < 9 else payload

    def each(self) -> Iterator[bytes]:
        """As repeated `take`, but quicker for payloads that start with a zero byte."""
        while True:
            data, start = self.data, self.start
            last, unpack = len(data) - _START.size, _START.unpack_from
            while start <= last:
                header, first = unpack(data, start)
                end = start + HEADER + (header & _LONGEST)
                if first or end > last or end - start > _LONGEST:
                    break
                yield data[start + HEADER : end]
                start = end
            self.start = start
            if (payload := self.take()) is None:
                return
            yield payload

    def _wait_for(self, size: int) -> None:
        pieces, have = [self.data[self.start :]], len(self.data) - self.start
        while have < size:
            pieces.append(self._session.receive(_READ_BYTES))
            have += len(pieces[-1])
        self.data, self.start = b"".join(pieces), 0

    def gather(self, size: int) -> None:
        """Collects up to `size` bytes, for as long as they keep coming."""
        pieces, have = [self.data[self.start :]], len(self.data) - self.start
        while have < size and not _END_PACKET.fullmatch(pieces[-1][-9:]):
            if not self._session.has_data_within(_PATIENCE_SECONDS):
                break
            pieces.append(self._session.receive(_READ_BYTES))
            have += len(pieces[-1])
        self.data, self.start = b"".join(pieces), 0

    def _take_one(self) -> bytes:
        if len(self.data) - self.start < HEADER:
            self._wait_for(HEADER)
        size = HEADER + int.from_bytes(self.data[self.start : self.start + 3], "little")
        if len(self.data) - self.start < size:
            self._wait_for(size)
        start = self.start
        self.start = start + size
        return self.data[start + HEADER : start + size]


def packed_integer(data: bytes, at: int) -> tuple[int, int]:
    """A length-encoded integer, and where it ends."""
    size = _INTEGER_BYTES.get(data[at])
    if size is None:
        return data[at], at + 1
    return int.from_bytes(data[at + 1 : at + 1 + size], "little"), at + 1 + size
