"""Rewrites a CSV or TSV file as the one form that every server reads exactly.

That is UTF-8 with no header or blank line, commas or tabs, the columns in the table's order, and
each NULL spelled out. A server's own reader would keep a BOM, read an empty number as zero, and
take the rest of the file for the value of an unclosed quote.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import IO

from migration_assets.clickhouse.types.parser import FLOAT_BITS
from migration_assets.config.tables import TableSettings
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Field
from migration_assets.sources.staged.header import (
    IF_NO_HEADER,
    LINE_END,
    Cell,
    cells_of,
    find_layout,
    normal_name,
)

BLOCK = 2**20

_LONGEST_ROW = 2**28
_NULL = "\\N"
_NOT_DECODED = re.compile("[\udc80-\udcff]")
_QUOTED_OR_UNESCAPED = re.compile(r'".*"$|(?:[^\\]|\\[\\tnr0bfN\'\n\t])*+\\')
_THOUSANDS = re.compile(r'"?-?[1-9]\d{0,2}\.\d{3}"?')
_SET_ENCODING = (
    "Set `encoding` (file_encoding in an INI file) to the file's own, such as windows-1252 or "
    "utf-16, or to `binary` to keep its bytes."
)


class TextFile:
    def __init__(
        self,
        stream: IO[bytes],
        file_format: str,
        fields: Sequence[Field],
        entry: TableSettings,
        settings: Mapping[str, str],
    ) -> None:
        """`settings` are the user's query settings, of which three describe the file."""
        family = file_format[:3].lower()
        self._null = settings.get(f"format_{family}_null_representation", _NULL)
        self._encoding, self._is_csv = entry.encoding, file_format.startswith("CSV")
        codec = "utf-8" if entry.encoding == "binary" else entry.encoding
        self._text = io.TextIOWrapper(stream, codec, "surrogateescape", newline="")
        self._cells = cells_of(fields, is_csv=self._is_csv)
        self._is_named = entry.format == file_format
        self._is_declared = self._is_named or entry.header is False
        # The text in hand, and the number of its first line.
        self._block, self._line = "", 1
        self._read_more()
        self._block = self._block.removeprefix("\ufeff")
        if "\0" in self._block[:2] and entry.encoding != "binary":
            raise MigrationError(f"It is not {entry.encoding} text. {_SET_ENCODING}")
        skipped = int(settings.get(f"input_format_{family}_skip_first_lines", 0))
        self._advance(sum(map(len, islice(io.StringIO(self._block, newline=""), skipped))))
        has_names = entry.header is None and file_format == "CSVWithNames"
        self._layout = layout = find_layout(
            self._block,
            self._cells,
            is_csv=self._is_csv,
            header=has_names or entry.header,
            is_declared=self._is_declared or bool(skipped),
            separator=settings.get("format_csv_delimiter", ""),
        )
        self._advance(layout.start)
        dialect = layout.dialect
        spaces = " \t".replace(dialect.separator, "")
        blank = f"(?:[{spaces}]*+{LINE_END})*" * (layout.width > 1)
        row = dialect.gap.join([dialect.field] * layout.width)
        # The last group takes whatever follows the last whole row.
        self._row = re.compile(rf"{blank}{row}(?:{dialect.gap})?{LINE_END}|([\s\S]+)")
        # A few of the values in each field that is not copied.
        self.other_values: dict[str, set[str]] = defaultdict(set)

    def blocks(self) -> Iterator[bytes]:
        """Yields the rewritten rows, many at a time."""
        while True:
            rows = self._row.findall(self._block)
            rest = rows.pop()[-1] if rows and rows[-1][-1] else ""
            if rows:
                yield self._rewritten(rows).encode(errors="surrogateescape")
            self._advance(len(self._block) - len(rest))
            self._advance(len(rest) - len(rest.lstrip("\r\n")))
            if record := next(
                (r for r in self._layout.dialect.records(rest) if any(r.values)), None
            ):
                width = "the header has" if self._layout.names else "the columns take"
                raise MigrationError(
                    f"Line {self._line}, {record}, has {len(record.fields)} fields, and {width} "
                    f"{self._layout.width}. Quote a value that holds the separator, and delete "
                    "lines that are not rows."
                )
            if len(rest) > _LONGEST_ROW or not self._read_more():
                if rest.strip():
                    raise MigrationError(
                        f"Line {self._line}, {self._block[:80]!r}, has a quote or an escape that "
                        "does not end with its field. Write a quote inside quotes twice."
                    )
                return

    def _read_more(self) -> bool:
        """Adds whole lines to the text in hand. Returns False at the end of the file."""
        try:
            more = self._text.read(max(BLOCK, len(self._block))) + self._text.readline()
        except UnicodeError:
            raise MigrationError(f"It is not {self._encoding} text. {_SET_ENCODING}") from None
        is_plain = self._encoding == "binary" or more.isascii()
        if not is_plain and (found := _NOT_DECODED.search(more)):
            line = self._line + (self._block + more[: found.start()]).count("\n")
            raise MigrationError(f"Line {line} is not {self._encoding} text. {_SET_ENCODING}")
        self._block += more + "\n" * (more[-1:] not in "\r\n")
        return bool(more)

    def _advance(self, size: int) -> None:
        self._line += self._block.count("\n", 0, size) or self._block.count("\r", 0, size)
        self._block = self._block[size:]

    def _rewritten(self, rows: list[tuple[str, ...]]) -> str:
        layout, blank = self._layout, ("",) * (self._layout.width + 1)
        kept = [row for row in rows if row != blank] if self._drops(blank, rows) else rows
        if not kept:
            return ""
        columns = list(zip(*kept, strict=True))
        self._refuse_second_header(rows, columns[max(layout.positions)])
        for position, name in enumerate(layout.names):
            if position not in layout.positions and len(self.other_values[name]) < 4:
                self.other_values[name].update(map(layout.dialect.unquoted, {*columns[position]}))
        values = []
        for cell, position in zip(self._cells, layout.positions, strict=True):
            if doubt := self._doubt(cell, columns[position]):
                value, reason = doubt
                line = self._line_of(
                    next(n for n, r in enumerate(rows) if r[position] == value and r != blank)
                )
                raise MigrationError(
                    f"Line {line} has {value!r} for the column {cell.name}. {reason}"
                )
            values.append(self._spelled(cell, columns[position]))
        join = ("," if self._is_csv else "\t").join
        return "\n".join(map(join, zip(*values, strict=True))) + "\n"

    def _drops(self, blank: tuple[str, ...], rows: list[tuple[str, ...]]) -> bool:
        """Tells whether there are lines of empty fields to skip, as spreadsheets write."""
        if blank not in rows:
            return False
        if not all(cell.is_text or cell.is_nullable for cell in self._cells):
            return True
        if self._is_declared and not self._layout.names:
            return False
        raise MigrationError(
            f"Line {self._line_of(rows.index(blank))} has no value, so it may be a blank line or "
            f'a row. Delete it, or write its values as "" or {_NULL}. {IF_NO_HEADER}'
        )

    def _refuse_second_header(self, rows: list[tuple[str, ...]], last: Sequence[str]) -> None:
        """Files that were joined keep their headers, each in its own order and letter case."""
        names = self._layout.names
        cased = {
            case(n) for n in filter(None, names) for case in (str, str.lower, str.upper, str.title)
        }
        if not names or {*cased, *(f'"{name}"' for name in cased)}.isdisjoint(last):
            return
        normal = sorted(map(normal_name, names))
        for number, row in enumerate(rows):
            if sorted(map(normal_name, row[:-1])) == normal:
                raise MigrationError(
                    f"Line {self._line_of(number)} repeats the header. Delete it, or if it is a "
                    "row, delete the header and set `header: false` (file_header=0 in an INI file)."
                )

    def _doubt(self, cell: Cell, values: Sequence[str]) -> tuple[str, str] | None:
        """Returns a value that the column cannot hold or that has two readings, and the reason."""
        if not cell.is_nullable:
            for null in (self._null,) if cell.is_text else (self._null, "", '""'):
                if null in values:
                    return null, f"That is no {cell.kind}. Fill it in, or make the column Nullable."
        if not self._is_csv and not self._is_named and cell.is_text:
            for value in filter(_QUOTED_OR_UNESCAPED.match, values):
                return value, (
                    "TSV keeps quotes, and takes a backslash for an escape. If that is meant, set "
                    "`format: TSV` (s3_table_format in an INI file). If a spreadsheet wrote the "
                    "file, end its name in .csv."
                )
        is_fraction = cell.kind.name in ("Decimal", *FLOAT_BITS)
        if is_fraction and self._layout.dialect.separator == ";":
            dotted = [value for value in values if "." in value]
            if dotted and all(map(_THOUSANDS.fullmatch, dotted)):
                return dotted[0], (
                    "Among semicolons, its dot may mark thousands or a fraction. Save the file "
                    "with commas between the fields, and no thousands separator."
                )
        return None

    def _spelled(self, cell: Cell, values: Sequence[str]) -> Sequence[str]:
        if not cell.is_text:
            empties = {"": _NULL, '""': _NULL}
        else:
            empties = {"": _NULL if cell.is_nullable else '""'} if self._is_csv else {}
        if self._null != _NULL:
            empties |= {_NULL: f'"{_NULL}"' if self._is_csv else "N", self._null: _NULL}
        if self._is_csv and self._layout.dialect.separator != ",":
            values = [
                '"' + v.replace('"', '""') + '"' if "," in v and v[0] != '"' else v for v in values
            ]
        return [*map(empties.get, values, values)] if any(e in values for e in empties) else values

    def _line_of(self, row: int) -> int:
        match = next(islice(self._row.finditer(self._block), row, None))
        return self._line + self._block.count("\n", 0, match.start(1))
