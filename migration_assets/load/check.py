"""Loads a scratch table, and compares it with the manifests that it was loaded from."""

from collections.abc import Callable, Sequence

from migration_assets.load.job import Checksums, TargetTable
from migration_assets.model.checksum import EMPTY, Checksum, by_partition, total
from migration_assets.model.errors import BadExportError, MigrationError
from migration_assets.model.manifest import Manifest, Route
from migration_assets.model.outcome import Comparison
from migration_assets.model.plan import TablePlan
from migration_assets.targets.base import Scratch


class MismatchError(BadExportError):
    """A difference between the loaded rows and their manifest."""

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(
            f"The loaded rows differ from the export's manifest: {comparison}. Nothing was "
            "published."
        )
        self.comparison = comparison


class CollapseError(MigrationError):
    """A loss of rows to the merge rules of the target's engine."""

    def __init__(self, plan: TablePlan, comparison: Comparison) -> None:
        super().__init__(
            f"The target's {plan.target.engine} with ORDER BY {plan.target.order_by} would merge "
            f"away or alter rows that the source keeps: {comparison}. Nothing was published. "
            "Give the target a sorting key that tells these rows apart, or a plain MergeTree."
        )
        self.comparison = comparison


class Loaded:
    """A scratch table that has just been loaded, and its checksums, each scanned at most once."""

    def __init__(
        self, table: TargetTable, plan: TablePlan, scratch: Scratch, manifests: Sequence[Manifest]
    ) -> None:
        self._plan, self.scratch, self._fields = plan, scratch, manifests[0].fields
        layers = [layer for manifest in manifests for layer in manifest.layers]
        scratch.load(layers)
        # No scan reads the indexes and projections that come with parts.
        for layer in (layer for layer in layers if layer.route is Route.PARTS):
            if not table.exports(layer.table).intact(layer.partition, layer.attempt):
                raise BadExportError("Staged files have changed since they were exported.")
        # Of the rows after the engine's merge rules.
        self.final = scratch.checksums(self._fields, final=True)
        self._stored = None if plan.target.engine.merges_rows else self.final

    @property
    def stored(self) -> Checksums:
        """The checksums of the rows before any merge."""
        if self._stored is None:
            self._stored = self.scratch.checksums(self._fields, final=False)
        return self._stored

    def check_partition(self, manifest: Manifest) -> Comparison:
        """Compares an export with the partition of the same id, and raises if they differ."""
        key = manifest.partition
        return self._check(manifest, lambda found: by_partition(found).get(key, EMPTY))

    def check_whole(self, manifest: Manifest) -> Comparison:
        """Compares an export with all that the table holds, and raises if they differ."""
        return self._check(manifest, lambda found: total(found.values()))

    def _check(self, manifest: Manifest, own: Callable[[Checksums], Checksum]) -> Comparison:
        final = manifest.final and Comparison(manifest.final, own(self.final))
        if final and final.equal and manifest.stored in (None, manifest.final):
            return final
        if manifest.stored is None:
            raise MismatchError(final or Comparison(EMPTY, own(self.final)))
        stored = Comparison(manifest.stored, own(self.stored))
        if not stored.equal:
            raise MismatchError(stored)
        if final and not final.equal and not self._plan.rows_may_combine:
            raise CollapseError(self._plan, final)
        return final if final and final.equal else stored
