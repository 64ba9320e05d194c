"""Compares the sums of the columns that the user chose."""

from collections.abc import Collection, Mapping, Sequence

from migration_assets.clickhouse.checksum import summable
from migration_assets.model.checksum import ColumnSum
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.outcome import Notice
from migration_assets.model.plan import Mode, TablePlan, ttl_instant
from migration_assets.model.table import TableName
from migration_assets.sources.base import Source, SupportsQueries
from migration_assets.targets.base import TableReader
from migration_assets.targets.capabilities import RowReader


def summed_columns(plan: TablePlan, names: Collection[str]) -> list[str]:
    """Checks the names in `sum_columns`, and returns the columns' names on the target."""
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
    live: TableReader,
    plans: Sequence[TablePlan],
    ids: Mapping[TableName, Collection[str]],
    columns: Sequence[str],
) -> list[Notice]:
    """Compares each column's sum over these source partitions with that on the target."""
    if not isinstance(source, SupportsQueries):
        raise MigrationError("sum_columns needs a ClickHouse source.")
    instant, targets, notices = ttl_instant(plans), set[str]().union(*ids.values()), []
    if not all(plan.aligned for plan in plans):
        targets = {place.partition for place in live.shard_partitions()}
    for column in columns:
        sums = (source.column_sum(plan, ids[plan.name], column, instant=instant) for plan in plans)
        expected = sum(sums, ColumnSum())
        found = RowReader.of(live).column_sum(targets, column, instant=instant)
        agrees = expected.agrees_with(found)
        sides = "on both sides" if agrees else f"on the source and {found} on the target"
        message = f"sum({column}) is {expected} {sides}."
        notices.append(Notice(plans[0].name, message, is_difference=not agrees))
    return notices
