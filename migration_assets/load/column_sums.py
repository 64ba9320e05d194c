"""Compares the sums of the columns that the user chose."""

from collections.abc import Collection, Mapping, Sequence

from migration_assets.clickhouse.checksum import summable
from migration_assets.model.checksum import ColumnSum
from migration_assets.model.errors import UsageError
from migration_assets.model.outcome import Notice
from migration_assets.model.plan import Mode, TablePlan, ttl_instant
from migration_assets.model.table import TableName
from migration_assets.sources.base import Source
from migration_assets.targets.base import LiveTable


def summed_columns(plan: TablePlan, names: Collection[str]) -> list[str]:
    """From their names on the source to those on the target."""
    if names and plan.mode is Mode.APPEND:
        raise UsageError(f"sum_columns: other rows share {plan.target.name} under `mode: append`.")
    copied = {column.source_name: column for column in plan.columns}
    for name in names:
        if name not in copied:
            raise UsageError(f"sum_columns: {plan.name} copies no column {name}.")
        summable(name, copied[name].type)
    return [copied[name].target_name for name in names]


def compare_sums(
    source: Source,
    live: LiveTable,
    plans: Sequence[TablePlan],
    ids: Mapping[TableName, Collection[str]],
    columns: Sequence[str],
) -> list[Notice]:
    """Over these source partitions, and the target partitions that they feed."""
    instant = ttl_instant(plans)
    fed = {key for keys in ids.values() for key in keys}
    if not all(plan.aligned for plan in plans):
        fed = {shard_partition.partition for shard_partition in live.shard_partitions()}
    notices = []
    for column in columns:
        shard_checksums = (
            source.column_sum(p, ids[p.name], column, instant=instant) for p in plans
        )
        expected, found = (
            sum(shard_checksums, ColumnSum()),
            live.column_sum(fed, column, instant=instant),
        )
        agrees = expected.agrees_with(found)
        sides = "on both sides" if agrees else f"on the source and {found} on the target"
        message = f"sum({column}) is {expected} {sides}."
        notices.append(Notice(plans[0].name, message, is_difference=not agrees))
    return notices
