"""Protects the values in columns that only the target has, which a load would reset."""

from collections.abc import Mapping

from migration_assets.load.job import TableJob
from migration_assets.model.cdc import OWN_COLUMNS
from migration_assets.model.commit_record import WrittenColumns
from migration_assets.model.errors import MigrationError
from migration_assets.model.partition import PartitionState, ShardPartition
from migration_assets.model.plan import Mode
from migration_assets.model.table import Column
from migration_assets.targets.base import Scratch

_FILLED = (
    "Others have filled it. Copy the values to another table and drop the column; you can add it "
    "again after the cutover."
)
_MUTATED = (
    "An UPDATE may have changed it. If only its DEFAULT ever fills it, make it MATERIALIZED. "
    "Otherwise copy the values to another table and drop the column."
)


def target_only_columns(job: TableJob) -> list[Column]:
    """Returns the stored columns that others can fill, and that a load must not reset."""
    plan = job.plan
    ours = {field.name for own in job.state.plans for field in own.written}
    ours |= OWN_COLUMNS if plan.source.syncs_rows else set()
    return [c for c in plan.target.stored_columns if c.name not in ours and _can_be_filled(job, c)]


def endangered_values(
    job: TableJob, live: Mapping[ShardPartition, PartitionState], batch: Scratch | None
) -> dict[str, MigrationError]:
    """Returns an error for each of these partitions in which a write would reset such a value.

    A batch of changed rows endangers only the rows that it supersedes.
    """
    reasons = _filled_by_others(job, target_only_columns(job), live, batch)
    return {key: _refusal(job, key, *reason) for key, reason in reasons.items()}


def refuse_taking_over(job: TableJob, recorded: WrittenColumns) -> None:
    """Raises if a column that is now to be copied was the target's own, and others filled it."""
    target, before = job.plan.target, dict(recorded.fields)
    # A column that was renamed by hand on both sides holds our own values.
    renamed = {kind for name, kind in before.items() if not target.column(name)}
    new = {name for name, kind in job.plan.written if name not in before and kind not in renamed}
    columns = [c for c in target.stored_columns if c.name in new and _can_be_filled(job, c)]
    for column, _ in _filled_by_others(job, columns, job.state.shard_partitions, None).values():
        raise MigrationError(
            f"The column {column} is new among those copied, but {target.name} already has one of "
            "that name, which others may have filled. Copy its values to another table and "
            "drop it, and the next run adds the source's. Or list it in exclude_columns."
        )


def _can_be_filled(job: TableJob, column: Column) -> bool:
    return job.plan.mode is Mode.MIRROR and column.default_kind != "MATERIALIZED"


def _filled_by_others(
    job: TableJob,
    columns: list[Column],
    live: Mapping[ShardPartition, PartitionState],
    batch: Scratch | None,
) -> dict[str, tuple[str, str]]:
    """Returns, by partition, one of the columns that may hold others' values, and the reason."""
    if not (columns and live):
        return {}
    publisher = job.live.publisher()
    # A merge that sums rows also sums their defaults.
    is_summed = job.plan.target.engine.combines_rows
    comparable = [
        c for c in columns if not c.default or (not is_summed and publisher.has_stable_default(c))
    ]
    ids = {shard_partition.partition for shard_partition in live}
    filled = publisher.filled_columns(comparable, ids, batch) if comparable else {}
    reasons = {key: (names[0], _FILLED) for key, names in filled.items()}
    # Values such as now() cannot be told from others', but only a mutation can have changed them.
    if others := [column for column in columns if column not in comparable]:
        for key in {
            shard_partition.partition for shard_partition, state in live.items() if state.is_mutated
        }:
            reasons.setdefault(key, (others[0].name, _MUTATED))
    return reasons


def _refusal(job: TableJob, partition: str, column: str, reason: str) -> MigrationError:
    return MigrationError(
        f"Partition {partition} of {job.plan.target.name} was left as it is, because loading it "
        f"would reset the column {column}, which only the target has. {reason} To give the values "
        "up, run once with `mode: overwrite`."
    )
