"""Works out from a CSV or TSV file's first lines which of its fields holds which column."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from migration_assets.clickhouse.types import DataType, parse_type
from migration_assets.clickhouse.types.parser import ENUMS, FLOAT_BITS, stored_integer, underlying
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Field

IF_MISSING = (
    "If the files lack a column on purpose, list it in exclude_columns (missing_columns in an INI "
    "file), and it takes its default."
)
IF_NO_HEADER = "If the file has no header, set `header: false` (file_header=0 in an INI file)."
LINE_END = r"(?:\r\n|\n|\r)"

_MOST_TITLE_LINES = 50


class Cell(NamedTuple):
    """One field of a row: a column, or in CSV one element of a tuple."""

    name: str
    column: str
    kind: DataType
    is_nullable: bool

    @property
    def is_text(self) -> bool:
        """Whether an empty field can be a value."""
        has_blank_label = self.kind.name in ENUMS and "''" in str(self.kind)
        return self.kind.name in ("String", "FixedString") or has_blank_label


@dataclass(frozen=True)
class Dialect:
    separator: str
    # CSV quotes a value, where TSV escapes its characters with backslashes.
    is_csv: bool
    # A space follows each separator.
    is_padded: bool = False

    @property
    def field(self) -> str:
        """A regular expression with one group, for a field as the file spells it."""
        if not self.is_csv:
            return r"([^\t\r\n\\]*+(?:\\[\s\S][^\t\r\n\\]*+)*)"
        return rf'("[^"]*+(?:""[^"]*+)*"|(?!")[^{re.escape(self.separator)}\r\n]*+) *+'

    @property
    def gap(self) -> str:
        return re.escape(self.separator) + " ?+" * self.is_padded

    def records(self, text: str) -> Iterator["Record"]:
        """Yields the records up to the first that is unfinished or wrongly quoted."""
        step = re.compile(f"{self.field}(?:{self.gap}|({LINE_END}))")
        start, position, fields = 0, 0, []
        while match := step.match(text, position):
            fields.append(match[1])
            position = match.end()
            if match[2]:
                yield Record(self, fields, start, position)
                start, fields = position, []

    def unquoted(self, field: str) -> str:
        return field[1:-1].replace('""', '"') if self.is_csv and field[:1] == '"' else field


class Record(NamedTuple):
    dialect: Dialect
    fields: list[str]
    start: int
    end: int

    @property
    def values(self) -> list[str]:
        return [self.dialect.unquoted(field).strip() for field in self.fields]

    def __str__(self) -> str:
        return repr(self.dialect.separator.join(self.fields)[:200])


@dataclass(frozen=True)
class TextLayout:
    dialect: Dialect
    # What the header calls each field. Empty if there is none.
    names: tuple[str, ...]
    # Each cell's place in a row.
    positions: tuple[int, ...]
    # Where the rows start in the text.
    start: int

    @property
    def width(self) -> int:
        return len(self.names or self.positions)


def cells_of(fields: Sequence[Field], *, is_csv: bool) -> list[Cell]:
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


def normal_name(text: str) -> str:
    """Returns a column's name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", text.casefold()) or text


def find_layout(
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
    starts = [
        [*islice((r for r in dialect.records(head) if any(r.values)), _MOST_TITLE_LINES)]
        for dialect in dialects
    ]
    names = {normal_name(name) for cell in cells for name in (cell.name, cell.column)}

    def named(record: Record) -> int:
        return len(names.intersection(map(normal_name, record.values)))

    def is_spaced(record: Record) -> bool:
        return head.count(f"{record.dialect.separator} ", record.start, record.end) >= max(
            1, len(record.fields) - 1
        )

    candidates = [r for own in starts for r in own if not r.dialect.is_padded or is_spaced(r)]
    whole = [r for r in candidates if named(r) and not _lacking(r, cells)]
    if header is not False and whole:
        found = min(whole, key=lambda record: (record.start, -len(record.fields)))
        _refuse_rows_above(found, starts[dialects.index(found.dialect)])
        return _by_name(found, cells)
    plain = [own for own in starts if own and not own[0].dialect.is_padded]
    if not plain:
        return TextLayout(
            next(d for d in dialects if not d.is_padded), (), (*range(len(cells)),), 0
        )
    first = next((own for own in plain if len(own[0].fields) == len(cells) > 1), plain[0])[0]
    closest = max(candidates, key=lambda record: (named(record), -record.start))
    if header or (header is None and _is_header(closest, first, cells, named(closest))):
        closest = closest if named(closest) else first
        raise MigrationError(
            f"The header {closest} lacks the column {_lacking(closest, cells)[0]}. Rename it "
            f"there. {IF_MISSING} {IF_NO_HEADER}"
        )
    if header is None and not is_declared and not _has_number(first, cells):
        raise MigrationError(
            f"The first line, {first}, may be a header or a row. A header must name the columns: "
            f"{', '.join(cell.name for cell in cells)}. {IF_NO_HEADER}"
        )
    return TextLayout(first.dialect, (), (*range(len(cells)),), 0)


def _is_header(record: Record, first: Record, cells: Sequence[Cell], named: int) -> bool:
    """Tells whether a record that names only some columns is a header, and not a row."""
    if not named or (record.start > first.start and named == 1 and _is_row_wide(first, cells)):
        return False
    pairs = zip(record.values, cells, strict=False)
    is_in_place = any(normal_name(value) == normal_name(cell.name) for value, cell in pairs)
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
    found = set(map(normal_name, record.values))
    return [c.name for c in cells if found.isdisjoint(map(normal_name, (c.name, c.column)))]


def _refuse_rows_above(header: Record, records: Sequence[Record]) -> None:
    """A title is one value, or has another width than the rows."""
    for record in records:
        is_full = len(header.fields) == 1 or sum(map(bool, record.values)) > 1
        if record.start < header.start and len(record.fields) == len(header.fields) and is_full:
            raise MigrationError(
                f"The line {record}, above the header {header}, may be a title or a row. Delete "
                f"it, or move it below the header. {IF_NO_HEADER}"
            )


def _by_name(header: Record, cells: Sequence[Cell]) -> TextLayout:
    names = []
    for value in header.values:
        # Older servers give a tuple one name, though each of its elements is a field.
        names += [cell.name for cell in cells if cell.column == value] or [value]
    positions: list[int] = []
    for cell in cells:
        exact = [n for n, name in enumerate(names) if name == cell.name]
        alike = [n for n, name in enumerate(names) if normal_name(name) == normal_name(cell.name)]
        if len(found := exact or alike) != 1 or found[0] in positions:
            raise MigrationError(
                f"The header {header} must name the column {cell.name} exactly once. Rename the "
                "other fields of that name."
            )
        positions += found
    return TextLayout(header.dialect, tuple(names), tuple(positions), header.end)
