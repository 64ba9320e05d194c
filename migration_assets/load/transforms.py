"""Applies a table's transforms, and proves that rows written plus rows rejected are the export."""

from dataclasses import replace

from migration_assets.load.check import MismatchError
from migration_assets.migration import Migration
from migration_assets.model.checksum import EMPTY
from migration_assets.model.errors import BadExportError, MigrationError
from migration_assets.model.hashing import short_hash
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison
from migration_assets.model.plan import TablePlan
from migration_assets.model.transforms import RejectedRows, TransformedExport
from migration_assets.staging.exports import Exports
from migration_assets.targets.base import PartitionLock
from migration_assets.targets.capabilities import Transformer


def apply_transforms(
    migration: Migration, plan: TablePlan, lock: PartitionLock, export: Manifest
) -> Manifest:
    """Returns the export as it will be loaded, with checksums that are taken from its files."""
    if not plan.transforms:
        return export
    if not export.is_comparable:
        raise BadExportError(
            "This export was made as parts or as an increment, before the table had write controls."
        )
    transformer = Transformer.of(migration.target)
    transformed = TransformedExport.of(export, plan.transforms)
    if not export.rows_in_files:
        return transformed.with_rows(EMPTY)
    if plan.transforms.rejects:
        # Beside the export, so that it goes when that does.
        folder = Exports(migration.bucket, export.table).prefix(export.partition, export.attempt)
        key = f"{folder}rejected-{short_hash(plan.transforms_key, plan.rejection_rules)}.jsonl"
        if rejected := transformer.reject(plan, lock, transformed, key):
            rejected = replace(for_display(migration, rejected), rules=plan.rejection_rules)
            _refuse_too_many(rejected, plan.transforms.reject_limit.rows_of(export.rows_in_files))
            transformed = replace(transformed, rejected=rejected)
    kept, written = transformer.checksums(plan, transformed)
    found = kept + transformed.rejected.checksum if transformed.rejected else kept
    if found != (expected := export.stored or export.checksum):
        raise MismatchError(Comparison(expected, found))
    return transformed.with_rows(written)


def for_display(migration: Migration, rows: RejectedRows) -> RejectedRows:
    """Adds the URL of the rows' files, and hides the reasons if values may not be shown."""
    key = rows.files[0] if len(rows.files) == 1 else rows.files[0].rpartition("/")[0] + "/"
    hidden = ("`show_values: false` hides the reasons, which quote values",)
    reasons = rows.reasons if migration.settings.show_values else hidden
    return replace(rows, reasons=reasons, url=migration.bucket.location.url(key))


def _refuse_too_many(rejected: RejectedRows, limit: int) -> None:
    if rejected.checksum.rows > limit:
        raise MigrationError(
            f"At least {rejected.checksum.rows:,} rows cannot be loaded, and max_rejected "
            f"allows {limit:,}, so nothing was published. They are in {rejected.url}. "
            f"One reason: {rejected.reasons[0]}. Correct them, or raise the limit."
        )
