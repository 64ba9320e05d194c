"""Holds what every strategy for loading one target table works with."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from migration_assets.load.row_versions import Versions
from migration_assets.migration import Migration
from migration_assets.model.checksum import EMPTY, Checksum
from migration_assets.model.commit_record import CommitRecord, Lineage
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Imported, Outcome
from migration_assets.model.partition import Partition
from migration_assets.model.plan import TablePlan, ttl_instant
from migration_assets.model.table import TableName
from migration_assets.model.transforms import TransformedExport
from migration_assets.plan.seals import refuse_sealed
from migration_assets.plan.survey import SourcePartition as SourcePartition  # noqa: PLC0414
from migration_assets.plan.survey import TargetState
from migration_assets.sources.base import Source
from migration_assets.staging.commit_records import CommitRecords
from migration_assets.staging.exports import Exports
from migration_assets.targets.base import LiveTable, PartitionLock


def loses_most(before: int, after: int) -> bool:
    """Returns whether more than half of the rows are gone."""
    return after * 2 < before


def count_rows(
    source: Source, plan: TablePlan, partitions: Collection[Partition]
) -> dict[str, int]:
    """Counts the rows that an export of each partition would have, by metadata where that can."""
    is_plain = not (plan.where or plan.source.engine.merges_rows)
    counts = {p.id: p.rows for p in partitions if is_plain and p.has_exact_rows}
    if others := [partition.id for partition in partitions if partition.id not in counts]:
        found = source.checksums(plan, others)
        counts |= {key: found.get(key, EMPTY).rows for key in others}
    return counts


Report = Callable[[Outcome], None]
# A source table and one of its partition ids.
SourcePartitionId = tuple[TableName, str]
# A partition that vanished from the source meanwhile has no result.
Results = dict[SourcePartitionId, Imported | MigrationError]


@dataclass
class Request:
    """What the orchestrator asks of one source table."""

    partitions: list[Partition]
    # The attempt of each partition's last recorded export, by partition key.
    exports: Mapping[str, str] = field(default_factory=dict)
    # Report an export of each partition, even where the target needs none.
    must_export: bool = False
    must_import: bool = True
    # Keys of partitions whose last check failed: their target's metadata is not to be trusted.
    suspects: frozenset[str] = frozenset()
    # Keys of partitions that have been loaded before.
    loaded: frozenset[str] = frozenset()
    must_reload: bool = False


class TableJob:
    def __init__(
        self,
        migration: Migration,
        state: TargetState,
        requests: Mapping[TableName, Request],
        report: Report,
    ) -> None:
        self.migration, self.state, self.report = migration, state, report
        self.plan = state.plan
        self.live: LiveTable = migration.target.open(self.plan)
        self.commits = CommitRecords(migration.bucket, self.plan.target)
        self.origins = migration.source_facts.names
        self._requests, self._versions = requests, Versions(migration, self.plan)
        # Exports of this run, which a retry picks up again.
        self.exported: dict[SourcePartitionId, Manifest] = {}
        # Partitions whose export did not load, to be exported anew and with more care.
        self.distrusted: set[SourcePartitionId] = set()
        # What this run has seen on the source, which outweighs any version.
        self.seen: dict[SourcePartitionId, Checksum] = {}
        # What this run has kept for `restore`, so that a retry does not keep it again.
        self.kept: set[Lineage] = set()
        self._counting = threading.Lock()

    def checksum_source(
        self, plan: TablePlan, ids: Collection[str], instant: int | None = None
    ) -> dict[str, Checksum]:
        found = self.migration.source.checksums(plan, ids, instant=instant)
        self.seen |= {(plan.name, key): found.get(key, EMPTY) for key in ids}
        return found

    @contextmanager
    def lock(self, names: Collection[str] | None) -> Iterator[PartitionLock]:
        with self.live.lock(names) as lock:
            # In this order: a seal that comes later takes the claim away.
            refuse_sealed(self.migration, self.plan.target.name)
            yield self._versions.stamping(lock, names)

    def exports(self, table: TableName) -> Exports:
        # An import that runs by itself keeps exports of the same tables in the same folder.
        root = "exports" if self.migration.settings.imports else "outgoing"
        return Exports(self.migration.bucket, table, root)

    def source_partition(self, name: SourcePartitionId) -> SourcePartition | None:
        """None if the source no longer has it."""
        table, key = name
        plan = self.plan_of(table)
        partition = self.state.partitions.get(table, {}).get(key)
        return SourcePartition(plan, partition) if plan and partition else None

    def plan_of(self, table: TableName) -> TablePlan | None:
        return next((plan for plan in self.state.plans if plan.name == table), None)

    def plan_for(self, lineage: Lineage) -> TablePlan:
        """To read a stored export with, even if its table has left the source."""
        plan = self.plan_of(lineage.table)
        if not plan and lineage.transforms != self.plan.transforms_key:
            raise MigrationError(
                f"{lineage.table} has left the source, and with it the SQL that its rows were "
                "written with, so they cannot be loaded again. `prune` lets them go."
            )
        return plan or self.plan

    def recorded_attempt(self, source_partition: SourcePartition) -> str | None:
        request = self._requests.get(source_partition.plan.name)
        return request.exports.get(source_partition.key) if request else None

    def must_export(self, source_partition: SourcePartition) -> bool:
        request = self._requests.get(source_partition.plan.name)
        return request is not None and request.must_export

    def must_reload(self, source_partition: SourcePartition) -> bool:
        request = self._requests.get(source_partition.plan.name)
        return request is not None and request.must_reload

    def is_suspect(self, source_partition: SourcePartition) -> bool:
        request = self._requests.get(source_partition.plan.name)
        return request is not None and source_partition.key in request.suspects

    def may_have_arrived(self, source_partition: SourcePartition) -> bool:
        """For one that has no receipt: that may be lost, or be under an earlier partition key."""
        request = self._requests.get(source_partition.plan.name)
        was_loaded = request is not None and source_partition.key in request.loaded
        return was_loaded or source_partition.plan.name in self._rekeyed

    @cached_property
    def _rekeyed(self) -> set[TableName]:
        return {
            plan.name
            for plan in self.state.plans
            if (delivery := self.commits.any_delivery(plan.name))
            and delivery.lineage.partition_by != plan.source.partition_by
        }

    def is_losing_most_rows(self) -> bool:
        """Returns whether the partitions that are due, taken together, remove most of the table."""
        with self._counting:
            return self._is_losing_most_rows

    @cached_property
    def _is_losing_most_rows(self) -> bool:
        due = [
            SourcePartition(plan, partition)
            for plan in self.state.plans
            if plan.name in self._requests and not plan.source.skipped_changes
            for partition in self._requests[plan.name].partitions
        ]
        # Each test spares the next, dearer one. Stored rows can be many more than live rows.
        stored = {
            shard_partition: s.rows
            for f in due
            for shard_partition, s in self.state.watched(f.partition.id).items()
        }
        if len(due) < 2 or sum(stored.values()) * 10 < sum(
            s.rows for s in self.state.shard_partitions.values()
        ):
            return False
        commits = self.commits.read_for(None)
        held = {f.name: f.checksum.rows for r in commits.values() for f in r.lineages}
        before = sum(held.values())
        at_stake = (min(held.get(f.name, 0), self._changed_keys(f, commits)) for f in due)
        if not loses_most(before, before - int(sum(at_stake))):
            return False
        for plan in self.state.plans:
            own = [
                source_partition.partition
                for source_partition in due
                if source_partition.plan is plan
            ]
            counts = count_rows(self.migration.source, plan, own)
            held |= {(plan.name, key): rows for key, rows in counts.items()}
        return loses_most(before, sum(held.values()))

    def _changed_keys(
        self, source_partition: SourcePartition, commits: Mapping[str, CommitRecord]
    ) -> float:
        """Returns how many rows the log says have changed, or infinity if it cannot tell."""
        plan, key = source_partition.plan, source_partition.id
        position = plan.row_key and key in commits and plan.position_in(commits[key].position)
        if not (position and source_partition.partition.position):
            return math.inf
        keys = self.migration.source.change_log().pending(plan, key, position)
        return math.inf if keys is None else keys

    def instant(self) -> int | None:
        return ttl_instant(self.state.plans)

    def is_same_source(self, origins: tuple[str, ...]) -> bool:
        return self.migration.source_record.knows(origins)


def lineage_of(plan: TablePlan, manifest: Manifest, targets: set[str]) -> Lineage:
    transformed = manifest if isinstance(manifest, TransformedExport) else None
    return Lineage(
        table=manifest.table,
        partition=manifest.partition,
        partition_by=plan.source.partition_by,
        source_version=manifest.source_version,
        checksum=(transformed.export if transformed else manifest).checksum,
        transforms=transformed.transforms.key if transformed else "",
        transformed=transformed.checksum if transformed else None,
        rejected=transformed.rejected if transformed else None,
        attempt=manifest.attempt,
        base=manifest.base.attempt if manifest.base else "",
        targets=tuple(sorted(targets)),
    )
