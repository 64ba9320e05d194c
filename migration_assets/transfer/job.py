"""What every way of loading one target table works with."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from migration_assets.model.errors import MigrationError
from migration_assets.model.fingerprint import EMPTY, Fingerprint
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Imported, Outcome
from migration_assets.model.partition import Partition
from migration_assets.model.plan import TablePlan, ttl_instant
from migration_assets.model.receipt import Feed, Receipt
from migration_assets.model.shaping import ShapedExport
from migration_assets.model.table import TableName
from migration_assets.staging.exports import Exports
from migration_assets.staging.receipts import Receipts
from migration_assets.targets.base import Claim
from migration_assets.transfer.cutover.sealed import refuse_sealed
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.planning.survey import TargetState
from migration_assets.transfer.row_loss import count_rows, loses_most
from migration_assets.transfer.rows.versions import Versions

Report = Callable[[Outcome], None]
# A source table and one of its partition ids.
FeedName = tuple[TableName, str]
# A partition that vanished from the source meanwhile has no result.
Results = dict[FeedName, Imported | MigrationError]


@dataclass(frozen=True)
class Feeder:
    plan: TablePlan
    partition: Partition

    @property
    def name(self) -> FeedName:
        return self.plan.name, self.partition.id

    @property
    def version(self) -> str:
        return self.plan.version_of(self.partition.version)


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
        self.live = migration.target.open(self.plan)
        self.receipts = Receipts(migration.bucket, self.plan.target)
        self.origins = migration.source_facts.names
        self._requests, self._versions = requests, Versions(migration, self.plan)
        # Exports of this run, which a retry picks up again.
        self.exported: dict[FeedName, Manifest] = {}
        # Partitions whose export did not load, to be exported anew and with more care.
        self.distrusted: set[FeedName] = set()
        # What this run has seen on the source, which outweighs any version.
        self.seen: dict[FeedName, Fingerprint] = {}
        # What this run has kept for `restore`, so that a retry does not keep it again.
        self.kept: set[Feed] = set()
        self._counting = threading.Lock()

    def look_at_source(
        self, plan: TablePlan, ids: Collection[str], instant: int | None = None
    ) -> dict[str, Fingerprint]:
        found = self.migration.source.fingerprints(plan, ids, instant=instant)
        self.seen |= {(plan.name, key): found.get(key, EMPTY) for key in ids}
        return found

    @contextmanager
    def claim(self, names: Collection[str] | None) -> Iterator[Claim]:
        with self.live.claim(names) as claim:
            # In this order: a seal that comes later takes the claim away.
            refuse_sealed(self.migration, self.plan.target.name)
            yield self._versions.stamping(claim, names)

    def exports(self, table: TableName) -> Exports:
        # An import that runs by itself keeps exports of the same tables in the same folder.
        root = "exports" if self.migration.settings.imports else "outgoing"
        return Exports(self.migration.bucket, table, root)

    def feeder(self, name: FeedName) -> Feeder | None:
        """None if the source no longer has it."""
        table, key = name
        plan = self.plan_of(table)
        partition = self.state.partitions.get(table, {}).get(key)
        return Feeder(plan, partition) if plan and partition else None

    def plan_of(self, table: TableName) -> TablePlan | None:
        return next((plan for plan in self.state.plans if plan.name == table), None)

    def plan_for(self, feed: Feed) -> TablePlan:
        """To read a stored export with, even if its table has left the source."""
        plan = self.plan_of(feed.table)
        if not plan and feed.shaping != self.plan.shaping_key:
            raise MigrationError(
                f"{feed.table} has left the source, and with it the SQL that its rows were "
                "written with, so they cannot be loaded again. `prune` lets them go."
            )
        return plan or self.plan

    def recorded_attempt(self, feeder: Feeder) -> str | None:
        request = self._requests.get(feeder.plan.name)
        return request.exports.get(feeder.partition.key) if request else None

    def must_export(self, feeder: Feeder) -> bool:
        request = self._requests.get(feeder.plan.name)
        return request is not None and request.must_export

    def must_reload(self, feeder: Feeder) -> bool:
        request = self._requests.get(feeder.plan.name)
        return request is not None and request.must_reload

    def is_suspect(self, feeder: Feeder) -> bool:
        request = self._requests.get(feeder.plan.name)
        return request is not None and feeder.partition.key in request.suspects

    def may_have_arrived(self, feeder: Feeder) -> bool:
        """For one that has no receipt: that may be lost, or be under an earlier partition key."""
        request = self._requests.get(feeder.plan.name)
        was_loaded = request is not None and feeder.partition.key in request.loaded
        return was_loaded or feeder.plan.name in self._rekeyed

    @cached_property
    def _rekeyed(self) -> set[TableName]:
        return {
            plan.name
            for plan in self.state.plans
            if (delivery := self.receipts.any_delivery(plan.name))
            and delivery.feed.partition_by != plan.source.partition_by
        }

    def is_losing_most_rows(self) -> bool:
        """Returns whether the partitions that are due, taken together, remove most of the table."""
        with self._counting:
            return self._is_losing_most_rows

    @cached_property
    def _is_losing_most_rows(self) -> bool:
        due = [
            Feeder(plan, partition)
            for plan in self.state.plans
            if plan.name in self._requests and not plan.source.skipped_changes
            for partition in self._requests[plan.name].partitions
        ]
        # Each test spares the next, dearer one. Stored rows can be many more than live rows.
        stored = {
            slot: s.rows for f in due for slot, s in self.state.watched(f.partition.id).items()
        }
        if len(due) < 2 or sum(stored.values()) * 10 < sum(
            s.rows for s in self.state.slots.values()
        ):
            return False
        receipts = self.receipts.read_for(None)
        held = {f.name: f.fingerprint.rows for r in receipts.values() for f in r.feeds}
        before = sum(held.values())
        at_stake = (min(held.get(f.name, 0), self._changed_keys(f, receipts)) for f in due)
        if not loses_most(before, before - int(sum(at_stake))):
            return False
        for plan in self.state.plans:
            own = [feeder.partition for feeder in due if feeder.plan is plan]
            counts = count_rows(self.migration.source, plan, own)
            held |= {(plan.name, key): rows for key, rows in counts.items()}
        return loses_most(before, sum(held.values()))

    def _changed_keys(self, feeder: Feeder, receipts: Mapping[str, Receipt]) -> float:
        """Returns how many rows the log says have changed, or infinity if it cannot tell."""
        plan, key = feeder.plan, feeder.partition.id
        position = plan.row_key and key in receipts and plan.position_in(receipts[key].position)
        if not (position and feeder.partition.position):
            return math.inf
        keys = self.migration.source.change_log().pending(plan, key, position)
        return math.inf if keys is None else keys

    def instant(self) -> int | None:
        return ttl_instant(self.state.plans)

    def is_same_source(self, origins: tuple[str, ...]) -> bool:
        return self.migration.source_record.knows(origins)


def feed_of(plan: TablePlan, manifest: Manifest, targets: set[str]) -> Feed:
    shaped = manifest if isinstance(manifest, ShapedExport) else None
    return Feed(
        table=manifest.table,
        partition=manifest.partition,
        partition_by=plan.source.partition_by,
        source_version=manifest.source_version,
        fingerprint=(shaped.export if shaped else manifest).fingerprint,
        shaping=shaped.shaping.key if shaped else "",
        shaped=shaped.fingerprint if shaped else None,
        rejected=shaped.rejected if shaped else None,
        attempt=manifest.attempt,
        base=manifest.base.attempt if manifest.base else "",
        targets=tuple(sorted(targets)),
    )
