"""Computes columns and sets rows aside on a ClickHouse target."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from migration_assets.clickhouse.checksum import digest_sql
from migration_assets.clickhouse.expiry import unexpired
from migration_assets.clickhouse.expressions import result_type
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.probe import write_probe
from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.shaped_rows import SOURCE_DIGEST
from migration_assets.clickhouse.sql_text import key_items
from migration_assets.clickhouse.transports import Row
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.fingerprint import Fingerprint
from migration_assets.model.manifest import Field, Manifest
from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.model.plan import TablePlan
from migration_assets.model.shaping import SetAside, ShapedExport
from migration_assets.model.table import TableName
from migration_assets.targets.base import Claim, Parcel, Scratch
from migration_assets.targets.clickhouse.conflicts import Conflicts, Spare
from migration_assets.targets.clickhouse.parcel import ClickHouseParcel
from migration_assets.targets.clickhouse.placement import Placement, StagedRows
from migration_assets.targets.clickhouse.rejects import Rejecter, fault_in_rows
from migration_assets.targets.clickhouse.scratch import STRICT_BATCHES, ClickHouseScratch
from migration_assets.targets.shaper import Shaper

T = TypeVar("T")


class ClickHouseShaper(Shaper):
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
            if plan.shaping and (plan.shaping.rejects or plan.shaping.unique_key):
                write_probe(node, placement.staging, probe_key, "probe")

    def reject(
        self, plan: TablePlan, claim: Claim, shaped: ShapedExport, key: str
    ) -> SetAside | None:
        return Rejecter(self._place(plan), shaped).reject(_spare(claim), key)

    def fingerprints(
        self, plan: TablePlan, shaped: ShapedExport
    ) -> tuple[Fingerprint, Fingerprint]:
        placement, found = self._place(plan), list[Row]()
        rows = StagedRows(placement, [shaped])
        sql = f"SELECT count(), sum({SOURCE_DIGEST}), sum({rows.digest}) FROM {rows.sql}"
        node = placement.nodes[0]
        if fault := fault_in_rows(lambda: found.extend(node.rows(sql, rows.settings, heavy=True))):
            rejecter = Rejecter(placement, shaped)
            rejecter.read_export()
            raise MigrationError(
                f"A row of {shaped.table} cannot be computed. "
                f"{rejecter.blame(rejecter.rows.kept) or fault}. Correct the SQL or the row, or "
                "set `on_failed_batch: isolate`."
            )
        [(count, exported, written)] = found
        return Fingerprint(count, exported), Fingerprint(count, written)

    def landing(
        self, plan: TablePlan, export: Manifest, instant: int | None
    ) -> dict[str, Fingerprint]:
        placement = self._place(plan)
        rows = StagedRows(placement, [export])
        current = unexpired(plan.as_written, rows.values, instant)
        key = ", ".join(key_items(placement.table.partition_by))
        partition = f"partitionId({rows.evaluate(key)})" if key else literal(WHOLE_TABLE)
        sql = (
            f"SELECT {partition} AS _id, count(), sum({digest_sql(export.digest, current.values)}) "
            f"FROM {rows.sql} WHERE {' AND '.join(current.conditions) or 1} GROUP BY _id"
        )
        found = placement.nodes[0].rows(sql, rows.settings, heavy=True)
        return {name: Fingerprint(*sums) for name, *sums in found}

    def settle_conflicts(
        self, plan: TablePlan, claim: Claim, scratch: Scratch, ids: Collection[str], prefix: str
    ) -> dict[str, SetAside]:
        own = _own(scratch, ClickHouseScratch)
        return Conflicts(self._place(plan)).settle(_spare(claim), own, ids, prefix)

    def merge(self, plan: TablePlan, merged: Scratch, parcel: Parcel) -> None:
        name = _own(parcel, ClickHouseParcel).name
        Conflicts(self._place(plan)).merge(_own(merged, ClickHouseScratch), name)


def _spare(claim: Claim) -> Spare:
    return lambda: _own(claim.another_scratch(), ClickHouseScratch)


def _own(table: object, kind: type[T]) -> T:
    if not isinstance(table, kind):
        raise TypeError(table)
    return table
