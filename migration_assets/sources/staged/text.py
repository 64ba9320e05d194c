"""Rewrites a CSV or TSV file as the one form that every server reads exactly.

That is UTF-8 with no header or blank line, commas or tabs, the columns in the table's order, and
each NULL spelled out. A server's own reader would keep a BOM, read an empty number as zero, and
take the rest of the file for the value of an unclosed quote.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import IO, NamedTuple

from migration_assets.clickhouse.types import DataType, parse_type
from migration_assets.clickhouse.types.parser import ENUMS, FLOAT_BITS, stored_integer, underlying
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Field
from migration_assets.sources.staged.settings import StagedTableOptions

IF_MISSING = (
    "If the files lack a column on purpose, list it in exclude_columns (missing_columns in an INI "
    "file), and it takes its default."
)
_IF_NO_HEADER = "If the file has no header, set `header: false` (file_header=0 in an INI file)."
_LINE_END = r"(?:\r\n|\n|\r)"

_MOST_TITLE_LINES = 50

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


class Cell(NamedTuple):
    """One field of a row: a column, or in CSV one element of a tuple."""

    name: str
    column: str
    kind: DataType
    is_nullable: bool

    @property
    def is_text(self) -> bool:
        """Says whether an empty field can be a value."""
        has_blank_label = self.kind.name in ENUMS and "''" in str(self.kind)
        return self.kind.name in ("String", "FixedString") or has_blank_label


@dataclass(frozen=True)
class Dialect:
    """The way in which a file separates and quotes its fields."""

    separator: str
    # CSV quotes a value, where TSV escapes its characters with backslashes.
    is_csv: bool
    # A space follows each separator.
    is_padded: bool = False

    @property
    def field(self) -> str:
        """Returns a regular expression with one group, for a field as the file spells it."""
        if not self.is_csv:
            return r"([^\t\r\n\\]*+(?:\\[\s\S][^\t\r\n\\]*+)*)"
        return rf'("[^"]*+(?:""[^"]*+)*"|(?!")[^{re.escape(self.separator)}\r\n]*+) *+'

    @property
    def gap(self) -> str:
        """Returns a regular expression for what lies between two fields."""
        return re.escape(self.separator) + " ?+" * self.is_padded

    def records(self, text: str) -> Iterator["Record"]:
        """Yields the records with a value, up to the first that is unfinished or wrongly quoted."""
        step = re.compile(f"{self.field}(?:{self.gap}|({_LINE_END}))")
        start, position, fields = 0, 0, []
        while match := step.match(text, position):
            fields.append(match[1])
            position = match.end()
            if match[2]:
                if any((record := Record(self, fields, start, position)).values):
                    yield record
                start, fields = position, []

    def unquoted(self, field: str) -> str:
        """Returns a field without its CSV quotes."""
        return field[1:-1].replace('""', '"') if self.is_csv and field[:1] == '"' else field


class Record(NamedTuple):
    """One record's fields, and its place in the text."""

    dialect: Dialect
    fields: list[str]
    start: int
    end: int

    @property
    def values(self) -> list[str]:
        """Returns the fields without quotes and surrounding spaces."""
        return [self.dialect.unquoted(field).strip() for field in self.fields]

    def __str__(self) -> str:
        return repr(self.dialect.separator.join(self.fields)[:200])


@dataclass(frozen=True)
class TextLayout:
    """What a file's first lines tell of which field holds which column."""

    dialect: Dialect
    # What the header calls each field. Empty if there is none.
    names: tuple[str, ...]
    # Each cell's place in a row.
    positions: tuple[int, ...]
    # Where the rows start in the text.
    start: int

    @property
    def width(self) -> int:
        """Returns the number of fields in a row."""
        return len(self.names or self.positions)


def cells_of(fields: Sequence[Field], *, is_csv: bool) -> list[Cell]:
    """Returns the fields that a row needs for these columns."""

    def flattened(name: str, column: str, declared: DataType) -> Iterator[Cell]:
        kind = underlying(declared)
        if kind.name == "Tuple" and is_csv:
            for number, child in enumerate(kind.children, 1):
                element = (child.field or str(number)).strip("`")
                yield from flattened(f"{name}.{element}", column, child)
        elif kind.name == "Nullable":
            yield Cell(name, column, underlying(kind.children[0]), is_nullable=True)
        else:
            yield Cell(name, column, kind, is_nullable=kind.name in ("Variant", "Dynamic"))

    return [cell for name, kind in fields for cell in flattened(name, name, parse_type(kind))]


def _normal_name(text: str) -> str:
    """Returns a column's name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", text.casefold()) or text


def _find_layout(
    head: str,
    cells: Sequence[Cell],
    *,
    is_csv: bool,
    header: bool | None,
    is_declared: bool,
    separator: str,
) -> TextLayout:
    """Finds the separator and the header, and raises unless the first row is certain.

    `is_declared` says that the settings name a format that has no header, and `separator`
    is the one that they name, if any.
    """
    dialects = [Dialect(s, is_csv) for s in (separator or ",;\t|" if is_csv else "\t")]
    dialects[:0] = [Dialect(s, is_csv, is_padded=True) for s in ",;" if is_csv and not separator]
    starts = [[*islice(dialect.records(head), _MOST_TITLE_LINES)] for dialect in dialects]
    names = {_normal_name(name) for cell in cells for name in (cell.name, cell.column)}

    def named(record: Record) -> int:
        return len(names.intersection(map(_normal_name, record.values)))

    def is_spaced(record: Record) -> bool:
        spaced = head.count(f"{record.dialect.separator} ", record.start, record.end)
        return spaced >= max(1, len(record.fields) - 1)

    candidates = [r for own in starts for r in own if not r.dialect.is_padded or is_spaced(r)]
    whole = [r for r in candidates if named(r) and not _lacking(r, cells)]
    if header is not False and whole:
        found = min(whole, key=lambda record: (record.start, -len(record.fields)))
        _refuse_rows_above(found, starts[dialects.index(found.dialect)])
        return _by_name(found, cells)
    plain = [own for own in starts if own and not own[0].dialect.is_padded]
    in_order = tuple(range(len(cells)))
    if not plain:
        return TextLayout(next(d for d in dialects if not d.is_padded), (), in_order, 0)
    first = next((own for own in plain if len(own[0].fields) == len(cells) > 1), plain[0])[0]
    closest = max(candidates, key=lambda record: (named(record), -record.start))
    if header or (header is None and _is_header(closest, first, cells, named(closest))):
        closest = closest if named(closest) else first
        raise MigrationError(
            f"The header {closest} lacks the column {_lacking(closest, cells)[0]}. Rename it "
            f"there. {IF_MISSING} {_IF_NO_HEADER}"
        )
    if header is None and not is_declared and not _has_number(first, cells):
        raise MigrationError(
            f"The first line, {first}, may be a header or a row. A header must name the columns: "
            f"{', '.join(cell.name for cell in cells)}. {_IF_NO_HEADER}"
        )
    return TextLayout(first.dialect, (), in_order, 0)


def _is_header(record: Record, first: Record, cells: Sequence[Cell], named: int) -> bool:
    """Tells whether a record that names only some columns is a header, and not a row."""
    if not named or (record.start > first.start and named == 1 and _is_row_wide(first, cells)):
        return False
    pairs = zip(record.values, cells, strict=False)
    is_in_place = any(_normal_name(value) == _normal_name(cell.name) for value, cell in pairs)
    return is_in_place or not _has_number(record, cells)


def _is_row_wide(record: Record, cells: Sequence[Cell]) -> bool:
    return len(record.fields) == len(cells) and (len(cells) == 1 or any(record.values[1:]))


def _has_number(record: Record, cells: Sequence[Cell]) -> bool:
    """Tells whether it has a NULL, or a value that only a row would have in a typed column."""
    return any(
        value == "\\N" or (value and not cell.is_text and _is_typed(value, cell.kind))
        for value, cell in zip(record.values, cells, strict=False)
    )


def _is_typed(value: str, kind: DataType) -> bool:
    is_number = kind.name in FLOAT_BITS or (stored_integer(kind) and kind.name not in ENUMS)
    return not is_number or bool(re.match(r"(?i)[-+.]*(\d|inf$|nan$|true$|false$)", value))


def _lacking(record: Record, cells: Sequence[Cell]) -> list[str]:
    found = set(map(_normal_name, record.values))
    return [c.name for c in cells if found.isdisjoint(map(_normal_name, (c.name, c.column)))]


def _refuse_rows_above(header: Record, records: Sequence[Record]) -> None:
    """Raises if a line above the header may be a row. A title is one value, or of another width."""
    for record in records:
        is_full = len(header.fields) == 1 or sum(map(bool, record.values)) > 1
        if record.start < header.start and len(record.fields) == len(header.fields) and is_full:
            raise MigrationError(
                f"The line {record}, above the header {header}, may be a title or a row. Delete "
                f"it, or move it below the header. {_IF_NO_HEADER}"
            )


def _by_name(header: Record, cells: Sequence[Cell]) -> TextLayout:
    names = []
    for value in header.values:
        # Older servers give a tuple one name, though each of its elements is a field.
        names += [cell.name for cell in cells if cell.column == value] or [value]
    positions: list[int] = []
    for cell in cells:
        exact = [n for n, name in enumerate(names) if name == cell.name]
        alike = [n for n, name in enumerate(names) if _normal_name(name) == _normal_name(cell.name)]
        if len(found := exact or alike) != 1 or found[0] in positions:
            raise MigrationError(
                f"The header {header} must name the column {cell.name} exactly once. Rename the "
                "other fields of that name."
            )
        positions += found
    return TextLayout(header.dialect, tuple(names), tuple(positions), header.end)


class TextFile:
    """One CSV or TSV file, which is checked while it is rewritten."""

    def __init__(
        self,
        stream: IO[bytes],
        file_format: str,
        fields: Sequence[Field],
        options: StagedTableOptions,
        settings: Mapping[str, str],
    ) -> None:
        """Reads the first lines. Three of the user's query `settings` describe the file."""
        family = file_format[:3].lower()
        self._null = settings.get(f"format_{family}_null_representation", _NULL)
        self._encoding, self._is_csv = options.encoding, file_format.startswith("CSV")
        codec = "utf-8" if options.encoding == "binary" else options.encoding
        self._text = io.TextIOWrapper(stream, codec, "surrogateescape", newline="")
        self._cells = cells_of(fields, is_csv=self._is_csv)
        self._is_named = options.format == file_format
        self._is_declared = self._is_named or options.header is False
        # The text in hand, and the number of its first line.
        self._block, self._line = "", 1
        self._read_more()
        self._block = self._block.removeprefix("\ufeff")
        if "\0" in self._block[:2] and options.encoding != "binary":
            raise MigrationError(f"It is not {options.encoding} text. {_SET_ENCODING}")
        skipped = int(settings.get(f"input_format_{family}_skip_first_lines", 0))
        self._advance(sum(map(len, islice(io.StringIO(self._block, newline=""), skipped))))
        has_names = options.header is None and file_format == "CSVWithNames"
        self._layout = layout = _find_layout(
            self._block,
            self._cells,
            is_csv=self._is_csv,
            header=has_names or options.header,
            is_declared=self._is_declared or bool(skipped),
            separator=settings.get("format_csv_delimiter", ""),
        )
        self._advance(layout.start)
        dialect = layout.dialect
        spaces = " \t".replace(dialect.separator, "")
        blank = f"(?:[{spaces}]*+{_LINE_END})*" * (layout.width > 1)
        row = dialect.gap.join([dialect.field] * layout.width)
        # The last group takes whatever follows the last whole row.
        self._row = re.compile(rf"{blank}{row}(?:{dialect.gap})?{_LINE_END}|([\s\S]+)")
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
            if record := next(self._layout.dialect.records(rest), None):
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
            f'a row. Delete it, or write its values as "" or {_NULL}. {_IF_NO_HEADER}'
        )

    def _refuse_second_header(self, rows: list[tuple[str, ...]], last: Sequence[str]) -> None:
        """Raises for a repeated header, in any order or letter case, as joined files have."""
        names = self._layout.names
        cased = {
            case(n) for n in filter(None, names) for case in (str, str.lower, str.upper, str.title)
        }
        if not names or {*cased, *(f'"{name}"' for name in cased)}.isdisjoint(last):
            return
        normal = sorted(map(_normal_name, names))
        for number, row in enumerate(rows):
            if sorted(map(_normal_name, row[:-1])) == normal:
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
