"""Partitions by value, since INSERT OVERWRITE is not known to take their ids."""

from collections.abc import Collection, Sequence

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.quoting import identifier, literals
from migration_assets.clickhouse.sql_text import key_items
from migration_assets.clickhouse.types import DataType, parse_type
from migration_assets.clickhouse.types.parser import INTEGER_BITS, underlying
from migration_assets.model.table import Table, TableName
from migration_assets.targets.bytehouse.expressions import type_of

# Text that reads back as the same value. A time's own would be ambiguous when clocks go back.
_TEXT = {"DateTime": "toString(toUInt32({}))", "Bool": "toString(toUInt8({}))"}
_UNQUOTED = {*_TEXT, "Tuple", "Array", *(n for n, bits in INTEGER_BITS.items() if bits <= 64)}


class PartitionValues:
    def __init__(self, tenant: Node, table: Table) -> None:
        self._tenant, self._items = tenant, key_items(table.partition_by)
        self._types = [_present(type_of(tenant, item, table.columns)) for item in self._items]

    def read(self, name: TableName, ids: Collection[str]) -> dict[str, str]:
        """SQL for those of the partitions that have rows in this table."""
        if not ids:
            return {}
        texts = (
            f"any(ifNull(hex({_TEXT.get(kind.name, 'toString({})').format(item)}), 'NULL'))"
            for item, kind in zip(self._items, self._types, strict=True)
        )
        rows = self._tenant.rows(
            f"SELECT _partition_id, {', '.join(texts)} FROM {identifier(*name)} "
            f"WHERE _partition_id IN {literals(ids)} GROUP BY _partition_id",
            heavy=True,
        )
        return {key: self._value(fields) for key, *fields in rows}

    def _value(self, fields: Sequence[str]) -> str:
        values = list(map(_literal, fields, self._types))
        return values[0] if len(values) == 1 else f"({', '.join(values)})"


def _present(data_type: str) -> DataType:
    kind = underlying(parse_type(data_type))
    return underlying(kind.children[0]) if kind.name == "Nullable" else kind


def _literal(digits: str, kind: DataType) -> str:
    if digits == "NULL":
        return digits
    text = bytes.fromhex(digits)
    if kind.name in _UNQUOTED:
        return text.decode()
    # Byte by byte, since a key need not be UTF-8.
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02X}" for b in text)
    return f"'{''.join(escaped)}'"
