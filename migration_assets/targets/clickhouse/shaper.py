"""Computes columns and sets rows aside on a ClickHouse target."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from migration_assets.clickhouse.checksum import row_hash_sql
from migration_assets.clickhouse.expiry import unexpired
from migration_assets.clickhouse.node import Node, Row
from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.sql_text import key_items
from migration_assets.clickhouse.staged_files import write_probe
from migration_assets.clickhouse.transforms import SOURCE_HASH, result_type
from migration_assets.model.checksum import Checksum
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.manifest import Field, Manifest
from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import TableName
from migration_assets.model.transforms import RejectedRows, TransformedExport
from migration_assets.targets.base import PartitionLock, PendingAppend, Scratch, Transformer
from migration_assets.targets.clickhouse.conflicts import Conflicts, Spare
from migration_assets.targets.clickhouse.parcel import ClickHousePendingAppend
from migration_assets.targets.clickhouse.placement import Placement, StagedRows
from migration_assets.targets.clickhouse.rejects import Rejecter, fault_in_rows
from migration_assets.targets.clickhouse.scratch import STRICT_BATCHES, ClickHouseScratch

T = TypeVar("T")


class ClickHouseTransformer(Transformer):
    def __init__(self, entry: Node, place: Callable[[TablePlan], Placement]) -> None:
        self._entry, self._place = entry, place

    def result_type(self, name: str, sql: str, inputs: Sequence[Field], table: TableName) -> str:
        return result_type(self._entry, name, sql, inputs, table)

    def check(self, plan: TablePlan, probe_key: str) -> None:
        placement = self._place(plan)
        for node in placement.nodes:
            if any(plan.batch) and not node.knows_setting(STRICT_BATCHES):
                raise UsageError(
                    f"The {node} has no setting {STRICT_BATCHES}, so it cannot keep to batch_rows "
                    f"or batch_bytes. Remove them from {plan.name}, or upgrade it."
                )
            if plan.transforms and (plan.transforms.rejects or plan.transforms.unique_key):
                write_probe(node, placement.staging, probe_key, "probe")

    def reject(
        self, plan: TablePlan, lock: PartitionLock, transformed: TransformedExport, key: str
    ) -> RejectedRows | None:
        return Rejecter(self._place(plan), transformed).reject(_spare(lock), key)

    def checksums(
        self, plan: TablePlan, transformed: TransformedExport
    ) -> tuple[Checksum, Checksum]:
        placement, found = self._place(plan), list[Row]()
        rows = StagedRows(placement, [transformed])
        sql = f"SELECT count(), sum({SOURCE_HASH}), sum({rows.row_hash}) FROM {rows.sql}"
        node = placement.nodes[0]
        if fault := fault_in_rows(lambda: found.extend(node.rows(sql, rows.settings, heavy=True))):
            rejecter = Rejecter(placement, transformed)
            rejecter.read_export()
            raise MigrationError(
                f"A row of {transformed.table} cannot be computed. "
                f"{rejecter.blame(rejecter.rows.kept) or fault}. Correct the SQL or the row, or "
                "set `on_failed_batch: isolate`."
            )
        [(count, exported, written)] = found
        return Checksum(count, exported), Checksum(count, written)

    def landing(
        self, plan: TablePlan, export: Manifest, instant: int | None
    ) -> dict[str, Checksum]:
        placement = self._place(plan)
        rows = StagedRows(placement, [export])
        current = unexpired(plan.as_written, rows.values, instant)
        key = ", ".join(key_items(placement.table.partition_by))
        partition = f"partitionId({rows.evaluate(key)})" if key else literal(WHOLE_TABLE)
        sql = (
            f"SELECT {partition} AS _id, count(), "
            f"sum({row_hash_sql(export.scheme, current.values)}) "
            f"FROM {rows.sql} WHERE {' AND '.join(current.conditions) or 1} GROUP BY _id"
        )
        found = placement.nodes[0].rows(sql, rows.settings, heavy=True)
        return {name: Checksum(*sums) for name, *sums in found}

    def settle_conflicts(
        self,
        plan: TablePlan,
        lock: PartitionLock,
        scratch: Scratch,
        ids: Collection[str],
        prefix: str,
    ) -> dict[str, RejectedRows]:
        own = _own(scratch, ClickHouseScratch)
        return Conflicts(self._place(plan)).settle(_spare(lock), own, ids, prefix)

    def merge(self, plan: TablePlan, merged: Scratch, pending_append: PendingAppend) -> None:
        name = _own(pending_append, ClickHousePendingAppend).name
        Conflicts(self._place(plan)).merge(_own(merged, ClickHouseScratch), name)


def _spare(lock: PartitionLock) -> Spare:
    return lambda: _own(lock.another_scratch(), ClickHouseScratch)


def _own(table: object, kind: type[T]) -> T:
    if not isinstance(table, kind):
        raise TypeError(table)
    return table
