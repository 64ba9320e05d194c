"""Exports only the parts inserted since an earlier export, while that one's parts are untouched."""

from dataclasses import replace

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.system_tables import NodePartition, among
from migration_assets.model.plan import TablePlan


def watermark_of(plan: TablePlan, state: NodePartition) -> str:
    """The table, its last insert, its last change of any kind, and its rows."""
    source, partition = plan.source, state.partition
    is_simple = source.shards == 1 and not source.merges_change_rows and not partition.has_patches
    if not is_simple or not state.blocks or state.lagging:
        return ""
    return f"{source.uuid}/{state.blocks[1]}/{state.newest}/{partition.rows}"


def is_untouched(node: Node, plan: TablePlan, partition: str, mark: str) -> bool:
    """No mutation, drop or merge across the mark can be undone, so true now was true all along."""
    uuid, last_insert, newest, rows = mark.rsplit("/", 3)
    [(rows_before, newest_before, patches)] = node.rows(
        f"WITH partition_id = {literal(partition)} AND max_block_number <= {int(last_insert)} AS "
        "old "
        "SELECT sumIf(rows, old), maxIf(data_version, old), "
        "countIf(startsWith(partition_id, 'patch-') AND endsWith(partition_id, "
        f"{literal('-' + partition)})) "
        f"FROM system.parts WHERE active AND {among([plan.source.stored_in], 'table')}"
    )
    return bool(
        uuid == plan.source.uuid
        and rows_before == int(rows)
        and newest_before <= int(newest)
        and not patches
    )


def past(plan: TablePlan, mark: str) -> TablePlan:
    """The plan, narrowed to the parts whose first insert came after the mark."""
    later = f"toInt64(splitByChar('_', _part)[2]) > {int(mark.rsplit('/', 3)[1])}"
    return replace(plan, where=f"({plan.where}\n) AND {later}" if plan.where else later)
