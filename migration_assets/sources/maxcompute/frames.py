"""The checksummed chunks around Tunnel's Arrow stream.

pyodps computes these checksums in software, which takes longer than all the rest of a download.
"""

from collections.abc import Iterator
from io import RawIOBase
from typing import Any, BinaryIO

import google_crc32c

_WORD = 4
_LARGEST_CHUNK = 2**28


class Unframed(RawIOBase):
    """Reads as `prefix` and then the payload, of which no byte is given before it is checked."""

    def __init__(self, prefix: bytes, framed: BinaryIO) -> None:
        self._rest, self._chunks = memoryview(prefix), _chunks(framed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        into, filled = memoryview(buffer), 0
        while filled < len(into):
            if not self._rest:
                self._rest = memoryview(next(self._chunks, b""))
            if not (size := min(len(self._rest), len(into) - filled)):
                break
            into[filled : filled + size], self._rest = self._rest[:size], self._rest[size:]
            filled += size
        return filled


def _chunks(framed: BinaryIO) -> Iterator[bytes]:
    """Each full chunk ends with its own checksum, and the last with that of the whole payload."""
    size, of_all = int.from_bytes(framed.read(_WORD)), 0
    if not 0 < size <= _LARGEST_CHUNK:
        raise OSError("the reply does not start with a chunk size")
    while block := framed.read(size + _WORD):
        chunk = block[:-_WORD]
        of_all = google_crc32c.extend(of_all, chunk)
        expected = google_crc32c.value(chunk) if len(chunk) == size else of_all
        if block[-_WORD:] != expected.to_bytes(_WORD):
            raise OSError("wrong checksum")
        yield chunk
