"""Finds what Parquet, ORC and JSON files say of their columns, and which rows they mark deleted."""

import io
import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import orc, parquet

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.plain_files import PlainLayout
from migration_assets.clickhouse.sql.quoting import identifier
from migration_assets.clickhouse.staged_files import StagingSql
from migration_assets.clickhouse.types import DataType, parse_type
from migration_assets.clickhouse.types.parser import FLOAT_BITS, INTEGER_BITS, scale, underlying
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Field, PlainFiles
from migration_assets.model.table import TableName
from migration_assets.sources.arrow import count_null_collections

_TIME_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.string_view())

_HEAD, _BLOCK, _LONGEST_ROW = 2**16, 2**22, 2**28
_SCALAR = r'"((?:[^"\\]|\\.)*)"|(-?\d[\w.+-]*|true|false)'

# The usual names of the columns by which ClickHouse's engines delete, and the value that does.
MARKERS = {"sign": "-1", "Sign": "-1", "_sign": "-1", "is_deleted": "1", "_is_deleted": "1"}
_OPTIONAL = {f"input_format_{name}_allow_missing_columns": 1 for name in ("parquet", "orc")}


class ColumnarFile:
    """A Parquet or ORC file. Beyond its footer, only collections that may be NULL are read."""

    def __init__(self, stream: IO[bytes], file_format: str, fields: Sequence[Field]) -> None:
        self._is_orc = file_format == "ORC"
        self._file = orc.ORCFile(stream) if self._is_orc else parquet.ParquetFile(stream)
        self._schema = self._file.schema if self._is_orc else self._file.schema_arrow
        self._fields = [field for field in fields if field.name in self._schema.names]

    def flag_columns(self) -> list[str]:
        """Returns the columns with a type that could mark a row as deleted."""
        return [f.name for f in self._schema if f.type in (pa.int8(), pa.uint8(), pa.bool_())]

    def doubtful_columns(self) -> dict[str, bool]:
        """Returns the columns whose values a server may alter, and whether each holds text."""
        found = {}
        for name, kind in self._fields:
            if doubtful := [*_doubtful_types(self._schema.field(name).type, parse_type(kind))]:
                found[name] = all(stored in _TEXT for stored in doubtful)
        return found

    def local_time_columns(self) -> list[str]:
        """Returns the columns that Parquet says hold times on a clock in an unnamed zone."""
        paths = [
            f"{leaf.path}."
            for leaf in (() if self._is_orc else self._file.schema)
            if json.loads(leaf.logical_type.to_json()).get("isAdjustedToUTC") is False
        ]
        return [name for name, _ in self._fields if any(p.startswith(f"{name}.") for p in paths)]

    def null_collections(self) -> Counter[str]:
        """Counts the NULL arrays, maps and structs in each column."""
        names = [name for name, _ in self._fields if _may_be_null(self._schema.field(name))]
        found = Counter[str]()
        for batch in self._batches(names) if names else ():
            found += {name: count_null_collections(batch[name]) for name in names}
        return found

    def _batches(self, names: list[str]) -> Iterator[Any]:
        if self._is_orc:
            yield from (self._file.read_stripe(n, names) for n in range(self._file.nstripes))
        else:
            yield from self._file.iter_batches(columns=names, use_threads=False)


def _children(kind: Any) -> list[Any]:
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(n) for n in range(kind.num_fields)]


def _may_be_null(field: Any) -> bool:
    is_nested = pa.types.is_nested(field.type)
    return bool(is_nested and (field.nullable or any(map(_may_be_null, _children(field.type)))))


def _doubtful_types(stored: Any, declared: DataType, *, is_key: bool = False) -> Iterator[Any]:
    """Yields the types of single values in the file that the load does not vouch for."""
    wanted = underlying(declared)
    if wanted.name == "Nullable":
        yield from _doubtful_types(stored, wanted.children[0])
    elif pa.types.is_dictionary(stored):
        yield from _doubtful_types(stored.value_type, wanted, is_key=is_key)
    elif pa.types.is_nested(stored) and wanted.name in ("Array", "Map", "Tuple"):
        children = _children(stored)
        by_name = {child.name: child for child in children}
        for n, (child, inner) in enumerate(zip(children, wanted.children, strict=False)):
            own = by_name.get((inner.field or "").strip("`"), child).type
            yield from _doubtful_types(own, inner, is_key=(wanted.name, n) == ("Map", 0))
    elif not _is_safe(stored, wanted) or (is_key and _may_narrow(stored, wanted)):
        yield stored


def _may_narrow(stored: Any, wanted: DataType) -> bool:
    """Says whether a map's key may lose digits. The load reads all but integers in its own type."""
    if wanted.name == "Float32":
        return bool(stored == pa.float64())
    return wanted.name.startswith("Date")


def _is_safe(stored: Any, wanted: DataType) -> bool:
    """Tells whether the load converts every such value exactly, or else refuses it."""
    is_a = pa.types
    if wanted.name in INTEGER_BITS:
        if INTEGER_BITS[wanted.name] > 64:
            return bool(is_a.is_fixed_size_binary(stored) or is_a.is_unsigned_integer(stored))
        wraps = is_a.is_uint64(stored) and INTEGER_BITS[wanted.name] < 64
        return bool(is_a.is_integer(stored) or is_a.is_boolean(stored)) and not wraps
    if wanted.name == "Decimal":
        digits = int(wanted.parameters[0]) - scale(wanted)
        is_decimal = is_a.is_decimal(stored) and stored.scale <= scale(wanted)
        return bool(is_decimal and stored.precision - stored.scale <= digits)
    if wanted.name in ("Date", "Date32"):
        return bool(is_a.is_date32(stored) or is_a.is_uint16(stored))
    if wanted.name in ("DateTime", "DateTime64"):
        is_time = is_a.is_timestamp(stored) and _TIME_DIGITS[stored.unit] <= max(6, scale(wanted))
        return bool(is_time or is_a.is_uint32(stored) or is_a.is_date32(stored))
    if wanted.name in FLOAT_BITS:
        return bool(is_a.is_floating(stored))
    return wanted.name != "Bool" or bool(is_a.is_boolean(stored))


def first_json_row(stream: IO[bytes]) -> dict[str, Any] | None:
    """Parses the first row of a JSONEachRow file. Returns None if it has no rows."""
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


def read_flags(
    node: Node, kind: PlainFiles, staging: StagingSql, keys: Sequence[str], names: Sequence[str]
) -> dict[str, set[str]]:
    """Returns a few of the values in each of these columns, which the files need not have."""
    layout = PlainLayout(kind, (), ())
    structure = ", ".join(f"{identifier(name)} Nullable(Int64)" for name in names)
    values = ", ".join(f"groupUniqArray(4)({identifier(name)})" for name in names)
    sql = f"SELECT {values} FROM {staging.files(keys, layout.format, structure)}"
    settings = {**layout.settings, **_OPTIONAL, "input_format_json_read_bools_as_numbers": 1}
    [found] = node.rows(sql, settings, heavy=True)
    return {name: set(map(str, own)) for name, own in zip(names, found, strict=True)}


def refuse_deleted_rows(target: TableName, flags: Mapping[str, Collection[str]]) -> None:
    """Raises if a column that a unique table lacks may mark rows as deleted, whatever its name."""
    for name, values in flags.items():
        is_flag = {*values} in ({"-1"}, {"-1", "1"}, {"0", "1"})
        if MARKERS[name] in values if name in MARKERS else is_flag:
            raise MigrationError(
                f"The files may hold rows marked as deleted by {name}, a column that {target} "
                "lacks. Run the export's file with this tool, which leaves such rows out, or add "
                "the column. If it deletes nothing, list it in exclude_columns (missing_columns "
                "in an INI file)."
            )
