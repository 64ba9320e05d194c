"""Compares tables whose rows were transformed, rejected or deduplicated on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from migration_assets.migration import Migration
from migration_assets.model.checksum import EMPTY, Checksum, by_partition, total
from migration_assets.model.commit_record import CommitRecord, Lineage, as_loaded, is_current
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison
from migration_assets.model.plan import Mode, TablePlan, ttl_instant
from migration_assets.model.transforms import RejectedRows, TransformedExport
from migration_assets.staging.commit_records import CommitRecords
from migration_assets.targets.capabilities import Transformer
from migration_assets.verify.compare import Comparer


class TransformedComparer(Comparer):
    """A comparer that goes from the source to the export, and from its lineage to the target."""

    is_direct = False

    def _as_appended(self, plan: TablePlan, lineage: Lineage, export: Manifest) -> Manifest:
        loaded = as_loaded(plan, lineage, export)
        if isinstance(loaded, TransformedExport):
            return replace(loaded, displaced=self._commits.displaced(plan, lineage))
        return loaded

    def _altered(self, commits: Mapping[str, CommitRecord]) -> dict[str, Comparison]:
        """Leaves out the partitions that hold just what the TTL leaves of their exports."""
        altered = super()._altered(commits)
        if not (altered and (instant := ttl_instant(self._plans))):
            return altered
        lineages = {lineage for key in altered for lineage in commits[key].lineages}
        unexpired = {own: self._unexpired(own, instant) for own in lineages}
        found = by_partition(self.live.checksums(self._plan.written, altered, instant=instant))
        for key in list(altered):
            parts = [unexpired[own] for own in commits[key].lineages]
            expected = total(part.get(key, EMPTY) for part in parts if part)
            if None not in parts and expected == found.get(key, EMPTY):
                del altered[key]
        return altered

    def _unexpired(self, lineage: Lineage, instant: int) -> dict[str, Checksum] | None:
        """Returns an export's unexpired rows by target partition, or None if it cannot tell."""
        plan = next((plan for plan in self._plans if plan.name == lineage.table), self._plan)
        export = self._export_of(lineage)
        if not export or not export.is_comparable or not is_current(plan, lineage):
            return None
        if not export.rows_in_files:
            return {}
        transformer = Transformer.of(self._migration.target)
        return transformer.landing(plan, as_loaded(plan, lineage, export), instant)


def as_written(
    migration: Migration, plans: Sequence[TablePlan], exports: Sequence[Manifest], held: set[str]
) -> tuple[list[Manifest], dict[str, Sequence[RejectedRows]]]:
    """Puts fresh exports through their transforms, for `diff`.

    It also returns, by partition, the rows that lost a conflict and are rightly not on the target.
    """
    commits = CommitRecords(migration.bucket, plans[0].target)
    appends = plans[0].mode is Mode.APPEND
    published = {} if appends else commits.read_for(None)
    lineages = {own.name: own for commit in published.values() for own in commit.lineages}
    displaced: dict[str, Sequence[RejectedRows]] = {
        key: [own.displaced] for key, own in published.items() if own.displaced and key in held
    }
    by_name, written = {plan.name: plan for plan in plans}, []
    for export in exports:
        plan, lineage = by_name[export.table], lineages.get((export.table, export.partition))
        if appends and (delivery := commits.delivery(export.table, export.partition)):
            lineage = delivery.lineage
            if lost := commits.displaced(plan, lineage):
                displaced[export.partition] = lost
        if lineage and lineage.attempt:
            # ${exported_at} comes from the attempt.
            written.append(as_loaded(plan, lineage, replace(export, attempt=lineage.attempt)))
        elif plan.transforms:
            written.append(TransformedExport.of(export, plan.transforms))
        else:
            written.append(export)
    return written, displaced
