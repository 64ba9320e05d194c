"""Reads a JSONEachRow file in the worker."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from migration_assets.model.errors import MigrationError

_HEAD, _BLOCK, _LONGEST_ROW = 2**16, 2**22, 2**28
_SCALAR = r'"((?:[^"\\]|\\.)*)"|(-?\d[\w.+-]*|true|false)'


def first_json_row(stream: IO[bytes]) -> dict[str, Any] | None:
    """Returns None for a file with no rows."""
    reader, text = io.TextIOWrapper(stream, "utf-8-sig", "replace"), ""
    while len(text) < _LONGEST_ROW and (more := reader.read(max(_HEAD, len(text)))):
        text = (text + more).lstrip("[] \t\r\n")
        if text and text[0] != "{":
            break
        try:
            return dict(json.JSONDecoder(strict=False).raw_decode(text)[0])
        except ValueError:
            continue
    if text:
        raise MigrationError(
            f"It starts with {text[:40]!r}, which is not a JSON object in UTF-8. Write one object "
            "on each line, or correct `format` (s3_table_format in an INI file)."
        )
    return None


def with_quoted_numbers(stream: IO[bytes]) -> Iterator[bytes]:
    """Yields the file's text with each number and Boolean as a string."""
    while block := stream.read(_BLOCK) + stream.readline():
        yield pc.replace_substring_regex(pa.scalar(block), _SCALAR, r'"\1\2"').as_py()
