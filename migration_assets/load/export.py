"""Gets a manifest for each partition, from an export that still holds or a new one."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from migration_assets.load.job import SourcePartition, TableJob
from migration_assets.migration import Migration
from migration_assets.model.errors import BadExportError, MigrationError
from migration_assets.model.manifest import Manifest, Snapshot, StagedFile
from migration_assets.model.outcome import Exported, Notice
from migration_assets.model.partition import WHOLE_TABLE, ShardPartition
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.plan.routes import choose_route
from migration_assets.plan.survey import TargetState, target_version
from migration_assets.sources.base import ExportOrder
from migration_assets.staging.exports import Exports
from migration_assets.staging.keys import new_attempt
from migration_assets.staging.vendor_layout import VendorFolder, file_key, folder_of, state_of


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
    shard_partitions = {ShardPartition(key, 0): state_of(files)} if files else {}
    return replace(exported, url=url, target_version=target_version(plan, shard_partitions))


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


def export_one(job: TableJob, source_partition: SourcePartition) -> Manifest | None:
    result = export(job, [source_partition]).get(source_partition.id)
    if isinstance(result, MigrationError):
        raise result
    return result


def export(
    job: TableJob,
    source_partitions: Sequence[SourcePartition],
    bases: Mapping[str, Manifest] | None = None,
) -> dict[str, Manifest | MigrationError]:
    """By partition id, for feeders of one table. One that has vanished meanwhile is left out."""
    manifests: dict[str, Manifest | MigrationError] = {
        f.partition.id: found for f in source_partitions if (found := _reusable(job, f))
    }
    for cautious in (False, True):
        due = [
            source_partition
            for source_partition in source_partitions
            if source_partition.id not in manifests
            and (source_partition.name in job.distrusted) == cautious
        ]
        if due:
            manifests |= _export_anew(job, due, {} if cautious else bases or {}, cautious=cautious)
    return manifests


def _reusable(job: TableJob, source_partition: SourcePartition) -> Manifest | None:
    if source_partition.name in job.distrusted:
        return None
    earlier = job.exported.get(source_partition.name)
    attempt = earlier.attempt if earlier else job.recorded_attempt(source_partition)
    if job.must_reload(source_partition) and not earlier:
        return None
    manifest = attempt and job.exports(source_partition.plan.name).intact(
        source_partition.id, attempt
    )
    route = choose_route(source_partition.plan, source_partition.partition)[0]
    if (
        not manifest
        or manifest.source_version != source_partition.version
        or (source_partition.plan.mode is Mode.APPEND and not manifest.is_comparable)
        or manifest.route not in (route, source_partition.plan.row_route)
        or not source_partition.partition.is_versioned
    ):
        return None
    # A failed check may have found a change that the version does not show.
    seen = job.seen.get(
        source_partition.name, None if job.is_suspect(source_partition) else manifest.checksum
    )
    if not earlier and seen != manifest.checksum:
        return None
    if job.must_export(source_partition) and not earlier:
        _report(job, source_partition, manifest)
    return manifest


def _export_anew(
    job: TableJob,
    source_partitions: Sequence[SourcePartition],
    bases: Mapping[str, Manifest],
    *,
    cautious: bool,
) -> dict[str, Manifest | MigrationError]:
    plan = source_partitions[0].plan
    exports, attempt, started = job.exports(plan.name), new_attempt(), time.monotonic()
    orders = [
        ExportOrder(p, choose_route(plan, p)[0], exports.prefix(p.id, attempt), bases.get(p.id))
        for p in (source_partition.partition for source_partition in source_partitions)
    ]
    snapshots = job.migration.source.export(plan, orders, cautious=cautious)
    seconds = (time.monotonic() - started) / len(source_partitions)
    files = exports.listing(snapshots)
    results: dict[str, Manifest | MigrationError] = {}
    for source_partition, order in zip(source_partitions, orders, strict=True):
        key = source_partition.id
        snapshot, written = snapshots.get(key), tuple(files.get(order.prefix, ()))
        if isinstance(snapshot, MigrationError):
            job.migration.bucket.delete(file.key for file in written)
            results[key] = snapshot
        elif snapshot and snapshot.checksum.rows and not written:
            results[key] = BadExportError("The files just written to the staging area are gone.")
        elif snapshot:
            base = order.base if snapshot.is_increment else None
            if base:
                whole = base.checksum + snapshot.checksum
                changed = Counter(base.substitutions) + Counter(snapshot.substitutions)
                snapshot = replace(snapshot, stored=whole, final=whole, substitutions=dict(changed))
            manifest = manifest_of(source_partition, snapshot, attempt, written)
            results[key] = manifest = replace(manifest, seconds=seconds, base=base)
            exports.write(manifest)
            _report(job, source_partition, manifest)
    return results


def manifest_of(
    source_partition: SourcePartition,
    snapshot: Snapshot,
    attempt: str,
    files: tuple[StagedFile, ...],
) -> Manifest:
    plan = source_partition.plan
    return Manifest(
        **vars(snapshot),
        table=plan.name,
        stored_in=plan.source.stored_in,
        partition=source_partition.id,
        attempt=attempt,
        source_version=source_partition.version,
        config_hash=plan.config_hash,
        fields=plan.fields,
        scheme=plan.scheme,
        files=files,
        seconds=0,
    )


def _report(job: TableJob, source_partition: SourcePartition, manifest: Manifest) -> None:
    url = job.exports(manifest.table).url(manifest)
    job.report(
        hand_over(job, Exported(source_partition.plan, source_partition.partition, manifest, url))
    )
    job.exported[source_partition.name] = manifest


TEMPORARY_ROOT = "diffs"


@contextmanager
def temporary_exports(
    migration: Migration, plan: TablePlan, source_partitions: Sequence[SourcePartition]
) -> Iterator[list[Manifest]]:
    """Fresh exports of this plan's feeders, deleted on exit. Empty ones are left out."""
    exports, attempt = Exports(migration.bucket, plan.name, TEMPORARY_ROOT), new_attempt()
    orders = {
        p.id: ExportOrder(p, plan.row_route, exports.prefix(p.id, attempt))
        for p in (
            source_partition.partition
            for source_partition in source_partitions
            if source_partition.plan is plan
        )
    }
    try:
        ordered = list(orders.values())
        snapshots = migration.source.export(plan, ordered, cautious=False) if orders else {}
        files, manifests = exports.listing(orders), []
        for key, snapshot in snapshots.items():
            if isinstance(snapshot, MigrationError):
                raise snapshot
            if snapshot.checksum.rows:
                written = tuple(files.get(orders[key].prefix, ()))
                source_partition = SourcePartition(plan, orders[key].partition)
                manifests.append(manifest_of(source_partition, snapshot, attempt, written))
        yield manifests
    finally:
        files = exports.listing(orders)
        migration.bucket.delete(f.key for o in orders.values() for f in files.get(o.prefix, ()))
