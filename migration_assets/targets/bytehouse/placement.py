"""How one table's rows are read and written on the tenant."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from migration_assets.clickhouse.checksum import Reading
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.quoting import identifier, literals
from migration_assets.clickhouse.sql_text import substitute
from migration_assets.clickhouse.staged_files import StagingSql
from migration_assets.clickhouse.topology import Shard
from migration_assets.model.manifest import Field
from migration_assets.model.partition import PartitionState, ShardPartition
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import TableName
from migration_assets.targets.bytehouse.column_types import BITMAP
from migration_assets.targets.bytehouse.definition import PLAIN
from migration_assets.targets.bytehouse.partition_values import PartitionValues
from migration_assets.targets.bytehouse.system_tables import count_partitions
from migration_assets.targets.clickhouse.placement import Placement


class ByteHousePlacement(Placement):
    wide_date_remedy = "Leave such rows out with `where`, or add a rule to `conversions`."
    links_parts = False
    # INSERT OVERWRITE silently drops rows that it does not take for the named partitions'.
    read_back_remedy = (
        "If nobody else wrote to it, give the table a `partition_by` of integers or dates."
    )

    def __init__(self, plan: TablePlan, tenant: Node, staging: StagingSql) -> None:
        super().__init__(plan, [Shard([tenant])], staging)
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

    def shard_partitions(
        self, name: TableName, ids: Collection[str] | None = None
    ) -> dict[ShardPartition, PartitionState]:
        return count_partitions(self.tenant, name, ids)

    def as_stored(self, value: str, field: Field) -> str:
        converted = super().as_stored(value, field)
        return f"arrayToBitmap({converted})" if field.name in self._members else converted

    def reading(
        self, name: TableName, fields: Sequence[Field], *, final: bool, instant: int | None
    ) -> Reading:
        """Never FINAL: a unique table shows one row a key as it is."""
        reading = super().reading(name, fields, final=False, instant=instant)
        values = {
            column: (substitute(sql, self._members), source_type, stored_type)
            for column, (sql, source_type, stored_type) in reading.values.items()
        }
        return replace(reading, table=replace(reading.table, engine=PLAIN), values=values)

    def copying(self, origin: TableName, ids: Collection[str] | None = None) -> str:
        """The end of an INSERT, from its column list on, that reads a table of the same shape."""
        columns = ", ".join(identifier(column.name) for column in self.table.stored_columns)
        chosen = "" if ids is None else f" WHERE _partition_id IN {literals(ids)}"
        return f"({columns}) SELECT {columns} FROM {identifier(*origin)}{chosen}"
