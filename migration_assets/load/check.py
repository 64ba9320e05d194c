"""Compares a loaded scratch table with the manifests that it was loaded from."""

from collections.abc import Callable, Sequence

from migration_assets.load.job import TableJob
from migration_assets.model.checksum import EMPTY, Checksum, by_partition, total
from migration_assets.model.errors import BadExportError, MigrationError
from migration_assets.model.manifest import Manifest, Route
from migration_assets.model.outcome import Comparison
from migration_assets.model.partition import ShardPartition
from migration_assets.model.plan import TablePlan
from migration_assets.targets.base import Scratch


class MismatchError(BadExportError):
    def __init__(self, comparison: Comparison) -> None:
        super().__init__(
            f"The loaded rows differ from the export's manifest: {comparison}. Nothing was "
            "published."
        )
        self.comparison = comparison


class CollapseError(MigrationError):
    def __init__(self, plan: TablePlan, comparison: Comparison) -> None:
        super().__init__(
            f"The target's {plan.target.engine} with ORDER BY {plan.target.order_by} would merge "
            f"away or alter rows that the source keeps: {comparison}. Nothing was published. "
            "Give the target a sorting key that tells these rows apart, or a plain MergeTree."
        )
        self.comparison = comparison


class Loaded:
    """Loads a scratch table and holds its fingerprints, each scan made at most once."""

    def __init__(
        self, job: TableJob, plan: TablePlan, scratch: Scratch, manifests: Sequence[Manifest]
    ) -> None:
        self._plan, self._scratch, self._fields = plan, scratch, manifests[0].fields
        layers = [layer for manifest in manifests for layer in manifest.layers]
        scratch.load(layers)
        # No scan reads the indexes and projections that come with parts.
        for layer in layers:
            if layer.route is Route.PARTS and not job.exports(layer.table).intact(
                layer.partition, layer.attempt
            ):
                raise BadExportError("Staged files have changed since they were exported.")
        self.shard_partitions: dict[ShardPartition, Checksum] = scratch.checksums(
            self._fields, final=True
        )
        self._unmerged = None if plan.target.engine.merges_rows else self.shard_partitions

    @property
    def unmerged(self) -> dict[ShardPartition, Checksum]:
        if self._unmerged is None:
            self._unmerged = self._scratch.checksums(self._fields, final=False)
        return self._unmerged

    def check_partition(self, manifest: Manifest) -> Comparison:
        """For a scratch table that holds each export in the partition of the same id."""
        return self._check(
            manifest, lambda found: by_partition(found).get(manifest.partition, EMPTY)
        )

    def check_whole(self, manifest: Manifest) -> Comparison:
        return self._check(manifest, lambda found: total(found.values()))

    def _check(
        self, manifest: Manifest, share: Callable[[dict[ShardPartition, Checksum]], Checksum]
    ) -> Comparison:
        final = manifest.final and Comparison(manifest.final, share(self.shard_partitions))
        if final and final.equal and manifest.stored in (None, manifest.final):
            return final
        if manifest.stored is None:
            raise MismatchError(final or Comparison(EMPTY, share(self.shard_partitions)))
        stored = Comparison(manifest.stored, share(self.unmerged))
        if not stored.equal:
            raise MismatchError(stored)
        if final and not final.equal and not self._plan.rows_may_combine:
            raise CollapseError(self._plan, final)
        return final if final and final.equal else stored
