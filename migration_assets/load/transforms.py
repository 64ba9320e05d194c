"""Accounts for an export's rows: those written plus those set aside are those exported."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from migration_assets.load.check import MismatchError
from migration_assets.load.job import TableJob
from migration_assets.model.checksum import EMPTY
from migration_assets.model.errors import BadExportError, MigrationError
from migration_assets.model.hashing import short_hash
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison
from migration_assets.model.plan import TablePlan
from migration_assets.model.transforms import OnConflict, RejectedRows, TransformedExport
from migration_assets.staging.keys import new_attempt
from migration_assets.targets.base import PartitionLock, Scratch


def shape(job: TableJob, plan: TablePlan, lock: PartitionLock, export: Manifest) -> Manifest:
    """The export as it will be loaded. Its fingerprints come from the files, not from a load."""
    if not plan.transforms:
        return export
    if not export.is_comparable:
        raise BadExportError(
            "This export was made as parts or as a tail, before the table had write controls."
        )
    transformer, transformed = (
        job.migration.target.transformer(),
        TransformedExport.of(export, plan.transforms),
    )
    if not export.rows_in_files:
        return transformed.with_rows(EMPTY)
    if plan.transforms.rejects:
        # Beside the export, so that it goes when that does.
        folder = job.exports(export.table).prefix(export.partition, export.attempt)
        key = f"{folder}rejected-{short_hash(plan.transforms_key, plan.rejection_rules)}.jsonl"
        if rejected := transformer.reject(plan, lock, transformed, key):
            rejected = replace(_located(job, rejected), rules=plan.rejection_rules)
            _refuse_too_many(rejected, plan.transforms.reject_limit.rows_of(export.rows_in_files))
            transformed = replace(transformed, rejected=rejected)
    kept, written = transformer.checksums(plan, transformed)
    found = kept + transformed.rejected.checksum if transformed.rejected else kept
    if found != (expected := export.stored or export.checksum):
        raise MismatchError(Comparison(expected, found))
    return transformed.with_rows(written)


def settle_conflicts(
    job: TableJob, lock: PartitionLock, scratch: Scratch, ids: Collection[str]
) -> dict[str, RejectedRows]:
    """By target partition. Under `on_conflict: error` the caller must not publish these."""
    if not job.plan.unique_key:
        return {}
    prefix = job.commits.conflicts_folder(new_attempt())
    found = job.migration.target.transformer().settle_conflicts(
        job.plan, lock, scratch, ids, prefix
    )
    return {key: _located(job, rows) for key, rows in found.items()}


def conflict_errors(job: TableJob, displaced: dict[str, RejectedRows]) -> dict[str, MigrationError]:
    """Removes the files, which a partition that keeps failing would pile up."""
    transforms = job.plan.transforms
    if not transforms or transforms.on_conflict is not OnConflict.ERROR:
        return {}
    discard(job, displaced.values())
    return {
        key: MigrationError(
            f"Partition {key} of {job.plan.target.name} would break its unique_key, so nothing "
            f"was published. Conflicting rows: {rows.checksum.rows:,}. {rows.reasons[0]}. "
            "Correct them, or set `on_conflict` to replace or keep."
        )
        for key, rows in displaced.items()
    }


def discard(job: TableJob, sets: Iterable[RejectedRows | None]) -> None:
    job.migration.bucket.delete(key for rows in sets if rows for key in rows.files)


def _located(job: TableJob, rows: RejectedRows) -> RejectedRows:
    key = rows.files[0] if len(rows.files) == 1 else rows.files[0].rpartition("/")[0] + "/"
    if not job.migration.settings.show_values:
        rows = replace(
            rows, reasons=("`show_values: false` hides the reasons, which quote values",)
        )
    return replace(rows, url=job.migration.bucket.location.url(key))


def _refuse_too_many(rejected: RejectedRows, limit: int) -> None:
    if rejected.checksum.rows > limit:
        raise MigrationError(
            f"At least {rejected.checksum.rows:,} rows cannot be loaded, and max_rejected "
            f"allows {limit:,}, so nothing was published. They are in {rejected.url}. "
            f"One reason: {rejected.reasons[0]}. Correct them, or raise the limit."
        )
