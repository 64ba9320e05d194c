"""Follows the binlog between two positions, as a replica would."""

import math
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pymysql.constants import COMMAND

from migration_assets.model.errors import TransientError
from migration_assets.sources.mysql.binlog.events import BODY, HEADER, Kind
from migration_assets.sources.mysql.connection import Session
from migration_assets.sources.mysql.failures import LogGoneError
from migration_assets.sources.mysql.packets import Packets
from migration_assets.sources.mysql.quoting import literal

FIRST_OFFSET = 4

_CHECKSUM_BYTES, _CHECKSUM_RESIDUE = 4, 0x2144DF1C
_ARTIFICIAL_FLAG = 0x20
# With no server id we displace no replica, and the stream ends where the log does.
_SERVER_ID, _DO_NOT_WAIT = 0, 1
# The server ends a reader that has stalled for so long, and with it that reader's turn.
_SILENT_SECONDS = 300
_GREETING = (
    "SET @master_binlog_checksum = 'NONE', @source_binlog_checksum = 'NONE', "
    f"@mariadb_slave_capability = 4, SESSION net_write_timeout = {_SILENT_SECONDS}, "
    f"SESSION wait_timeout = {_SILENT_SECONDS}"
)


@dataclass(frozen=True)
class Position:
    """Between two transactions."""

    file: str
    offset: int
    # When the file was begun, which tells it from a later one of the same name. 0 if unknown.
    begun_at: int = 0

    @property
    def order(self) -> tuple[int, int]:
        return int(self.file.rpartition(".")[2]), self.offset

    def __str__(self) -> str:
        return f"{self.file}:{self.offset}"


class LogReader:
    """Yields each event without its checksum. `position` is the end of the latest."""

    def __init__(self, start: Position, end: Position) -> None:
        self._start, self._end = start, end
        self._file, self._begun_at = start.file, 0
        # A request has only 32 bits for the offset.
        self._offset = start.offset if start.offset < 2**32 else FIRST_OFFSET

    @property
    def position(self) -> Position:
        return Position(self._file, self._offset, self._begun_at)

    def read(self, session: Session, lock: str = "") -> Iterator[bytes]:
        """Readers that name one lock take turns. The server frees it as the connection ends."""
        if self._start.order > self._end.order:
            raise LogGoneError(f"The binlog ends at {self._end}, before {self._start}.")
        session.is_reusable = False
        session.rows(_GREETING)
        if lock and not session.value(f"SELECT GET_LOCK({literal(lock)}, {2 * _SILENT_SECONDS})"):
            holder = session.value(f"SELECT IS_USED_LOCK({literal(lock)})")
            raise TransientError(
                f"Connection {holder} on the source is still reading the binlog for this migration."
            )
        request = struct.pack("<IHI", self._offset, _DO_NOT_WAIT, _SERVER_ID) + self._file.encode()
        session.send(request, COMMAND.COM_BINLOG_DUMP)
        return self.framed(Packets(session).each())

    def framed(self, packets: Iterable[bytes]) -> Iterator[bytes]:
        """Each packet is a zero byte and one event."""
        start, end, unpack, crc32 = self._start, self._end, HEADER.unpack_from, zlib.crc32
        has_checksums, skip_to, stop_at = False, start.offset, math.inf
        for packet in packets:
            event = packet[1:]
            time, kind, _, size, next_offset, flags = unpack(event)
            if kind == Kind.FORMAT_DESCRIPTION:
                has_checksums = event[-1 - _CHECKSUM_BYTES] != 0
                self._begin_file(time)
                skip_to = start.offset if self._file == start.file else 0
                stop_at = end.offset if self._file == end.file else math.inf
                # It is sent again to a reader that starts further on.
                next_offset = next_offset if self._offset == FIRST_OFFSET else 0
            elif size != len(event) or (has_checksums and crc32(event) != _CHECKSUM_RESIDUE):
                raise LogGoneError(f"The binlog is damaged after {self.position}.")
            if has_checksums:
                event = event[:-_CHECKSUM_BYTES]
            if kind == Kind.ROTATE:
                if self._begun_at:  # The first only repeats our request.
                    self._file, self._offset = event[BODY + 8 :].decode(), FIRST_OFFSET
                continue
            if next_offset and not flags & _ARTIFICIAL_FLAG:
                # Offsets have 32 bits, and one large transaction can take a file past them.
                self._offset += (next_offset - self._offset) & 0xFFFFFFFF
            if self._offset > skip_to or not next_offset:
                yield event
            if self._offset >= stop_at:
                return
        raise TransientError(
            f"The source ended the binlog stream at {self.position}, before {end}."
        )

    def _begin_file(self, time: int) -> None:
        self._begun_at = time
        if self._file == self._start.file and self._start.begun_at not in (0, time):
            raise LogGoneError(f"The binlog was reset: {self._file} is another file now.")
