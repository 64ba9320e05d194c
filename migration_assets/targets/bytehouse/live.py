"""How one table's rows are read and written on the tenant."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from migration_assets.clickhouse.checksum import Reading
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.sql.quoting import identifier, literals
from migration_assets.clickhouse.sql.text import key_items, substitute
from migration_assets.clickhouse.staged_files import StagingSql
from migration_assets.clickhouse.types import DataType, parse_type
from migration_assets.clickhouse.types.parser import INTEGER_BITS, non_null
from migration_assets.model.manifest import Field
from migration_assets.model.partition import States
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import Table, TableName
from migration_assets.targets.bytehouse.column_types import BITMAP
from migration_assets.targets.bytehouse.definition import PLAIN
from migration_assets.targets.bytehouse.system_tables import count_partitions
from migration_assets.targets.bytehouse.tenant import type_of
from migration_assets.targets.clickhouse_family.placement import Placement, column_list
from migration_assets.targets.clickhouse_family.scratch import LOAD_SETTINGS

# Text that reads back as the same value. A time's own would be ambiguous when clocks go back.
_TEXT = {"DateTime": "toString(toUInt32({}))", "Bool": "toString(toUInt8({}))"}
_UNQUOTED = {*_TEXT, "Tuple", "Array", *(n for n, bits in INTEGER_BITS.items() if bits <= 64)}


class PartitionValues:
    """The values of a table's partitions, since INSERT OVERWRITE is not known to take their ids."""

    def __init__(self, tenant: Node, table: Table) -> None:
        self._tenant, self._items = tenant, key_items(table.partition_by)
        types = (type_of(tenant, item, table.columns) for item in self._items)
        self._types = [non_null(parse_type(kind)) for kind in types]

    def read(self, name: TableName, ids: Collection[str]) -> dict[str, str]:
        """Returns SQL for the value of each of these partitions that has rows in this table."""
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


class ByteHousePlacement(Placement):
    """A table on the tenant, which has one shard and takes rows only by copying them."""

    wide_date_remedy = "Leave such rows out with `where`, or add a rule to `conversions`."
    # INSERT OVERWRITE silently drops rows that it does not take for the named partitions'.
    read_back_remedy = (
        "If nobody else wrote to it, give the table a `partition_by` of integers or dates."
    )

    def __init__(self, plan: TablePlan, tenant: Node, staging: StagingSql) -> None:
        super().__init__(plan, [tenant], staging)
        self.tenant = tenant
        # ByteHouse gives up on a table's lock after seconds, so our own writes queue here.
        self.writing = threading.Lock()
        self._members = {
            column.name: f"arraySort(bitmapToArray({identifier(column.name)}))"
            for column in self.table.columns
            if column.declared_type == BITMAP
        }

    @cached_property
    def partition_values(self) -> PartitionValues:
        return PartitionValues(self.tenant, self.table)

    def shard_partitions(self, name: TableName, ids: Collection[str] | None = None) -> States:
        return count_partitions(self.tenant, name, ids)

    def as_stored(self, value: str, field: Field) -> str:
        converted = super().as_stored(value, field)
        return f"arrayToBitmap({converted})" if field.name in self._members else converted

    def reading(
        self, name: TableName, fields: Sequence[Field], *, final: bool, instant: int | None = None
    ) -> Reading:
        """Reads without FINAL, since a unique table shows one row a key as it is."""
        reading = super().reading(name, fields, final=False, instant=instant)
        values = {
            column: (substitute(sql, self._members), source_type, stored_type)
            for column, (sql, source_type, stored_type) in reading.values.items()
        }
        return replace(reading, table=replace(reading.table, engine=PLAIN), values=values)

    def copy(
        self, insert: str, origin: TableName, ids: Collection[str], token: str, guard: str = ""
    ) -> None:
        """Runs `insert` on the rows of these partitions, under the id `token` and any guard."""
        columns = column_list(self.stored_columns)
        sql = (
            f"{insert} ({columns}) SELECT {columns} FROM {identifier(*origin)} "
            f"WHERE _partition_id IN {literals(ids)}{guard and f' AND {guard}'}"
        )
        settings = {**self.plan.query_settings, **LOAD_SETTINGS}
        self.tenant.execute(sql, settings, heavy=True, displacing=token)


def _literal(digits: str, kind: DataType) -> str:
    if digits == "NULL":
        return digits
    text = bytes.fromhex(digits)
    if kind.name in _UNQUOTED:
        return text.decode()
    # Byte by byte, since a key need not be UTF-8.
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02X}" for b in text)
    return f"'{''.join(escaped)}'"
