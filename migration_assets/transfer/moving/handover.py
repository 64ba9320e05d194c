"""Keeps the vendor's folders equal to our finished exports, for another tool to load."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from migration_assets.model.outcome import Exported, Notice
from migration_assets.model.partition import WHOLE_TABLE, Slot
from migration_assets.staging.vendor_layout import VendorFolder, file_key, folder_of, state_of
from migration_assets.transfer.job import TableJob
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.planning.survey import TargetState, target_version


def hand_over(job: TableJob, exported: Exported) -> Exported:
    """Called before the export is recorded, so a kill in between leaves it due."""
    settings, plan, manifest = job.migration.settings, exported.plan, exported.manifest
    if not (settings.hands_over and manifest.plain):
        return exported
    folder, key = VendorFolder(settings.staging), manifest.partition
    # The table as one and its partitions must never lie side by side.
    if key == WHOLE_TABLE:
        folder.keep_only(plan.name, [key])
    else:
        whole = file_key(plan.name, WHOLE_TABLE, "", "").removesuffix(".")
        folder.delete(file.key for file in folder.files(whole))
    files = folder.publish(plan.name, key, manifest.files, manifest.plain.extension)
    url = folder.location.url(folder_of(plan.name))
    if settings.imports:
        return replace(exported, url=url)
    # Nothing of ours will load this attempt, or those that were cut short before it.
    exports = job.exports(plan.name)
    exports.discard_before({key: manifest.attempt})
    job.migration.bucket.delete(file.key for file in manifest.files)
    slots = {Slot(key, 0): state_of(files)} if files else {}
    return replace(exported, url=url, target_version=target_version(plan, slots))


def remove_stale_files(migration: Migration, states: Sequence[TargetState]) -> Iterator[Notice]:
    """For tables that a run covered whole."""
    if not migration.settings.hands_over:
        return
    folder = VendorFolder(migration.settings.staging)
    for state in (state for state in states if not state.is_partial):
        for table, partitions in state.partitions.items():
            if gone := folder.keep_only(table, partitions):
                yield Notice(
                    table, f"Gone from the source, so its files are too: {', '.join(gone)}."
                )
            if others := folder.exported(table).get(None):
                yield Notice(table, f"{others[0].key} is no export of ours, yet /* would load it.")
