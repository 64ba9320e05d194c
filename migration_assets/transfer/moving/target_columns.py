"""Protects the values in columns that only the target has, which a load would reset."""

from collections.abc import Mapping

from migration_assets.model.errors import MigrationError
from migration_assets.model.partition import Slot, SlotState
from migration_assets.model.plan import Mode
from migration_assets.model.row_sync import OWN_COLUMNS
from migration_assets.model.table import Column
from migration_assets.targets.base import Scratch
from migration_assets.transfer.job import TableJob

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
    if plan.mode is not Mode.MIRROR:
        return []
    ours = {field.name for own in job.state.plans for field in own.written}
    ours |= OWN_COLUMNS if plan.source.syncs_rows else set()
    return [
        column
        for column in plan.target.stored_columns
        if column.name not in ours and column.default_kind != "MATERIALIZED"
    ]


def endangered_values(
    job: TableJob, live: Mapping[Slot, SlotState], batch: Scratch | None
) -> dict[str, MigrationError]:
    """Returns an error for each of these partitions in which a write would reset such a value.

    A batch of changed rows endangers only the rows that it supersedes.
    """
    columns, publisher = target_only_columns(job), job.live.publisher()
    if not (columns and live):
        return {}
    # A merge that sums rows also sums their defaults.
    is_summed = job.plan.target.engine.combines_rows
    comparable = [
        c for c in columns if not c.default or (not is_summed and publisher.has_stable_default(c))
    ]
    ids = {slot.partition for slot in live}
    filled = publisher.filled_columns(comparable, ids, batch) if comparable else {}
    errors = {key: _refusal(job, key, names[0], _FILLED) for key, names in filled.items()}
    # Values such as now() cannot be told from others', but only a mutation can have changed them.
    if others := [column for column in columns if column not in comparable]:
        for key in {slot.partition for slot, state in live.items() if state.is_mutated}:
            errors.setdefault(key, _refusal(job, key, others[0].name, _MUTATED))
    return errors


def _refusal(job: TableJob, partition: str, column: str, reason: str) -> MigrationError:
    return MigrationError(
        f"Partition {partition} of {job.plan.target.name} was left as it is, because loading it "
        f"would reset the column {column}, which only the target has. {reason} To give the values "
        "up, run once with `mode: overwrite`."
    )
