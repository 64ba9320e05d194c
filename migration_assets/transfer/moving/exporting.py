"""Gets a manifest for each partition: from an export that still holds, or from a new one."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from migration_assets.model.errors import BadExportError, MigrationError
from migration_assets.model.manifest import Manifest, Snapshot, StagedFile
from migration_assets.model.outcome import Exported
from migration_assets.model.plan import Mode
from migration_assets.sources.base import ExportOrder
from migration_assets.staging.keys import new_attempt
from migration_assets.transfer.job import Feeder, TableJob
from migration_assets.transfer.moving.handover import hand_over
from migration_assets.transfer.planning.routes import choose_route


def export_one(job: TableJob, feeder: Feeder) -> Manifest | None:
    result = export(job, [feeder]).get(feeder.partition.id)
    if isinstance(result, MigrationError):
        raise result
    return result


def export(
    job: TableJob, feeders: Sequence[Feeder], bases: Mapping[str, Manifest] | None = None
) -> dict[str, Manifest | MigrationError]:
    """By partition id, for feeders of one table. One that has vanished meanwhile is left out."""
    manifests: dict[str, Manifest | MigrationError] = {
        f.partition.id: found for f in feeders if (found := _reusable(job, f))
    }
    for cautious in (False, True):
        due = [
            feeder
            for feeder in feeders
            if feeder.partition.id not in manifests and (feeder.name in job.distrusted) == cautious
        ]
        if due:
            manifests |= _export_anew(job, due, {} if cautious else bases or {}, cautious=cautious)
    return manifests


def _reusable(job: TableJob, feeder: Feeder) -> Manifest | None:
    if feeder.name in job.distrusted:
        return None
    earlier = job.exported.get(feeder.name)
    attempt = earlier.attempt if earlier else job.recorded_attempt(feeder)
    if job.must_reload(feeder) and not earlier:
        return None
    manifest = attempt and job.exports(feeder.plan.name).intact(feeder.partition.id, attempt)
    route = choose_route(feeder.plan, feeder.partition)[0]
    if (
        not manifest
        or manifest.source_version != feeder.version
        or (feeder.plan.mode is Mode.APPEND and not manifest.is_comparable)
        or manifest.route not in (route, feeder.plan.row_route)
        or not feeder.partition.is_versioned
    ):
        return None
    # A failed check may have found a change that the version does not show.
    seen = job.seen.get(feeder.name, None if job.is_suspect(feeder) else manifest.fingerprint)
    if not earlier and seen != manifest.fingerprint:
        return None
    if job.must_export(feeder) and not earlier:
        _report(job, feeder, manifest)
    return manifest


def _export_anew(
    job: TableJob, feeders: Sequence[Feeder], bases: Mapping[str, Manifest], *, cautious: bool
) -> dict[str, Manifest | MigrationError]:
    plan = feeders[0].plan
    exports, attempt, started = job.exports(plan.name), new_attempt(), time.monotonic()
    orders = [
        ExportOrder(p, choose_route(plan, p)[0], exports.prefix(p.id, attempt), bases.get(p.id))
        for p in (feeder.partition for feeder in feeders)
    ]
    snapshots = job.migration.source.export(plan, orders, cautious=cautious)
    seconds = (time.monotonic() - started) / len(feeders)
    files = exports.listing(snapshots)
    results: dict[str, Manifest | MigrationError] = {}
    for feeder, order in zip(feeders, orders, strict=True):
        key = feeder.partition.id
        snapshot, written = snapshots.get(key), tuple(files.get(order.prefix, ()))
        if isinstance(snapshot, MigrationError):
            job.migration.bucket.delete(file.key for file in written)
            results[key] = snapshot
        elif snapshot and snapshot.fingerprint.rows and not written:
            results[key] = BadExportError("The files just written to the staging area are gone.")
        elif snapshot:
            base = order.base if snapshot.is_tail else None
            if base:
                whole = base.fingerprint + snapshot.fingerprint
                changed = Counter(base.substitutions) + Counter(snapshot.substitutions)
                snapshot = replace(
                    snapshot, stored=whole, settled=whole, substitutions=dict(changed)
                )
            manifest = manifest_of(feeder, snapshot, attempt, written)
            results[key] = manifest = replace(manifest, seconds=seconds, base=base)
            exports.write(manifest)
            _report(job, feeder, manifest)
    return results


def manifest_of(
    feeder: Feeder, snapshot: Snapshot, attempt: str, files: tuple[StagedFile, ...]
) -> Manifest:
    plan = feeder.plan
    return Manifest(
        **vars(snapshot),
        table=plan.name,
        stored_in=plan.source.stored_in,
        partition=feeder.partition.id,
        attempt=attempt,
        source_version=feeder.version,
        recipe=plan.recipe,
        fields=plan.fields,
        digest=plan.digest,
        files=files,
        seconds=0,
    )


def _report(job: TableJob, feeder: Feeder, manifest: Manifest) -> None:
    url = job.exports(manifest.table).url(manifest)
    job.report(hand_over(job, Exported(feeder.plan, feeder.partition, manifest, url)))
    job.exported[feeder.name] = manifest
