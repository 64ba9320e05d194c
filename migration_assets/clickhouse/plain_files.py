"""Files with the columns' own names and types, as the vendor's scripts write and read them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from migration_assets.clickhouse.checksum import row_hash_sql, unexpired
from migration_assets.clickhouse.node import Node, QuerySettings
from migration_assets.clickhouse.row_hashes.schemes import Value
from migration_assets.clickhouse.sql.quoting import identifier, literal
from migration_assets.clickhouse.staged_files import FORMATS, FileFormat, FileLayout, StagingSql
from migration_assets.clickhouse.types import DataType, WireColumn, format_settings, parse_type
from migration_assets.clickhouse.types.changes import (
    conversion_error,
    convert,
    pin_time_zone,
    same_type,
    throw_if,
)
from migration_assets.clickhouse.types.parser import (
    INTEGER_BITS,
    cast,
    element_name,
    non_null,
    scale,
    stored_integer,
    underlying,
)
from migration_assets.model.checksum import Checksum
from migration_assets.model.manifest import TYPED_FORMATS, Field, PlainFiles, Route
from migration_assets.model.plan import Conversion, TablePlan

_BITMAP = re.compile(r"AggregateFunction\((?:\d+, )?groupBitmap, (U?Int\d+)\)")
_SCALARS = ("String", "FixedString", "Float32", "Float64", "Bool", "UUID", "IPv6")
_CONTAINERS = ("Array", "Nullable", "Map", "Tuple")
# What is written in place of a type. A time as a number reads the same in every zone.
_WRITTEN_AS = {
    "Parquet": {"UUID": "String", "AggregateFunction": "String"},
    "JSONEachRow": {"DateTime": "UInt32", "AggregateFunction": "String"},
}
# ByteHouse's Parquet reader leaves these as bytes. A UUID is text or 16 bytes, by its writer.
_FROM_PARQUET = {
    "UUID": WireColumn(
        "String",
        decode="toUUID(if(length($value) = 36, $value, "
        "UUIDNumToString(toFixedString(if(length($value) = 36, '', $value), 16))))",
    ),
    "IPv6": WireColumn("FixedString(16)", decode="toIPv6(IPv6NumToString($value))"),
}
_SETTINGS: QuerySettings = {
    "input_format_orc_allow_missing_columns": 0,
    "input_format_csv_detect_header": 0,
    "input_format_tsv_detect_header": 0,
    "input_format_csv_trim_whitespaces": 0,
    "date_time_input_format": "best_effort",
    "date_time_overflow_behavior": "throw",
    "precise_float_parsing": 1,
}
# A user's settings describe the user's file, and not our copy of it.
_REWRITTEN: QuerySettings = {
    "format_csv_delimiter": ",",
    "format_csv_allow_double_quotes": 1,
    "format_csv_allow_single_quotes": 0,
    **{f"format_{name}_null_representation": "\\N" for name in ("csv", "tsv")},
    **{f"input_format_{name}_skip_first_lines": 0 for name in ("csv", "tsv")},
    **{f"input_format_{name}_skip_trailing_empty_lines": 0 for name in ("csv", "tsv")},
    "input_format_tsv_empty_as_default": 0,
}


def exported_as(plan: TablePlan) -> PlainFiles:
    """Describes the plain files that an export under this plan writes."""
    default = FORMATS[plan.row_route]
    chosen = plan.shape.compression if plan.shape else None
    return PlainFiles(format=default.name, compression=chosen or default.compression)


class PlainLayout(FileLayout):
    """The layout of plain files. `structure` is for writing: reading takes any writer's types."""

    def __init__(
        self, files: PlainFiles, fields: Sequence[Field], rules: Sequence[Conversion]
    ) -> None:
        self._files, self._rules = files, rules
        super().__init__(Route.PARQUET, fields, rules)
        self.format = FileFormat(files.format, files.extension, files.compression)
        self.names = [identifier(field.name) for field in fields]

    @property
    def settings(self) -> QuerySettings:
        alike = self.format.name if self.format.name in _WRITTEN_AS else "Parquet"
        own = _REWRITTEN if self._files.is_rewritten else {}
        return {**format_settings(alike), **_SETTINGS, **own, "output_format_compression_level": 1}

    @property
    def values(self) -> dict[str, Value]:
        return {f.name: (identifier(f.name), f.type, f.type) for f in self.fields}

    def rows_sql(self, staging: StagingSql, keys: Sequence[str]) -> str:
        files, constants = self._files, dict(self._files.constants)
        columns, values = [], []
        for field, name in zip(self.fields, self.names, strict=True):
            if field.name in constants:
                value = _constant(constants[field.name], self._in_files_zone(field))
            else:
                wire = self._reading(field)
                columns.append(f"{name} {wire.wire_type}")
                value = wire.decode.replace("$value", name)
            value = f"arraySort(arrayDistinct({value}))" if field.name in files.sets else value
            values.append(f"CAST({value}, {literal(field.type)}) AS {name}")
        source = staging.files(keys, self.format, ", ".join(columns))
        rows = f"(SELECT {', '.join(values)} FROM {source})"
        if files.key:
            key = ", ".join(files.key)
            # IN never matches a NULL, except within an inner tuple.
            newest = f"SELECT tuple({key}), max({files.version}) FROM {rows} GROUP BY {key}"
            chosen = f" WHERE (tuple({key}), {files.version}) IN ({newest})" * bool(files.version)
            rows = f"(SELECT DISTINCT * FROM {rows}{chosen})"
        return f"(SELECT * FROM {rows} WHERE ({files.where}\n))" if files.where else rows

    def _wire_column(self, field: Field, route: Route, rules: Sequence[Conversion]) -> WireColumn:
        if self._has_rule(field):
            return super()._wire_column(field, route, rules)
        if bitmap := _BITMAP.fullmatch(field.type):
            return WireColumn(f"Array({bitmap[1]})", "bitmapToArray($value)", "bitmapBuild($value)")
        kind = _replaced(parse_type(field.type), _WRITTEN_AS.get(self._files.format, {}))
        return WireColumn(str(kind), cast("$value", kind))

    def _has_rule(self, field: Field) -> bool:
        return any(rule.decode and same_type(rule.type, field.type) for rule in self._rules)

    def _reading(self, field: Field) -> WireColumn:
        if self._has_rule(field) or _BITMAP.fullmatch(field.type):
            return self._wire_column(field, Route.PARQUET, self._rules)
        kind = parse_type(self._in_files_zone(field))
        return self._decoding(_replaced(kind, {"AggregateFunction": "String"}), 0)

    def _in_files_zone(self, field: Field) -> str:
        """Returns the field's type, with the zone in which the files' times are written."""
        zone = self._files.time_zone
        return pin_time_zone(field.type, zone) if zone else field.type

    def _decoding(self, kind: DataType, depth: int) -> WireColumn:
        if kind.name == "Array":
            inner, element = self._decoding(kind.children[0], depth + 1), element_name(depth)
            each = inner.decode.replace("$value", element)
            decode = "$value" if each == element else f"arrayMap({element} -> {each}, $value)"
            return WireColumn(f"Array({inner.wire_type})", decode=decode)
        if kind.name in ("Map", "Tuple") and self._files.is_foreign:
            return _narrowing(str(self._widened(kind)), kind)
        is_nullable = kind.name == "Nullable"
        inner = self._scalar(kind.children[0] if is_nullable else kind)
        blank = f"ifNull($value, defaultValueOfTypeName({literal(inner.wire_type)}))"
        wire_type, present = f"Nullable({inner.wire_type})", inner.decode.replace("$value", blank)
        if is_nullable:
            kept = "$value" if present == blank else f"if(isNull($value), NULL, {present})"
            return WireColumn(wire_type, decode=kept)
        if self._files.is_foreign and self._shows_null(kind):
            return WireColumn(wire_type, decode=_unless("isNull($value)", present, kind))
        return inner

    def _shows_null(self, kind: DataType) -> bool:
        """Readers turn a NULL into zero. In a user's own CSV, an empty string reads as one."""
        is_scalar = kind.name in _SCALARS or stored_integer(kind)
        is_users_csv = self._files.format.startswith("CSV") and not self._files.is_rewritten
        return bool(is_scalar) and not is_users_csv

    def _widened(self, kind: DataType, *, is_bare: bool = False) -> DataType:
        """Like `kind`, with room at every depth for the values that it would alter."""
        if kind.name in _CONTAINERS:
            children = [self._widened(c, is_bare=kind.name == "Nullable") for c in kind.children]
            if kind.name == "Map":
                # ByteHouse takes no Nullable, Date32 or DateTime64 as a key.
                is_integer = (key := kind.children[0]).name in INTEGER_BITS
                children[0] = self._widened(key, is_bare=True) if is_integer else key
            return replace(kind, arguments=tuple(children))
        leaf = self._wider(kind) or str(replace(kind, field=None))
        leaf = f"Nullable({leaf})" if self._shows_null(kind) and not is_bare else leaf
        return replace(parse_type(leaf), field=kind.field)

    def _scalar(self, kind: DataType) -> WireColumn:
        if self._files.is_foreign and (wider := self._wider(kind)):
            return _narrowing(wider, kind)
        special = _FROM_PARQUET if self._files.format == "Parquet" else {}
        return special.get(kind.name, WireColumn(str(kind)))

    def _wider(self, kind: DataType) -> str:
        if (bits := INTEGER_BITS.get(kind.name, 128)) <= 64:
            return "Int64" if bits < 64 else "Int128"
        if kind.name == "Decimal" and int(kind.parameters[0]) <= 38:
            return "Decimal(76, 38)"
        if kind.name.startswith("DateTime") and scale(kind) < 6:
            zone = kind.parameters[kind.name == "DateTime64" :]
            return str(DataType("DateTime64", ("6", *zone))) if self._is_typed else ""
        # As text, a Float32 has just the digits that round to it.
        return {"Date": "Date32", "Float32": "Float64" * self._is_typed}.get(kind.name, "")

    @property
    def _is_typed(self) -> bool:
        return self._files.format in TYPED_FORMATS


def checksum_of(
    node: Node,
    plan: TablePlan,
    rows: str,
    values: dict[str, Value],
    settings: QuerySettings,
    instant: int | None = None,
) -> Checksum:
    """Computes the checksum of a subquery or table function, less rows expired by `instant`."""
    current = unexpired(plan, values, instant)
    sql = (
        f"SELECT count(), sum({row_hash_sql(plan.scheme, current.values)}) FROM {rows} "
        f"WHERE {' AND '.join(current.conditions) or 1}"
    )
    return Checksum(*node.rows(sql, {**plan.query_settings, **settings}, heavy=True)[0])


def _narrowing(wider: str, kind: DataType) -> WireColumn:
    """Reads a wider type and checks it, since readers wrap or round what does not fit."""
    test, narrowed = (make("$value", wider, str(kind)) for make in (conversion_error, convert))
    return WireColumn(wider, decode=_unless(test, narrowed, kind))


def _unless(test: str, value: str, kind: DataType) -> str:
    return throw_if(test, f"A value in the files does not fit {kind}", value)


def _constant(text: str | None, data_type: str) -> str:
    if text is None:
        return "NULL"
    # A cast to a Nullable type would turn text that does not parse into NULL.
    kind = non_null(parse_type(data_type))
    function = "accurateCast" if kind.name in INTEGER_BITS else "CAST"
    return f"{function}({literal(text)}, {literal(str(kind))})"


def _replaced(declared: DataType, leaves: Mapping[str, str]) -> DataType:
    kind = replace(underlying(declared), field=declared.field)
    if kind.name in leaves:
        return DataType(leaves[kind.name], field=kind.field)
    if kind.name not in _CONTAINERS:
        return kind
    return kind.map_children(lambda child: _replaced(child, leaves))
