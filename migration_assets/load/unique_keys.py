"""Enforces `unique_key` in a scratch table, before its rows are published."""

from collections.abc import Collection, Iterable

from migration_assets.load.check import CollapseError
from migration_assets.load.job import TargetTable
from migration_assets.load.transforms import for_display
from migration_assets.migration import Migration
from migration_assets.model.checksum import total
from migration_assets.model.errors import MigrationError
from migration_assets.model.outcome import Comparison
from migration_assets.model.partition import ids_of
from migration_assets.model.plan import TablePlan
from migration_assets.model.transforms import OnConflict, RejectedRows
from migration_assets.staging.keys import new_attempt
from migration_assets.targets.base import PartitionLock
from migration_assets.targets.capabilities import Transformer


def resolve_conflicts(
    migration: Migration, table: TargetTable, lock: PartitionLock, ids: Collection[str]
) -> dict[str, RejectedRows]:
    """Leaves one row of each key in these staged partitions, and returns the rows that lost."""
    if not table.plan.unique_key:
        return {}
    transformer, prefix = (
        Transformer.of(table.target),
        table.commits.conflicts_folder(new_attempt()),
    )
    found = transformer.resolve_conflicts(table.plan, lock, lock.scratch, ids, prefix)
    return {key: for_display(migration, rows) for key, rows in found.items()}


def conflict_errors(
    migration: Migration, plan: TablePlan, displaced: dict[str, RejectedRows]
) -> dict[str, MigrationError]:
    """Returns, under `on_conflict: error`, an error for each partition that had a conflict."""
    if not plan.transforms or plan.transforms.on_conflict is not OnConflict.ERROR:
        return {}
    discard(migration, displaced.values())  # A partition that keeps failing would pile them up.
    return {
        key: MigrationError(
            f"Partition {key} of {plan.target.name} would break its unique_key, so nothing "
            f"was published. Conflicting rows: {rows.checksum.rows:,}. {rows.reasons[0]}. "
            "Correct them, or set `on_conflict` to replace or keep."
        )
        for key, rows in displaced.items()
    }


def resolve_for_append(
    migration: Migration, table: TargetTable, lock: PartitionLock
) -> tuple[RejectedRows, ...]:
    """Resolves the conflicts of all staged rows, with live rows too. Raises if that is an error."""
    plan, scratch = table.plan, lock.scratch
    displaced = resolve_conflicts(migration, table, lock, ids_of(scratch.shard_partitions()))
    for error in conflict_errors(migration, plan, displaced).values():
        raise error
    if plan.target.engine.merges_rows and not plan.rows_may_combine:
        stored = total(scratch.checksums(plan.written, final=False).values())
        final = total(scratch.checksums(plan.written, final=True).values())
        if stored != final:
            raise CollapseError(plan, Comparison(stored, final))
    return tuple(displaced.values())


def discard(migration: Migration, displaced: Iterable[RejectedRows | None]) -> None:
    """Deletes the files of rows that lost a conflict."""
    migration.bucket.delete(key for rows in displaced if rows for key in rows.files)
