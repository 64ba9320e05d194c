"""Opens a staged file in the worker, and decompresses it."""

import io
import lzma
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.staging.vendor_layout import VendorFolder

_REQUEST_BYTES = 4 * 2**20


class ReadableFolder(VendorFolder):
    @contextmanager
    def open(
        self, key: str, compression: str, name: str, *, seekable: bool = False
    ) -> Iterator[IO[bytes]]:
        """Yields the file's bytes. An error about them starts with `name`."""
        try:
            stream = self._stream(key, compression, seekable=seekable)
            if seekable and compression != "none":
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(stream, copy)
                    yield copy
            else:
                yield stream
        except TransientError:
            raise
        except MigrationError as error:
            raise type(error)(f"{name}: {error}") from None
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            raise MigrationError(
                f"{name} cannot be read: {error}. If it is whole, check `format` and `compression` "
                "(s3_table_format and data_compression_method in an INI file)."
            ) from None

    def _stream(self, key: str, compression: str, *, seekable: bool) -> Any:
        place: dict[str, Any] = {"Bucket": self._name, "Key": self._prefix + key}
        head = self._call(lambda s3: s3.head_object(**place))

        def fetch(s3: Any, first: int, last: int) -> bytes:
            reply = s3.get_object(**place, Range=f"bytes={first}-{last}")
            if reply["ETag"] != head["ETag"]:
                raise TransientError(f"{key} changed while it was read.")
            return bytes(reply["Body"].read())

        raw = _Ranges(head["ContentLength"], lambda *span: self._call(lambda s3: fetch(s3, *span)))
        if compression == "none":
            return raw if seekable else io.BufferedReader(raw, _REQUEST_BYTES)
        buffered = io.BufferedReader(raw, _REQUEST_BYTES)
        if compression == "xz":
            return lzma.LZMAFile(buffered)
        codec = {"bzip2": "bz2"}.get(compression, compression)
        return io.BufferedReader(pa.CompressedInputStream(buffered, codec))


class _Ranges(io.RawIOBase):
    """An object that is fetched one range at a time, so that no connection idles."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._fetch(self._position, end - 1) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
