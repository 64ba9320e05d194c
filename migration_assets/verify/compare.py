"""Compares values, and for a difference works out which side moved."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from migration_assets.clickhouse.digests import native
from migration_assets.clickhouse.digests.states import STATE_HASHES
from migration_assets.clickhouse.types import parse_type
from migration_assets.clickhouse.types.hashing import ignores_byte_order
from migration_assets.model.checksum import EMPTY, Checksum, by_partition, total
from migration_assets.model.commit_record import (
    CommitRecord,
    Lineage,
    as_loaded,
    is_current,
    lost_to_conflicts,
    rejected_rows_of,
)
from migration_assets.model.errors import MigrationError
from migration_assets.model.outcome import Comparison, Notice, Verified
from migration_assets.model.partition import Partition
from migration_assets.model.plan import TablePlan, ttl_instant
from migration_assets.model.table import TableName
from migration_assets.model.transforms import TransformedExport
from migration_assets.sources.base import Source
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.commit_records import CommitRecords
from migration_assets.staging.exports import Exports
from migration_assets.targets.base import LiveTable, Target, Transformer


def accounted(
    verified: Verified, lineages: Sequence[Lineage], commits: Mapping[str, CommitRecord]
) -> Verified:
    """Completes a verdict that was reached by way of the receipts."""
    if verified.verdict != "equal" or not lineages:
        return verified
    if not all(is_current(verified.plan, lineage) for lineage in lineages):
        comparison = Comparison(verified.comparison.expected, EMPTY)
        return replace(verified, comparison=comparison, verdict="settings changed")
    loaded = lineages[0].written - lost_to_conflicts(lineages[0], commits)
    return replace(
        verified,
        comparison=Comparison(loaded, loaded),
        rejected_rows=rejected_rows_of(lineages[0], commits),
    )


@dataclass(frozen=True)
class Expiry:
    """A receipt cannot say which rows have expired since, but the exports that it names can."""

    transformer: Transformer
    live: LiveTable
    bucket: Bucket
    plans: Sequence[TablePlan]
    instant: int

    def explained(self, commits: Mapping[str, CommitRecord]) -> set[str]:
        """The partitions that hold just what the TTL leaves of their exports."""
        lineages = {lineage for commit in commits.values() for lineage in commit.lineages}
        landings = {lineage: self._landing(lineage) for lineage in lineages}
        fields = self.plans[0].written
        found = by_partition(self.live.checksums(fields, commits, instant=self.instant))
        explained = set()
        for key, commit in commits.items():
            shard_checksums = [
                share for lineage in commit.lineages if (share := landings[lineage]) is not None
            ]
            expected = sum((share.get(key, EMPTY) for share in shard_checksums), EMPTY)
            if len(shard_checksums) == len(commit.lineages) and expected == found.get(key, EMPTY):
                explained.add(key)
        return explained

    def _landing(self, lineage: Lineage) -> dict[str, Checksum] | None:
        plan = next((plan for plan in self.plans if plan.name == lineage.table), self.plans[0])
        export = Exports(self.bucket, lineage.table).intact(lineage.partition, lineage.attempt)
        if not export or not export.is_comparable or not is_current(plan, lineage):
            return None
        if not export.rows_in_files:
            return {}
        return self.transformer.landing(plan, as_loaded(plan, lineage, export), self.instant)


Member = tuple[TablePlan, Partition]
_Name = tuple[TableName, str]


@dataclass(frozen=True)
class Comparer:
    """For one target table and the plans of all that feed it."""

    source: Source
    live: LiveTable
    bucket: Bucket
    plans: Sequence[TablePlan]
    target: Target

    def aligned(self, members: Sequence[Member]) -> list[Verified]:
        """For source partitions that land in the target partition of their own id."""
        instant, ids = ttl_instant(self.plans), {partition.id for _, partition in members}
        expected = self._on_source(members, None if self._is_transformed else instant)
        found = by_partition(self.live.checksums(self.plans[0].written, ids, instant=instant))
        verdicts = []
        for key in sorted(ids):
            group = [member for member in members if member[1].id == key]
            whole = Comparison(
                total(expected[plan.name, key] for plan, _ in group), found.get(key, EMPTY)
            )
            verdicts += self._judge(group, expected, whole, key)
        equal = [(v.plan, v.partition) for v in verdicts if v.verdict == "equal"]
        self._compare_states(equal, {partition.id for _, partition in equal}, instant)
        return verdicts

    def repartitioned(
        self, members: Sequence[Member], *, is_partial: bool
    ) -> list[Verified | Notice]:
        """For all the source partitions of a table that is partitioned its own way."""
        instant, ids = (
            ttl_instant(self.plans),
            {shard_partition.partition for shard_partition in self.live.shard_partitions()},
        )
        expected = self._on_source(members, None if self._is_transformed else instant)
        found = self.live.checksums(self.plans[0].written, ids, instant=instant)
        whole = Comparison(total(expected.values()), total(found.values()))
        outcomes: list[Verified | Notice] = [*self._judge(members, expected, whole, None)]
        if whole.equal:
            self._compare_states(members, ids, instant)
        if (self._is_transformed or not whole.equal) and not is_partial:
            commits = self._commits.read_for(None)
            names = {(plan.name, partition.id) for plan, partition in members}
            if extra := [
                k
                for k in ids
                if k not in commits or any(f.name not in names for f in commits[k].lineages)
            ]:
                message = (
                    f"Target partition {', '.join(sorted(extra)[:10])} holds rows that the source "
                    "does not."
                )
                outcomes.append(Notice(self.plans[0].name, message, is_difference=True))
        return outcomes

    def appended(self, plan: TablePlan, partition: Partition) -> Verified:
        """Other rows share the table, so the export stands in for ours: source, export, target."""
        now = self._on_source([(plan, partition)], None)[plan.name, partition.id]
        delivery = self._commits.delivery(plan.name, partition.id)
        if delivery is None:
            return Verified(plan, partition, Comparison(now, EMPTY), "not loaded")
        lineage = delivery.lineage
        if not is_current(plan, lineage):
            return Verified(plan, partition, Comparison(now, EMPTY), "settings changed")
        manifest = Exports(self.bucket, plan.name).intact(partition.id, lineage.attempt)
        if manifest is None:
            raise MigrationError("The export of the appended rows is gone. `run` makes another.")
        manifest = as_loaded(plan, lineage, manifest)
        if isinstance(manifest, TransformedExport):
            manifest = replace(manifest, displaced=self._commits.displaced(plan, lineage))
        present = Comparison(
            *self.live.rows_present(manifest, lineage.targets, instant=ttl_instant(self.plans))
        )
        if not present.equal:
            return Verified(plan, partition, present, "copy is wrong")
        comparison = Comparison(now, lineage.checksum)
        verified = Verified(
            plan, partition, comparison, "equal" if comparison.equal else "source moved on"
        )
        return accounted(verified, [lineage], {})

    @property
    def _is_transformed(self) -> bool:
        """Then only the receipts connect the source's values with the target's."""
        return any(plan.transforms for plan in self.plans)

    @property
    def _commits(self) -> CommitRecords:
        return CommitRecords(self.bucket, self.plans[0].target)

    def _on_source(self, members: Sequence[Member], instant: int | None) -> dict[_Name, Checksum]:
        found: dict[_Name, Checksum] = {}
        for plan in self.plans:
            if ids := [partition.id for own, partition in members if own.name == plan.name]:
                checksums = self.source.checksums(plan, ids, instant=instant)
                found |= {(plan.name, key): checksums.get(key, EMPTY) for key in ids}
        return found

    def _compare_states(
        self, members: Sequence[Member], ids: Collection[str], instant: int | None
    ) -> None:
        """Raises if rows with equal checksums have aggregate states that read differently."""
        plan = self.plans[0]
        columns = [f.name for f in plan.written if ignores_byte_order(parse_type(f.type))]
        if not (members and columns) or plan.scheme != native.SCHEME or self._is_transformed:
            return

        def agree(scheme: str) -> bool:
            plans = [replace(own, scheme=scheme) for own in self.plans]
            expected = replace(self, plans=plans)._on_source(members, instant)
            found = self.target.open(plans[0]).checksums(plan.written, ids, instant=instant)
            return total(expected.values()) == total(found.values())

        if any(map(agree, STATE_HASHES)):
            return
        if not agree(native.SCHEME):
            raise MigrationError("It was written to while it was being compared. Try again.")
        raise MigrationError(
            f"The aggregate states in {', '.join(columns)} give other results on the target than "
            f"on the source. Copy them again with `run --reload --table {plan.name}`."
        )

    def _judge(
        self,
        members: Sequence[Member],
        expected: Mapping[_Name, Checksum],
        whole: Comparison,
        key: str | None,
    ) -> list[Verified]:
        if whole.equal and not self._is_transformed:
            shard_checksums = [expected[plan.name, partition.id] for plan, partition in members]
            return [
                Verified(*member, Comparison(own, own), "equal")
                for member, own in zip(members, shard_checksums, strict=True)
            ]
        commits = self._commits.read_for(key)
        altered = self._altered(commits)
        lineages: dict[_Name, dict[str, Lineage]] = defaultdict(dict)
        for commit in commits.values():
            for lineage in commit.lineages:
                lineages[lineage.name][commit.partition] = lineage
        if ttl_instant(self.plans) and not self._is_transformed:
            expected = self._on_source(members, None)
        verdicts = []
        for plan, partition in members:
            name = plan.name, partition.id
            verdict = _trace(plan, partition, expected[name], lineages[name], altered)
            verdict = accounted(verdict, list(lineages[name].values()), commits)
            if plan.one_to_one and not (plan.rows_may_combine and verdict.verdict == "equal"):
                has_rows = verdict.verdict == "not loaded" and whole.found.rows
                wrong = verdict.verdict == "equal" or has_rows
                verdict = Verified(
                    plan, partition, whole, "copy is wrong" if wrong else verdict.verdict
                )
            elif key and key not in commits and whole.found.rows:
                verdict = Verified(plan, partition, Comparison(EMPTY, whole.found), "copy is wrong")
            verdicts.append(verdict)
        return verdicts

    def _altered(self, commits: Mapping[str, CommitRecord]) -> dict[str, Comparison]:
        """Live partitions that no longer hold what was published."""
        found = by_partition(self.live.checksums(self.plans[0].written, commits))
        comparisons = {k: Comparison(r.checksum, found.get(k, EMPTY)) for k, r in commits.items()}
        altered = {
            key: comparison for key, comparison in comparisons.items() if not comparison.equal
        }
        if altered and self._is_transformed and (instant := ttl_instant(self.plans)):
            expiry = Expiry(self.target.transformer(), self.live, self.bucket, self.plans, instant)
            for key in expiry.explained({key: commits[key] for key in altered}):
                del altered[key]
        return altered


def _trace(
    plan: TablePlan,
    partition: Partition,
    now: Checksum,
    lineages: Mapping[str, Lineage],
    altered: Mapping[str, Comparison],
) -> Verified:
    """Follows the rows by their receipts: from the source to an export, and on to the target."""
    if not lineages:
        return Verified(
            plan, partition, Comparison(now, EMPTY), "equal" if now == EMPTY else "not loaded"
        )
    if any(lineage.transforms != plan.transforms_key for lineage in lineages.values()):
        return Verified(plan, partition, Comparison(now, EMPTY), "settings changed")
    has_moved = any(
        lineage.source_version != plan.version_of(partition.version)
        for lineage in lineages.values()
    )
    for key in lineages.keys() & altered.keys():
        # Expiry alters a partition too, so there the source's version decides.
        return Verified(
            plan,
            partition,
            altered[key],
            "source moved on" if plan.has_ttl and has_moved else "copy is wrong",
        )
    for lineage in lineages.values():
        if lineage.checksum != now:
            return Verified(plan, partition, Comparison(now, lineage.checksum), "source moved on")
        if not lineages.keys() >= set(lineage.targets):
            return Verified(plan, partition, Comparison(now, EMPTY), "not loaded")
    return Verified(plan, partition, Comparison(now, now), "equal")
