"""Follows a key column that is renamed or widened, which ClickHouse cannot alter in place."""

from dataclasses import replace

from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.outcome import Notice
from migration_assets.model.plan import Mode
from migration_assets.model.receipt import WrittenColumns
from migration_assets.staging.definitions import DefinitionRecords
from migration_assets.staging.receipts import Receipts
from migration_assets.targets.base import Claim
from migration_assets.transfer.job import Report, TableJob
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.moving.altering import described, own_partitions
from migration_assets.transfer.moving.settling import settle_intents
from migration_assets.transfer.planning.planner import Planner
from migration_assets.transfer.planning.survey import TargetState
from migration_assets.transfer.rows.dropping import drop, finish_drop, has_additions


def rebuilt(migration: Migration, state: TargetState, report: Report) -> TargetState:
    """With plans for what is there afterwards. Safe to repeat."""
    plan, name = state.plan, state.plan.target.name
    if plan.source.syncs_rows and not plan.target.uuid:
        finish_drop(migration, name)
    if not plan.origins:
        return state
    old = described(migration, name)
    if old and old.uuid == plan.target.uuid:
        settle_intents(migration, plan)
        before = replace(state, plans=[replace(plan, target=old)])
        job = TableJob(migration, before, {}, report)
        with job.claim(None) as claim:
            if plan.aligned and migration.target.patcher().can_rename(old):
                _copy(job, claim, state)
            else:
                _drop(job)
    elif not old:
        finish_drop(migration, name)
    table = described(migration, name)
    slots = migration.target.slots([table])[name] if table else {}
    return replace(state, plans=Planner(migration).plan([plan.source], table), slots=slots)


def _copy(job: TableJob, claim: Claim, state: TargetState) -> None:
    """Readers see the old table until the exchange. Its partitions are compared afterwards."""
    migration, plan, patcher = job.migration, state.plan, job.migration.target.patcher()
    before, own = job.live.slots(), own_partitions(job)
    copy = patcher.copy(plan, claim.scratch)
    receipts = Receipts(migration.bucket, copy)
    receipts.record_columns(WrittenColumns(fields=plan.written))
    DefinitionRecords(migration.bucket).write(copy, plan.definition.record)
    for slot, now in claim.scratch.slots().items():
        if (receipt := own.get(slot.partition)) and (share := receipt.shares.get(slot.shard)):
            share = replace(share, blocks=now.blocks, rows=now.rows, version="", replaced=None)
            receipts.write(replace(receipt, shares={slot.shard: share}, position=""))
    if {s: v.version for s, v in job.live.slots().items()} != {
        s: v.version for s, v in before.items()
    }:
        raise TransientError(f"Others keep inserting into {plan.target.name}.")
    patcher.exchange(plan, claim.scratch)


def _drop(job: TableJob) -> None:
    """`mode: overwrite` gives up only the partitions that this migration has fed."""
    plan, table = job.plan, job.plan.target
    obstacles = {
        "rows that this migration did not write. Move them away": (
            not all(own_partitions(job).values())
        ),
        "columns or indexes that this migration did not make. Drop those": (
            has_additions(job.migration, table)
        ),
        "rows that a reload would not bring back. Run once with `mode: overwrite`": (
            plan.source.skipped_changes and plan.mode is not Mode.OVERWRITE
        ),
    }
    cause = f"A key column of {plan.name} was renamed or widened, so {table.name}"
    for obstacle, applies in obstacles.items():
        if applies:
            raise MigrationError(
                f"{cause} must be loaded anew, but it has {obstacle}, or rename the table."
            )
    drop(job.migration, table)
    job.report(Notice(plan.name, f"{cause} has been dropped, and is loaded anew."))
