"""Accounts for an export's rows: those written plus those set aside are those exported."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from migration_assets.model.errors import BadExportError, MigrationError
from migration_assets.model.fingerprint import EMPTY
from migration_assets.model.hashing import short_hash
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison
from migration_assets.model.plan import TablePlan
from migration_assets.model.shaping import OnConflict, SetAside, ShapedExport
from migration_assets.staging.keys import new_attempt
from migration_assets.targets.base import Claim, Scratch
from migration_assets.transfer.job import TableJob
from migration_assets.transfer.moving.checking import MismatchError


def shape(job: TableJob, plan: TablePlan, claim: Claim, export: Manifest) -> Manifest:
    """The export as it will be loaded. Its fingerprints come from the files, not from a load."""
    if not plan.shaping:
        return export
    if not export.is_comparable:
        raise BadExportError(
            "This export was made as parts or as a tail, before the table had write controls."
        )
    shaper, shaped = job.migration.target.shaper(), ShapedExport.of(export, plan.shaping)
    if not export.rows_in_files:
        return shaped.with_rows(EMPTY)
    if plan.shaping.rejects:
        # Beside the export, so that it goes when that does.
        folder = job.exports(export.table).prefix(export.partition, export.attempt)
        key = f"{folder}rejected-{short_hash(plan.shaping_key, plan.rejection_rules)}.jsonl"
        if rejected := shaper.reject(plan, claim, shaped, key):
            rejected = replace(_located(job, rejected), rules=plan.rejection_rules)
            _refuse_too_many(rejected, plan.shaping.reject_limit.rows_of(export.rows_in_files))
            shaped = replace(shaped, rejected=rejected)
    kept, written = shaper.fingerprints(plan, shaped)
    found = kept + shaped.rejected.fingerprint if shaped.rejected else kept
    if found != (expected := export.stored or export.fingerprint):
        raise MismatchError(Comparison(expected, found))
    return shaped.with_rows(written)


def settle_conflicts(
    job: TableJob, claim: Claim, scratch: Scratch, ids: Collection[str]
) -> dict[str, SetAside]:
    """By target partition. Under `on_conflict: error` the caller must not publish these."""
    if not job.plan.unique_key:
        return {}
    prefix = job.receipts.conflicts_folder(new_attempt())
    found = job.migration.target.shaper().settle_conflicts(job.plan, claim, scratch, ids, prefix)
    return {key: _located(job, rows) for key, rows in found.items()}


def conflict_errors(job: TableJob, displaced: dict[str, SetAside]) -> dict[str, MigrationError]:
    """Removes the files, which a partition that keeps failing would pile up."""
    shaping = job.plan.shaping
    if not shaping or shaping.on_conflict is not OnConflict.ERROR:
        return {}
    discard(job, displaced.values())
    return {
        key: MigrationError(
            f"Partition {key} of {job.plan.target.name} would break its unique_key, so nothing "
            f"was published. Conflicting rows: {rows.fingerprint.rows:,}. {rows.reasons[0]}. "
            "Correct them, or set `on_conflict` to replace or keep."
        )
        for key, rows in displaced.items()
    }


def discard(job: TableJob, sets: Iterable[SetAside | None]) -> None:
    job.migration.bucket.delete(key for rows in sets if rows for key in rows.files)


def _located(job: TableJob, rows: SetAside) -> SetAside:
    key = rows.files[0] if len(rows.files) == 1 else rows.files[0].rpartition("/")[0] + "/"
    if not job.migration.settings.show_values:
        rows = replace(
            rows, reasons=("`show_values: false` hides the reasons, which quote values",)
        )
    return replace(rows, url=job.migration.bucket.location.url(key))


def _refuse_too_many(rejected: SetAside, limit: int) -> None:
    if rejected.fingerprint.rows > limit:
        raise MigrationError(
            f"At least {rejected.fingerprint.rows:,} rows cannot be loaded, and max_rejected "
            f"allows {limit:,}, so nothing was published. They are in {rejected.url}. "
            f"One reason: {rejected.reasons[0]}. Correct them, or raise the limit."
        )
