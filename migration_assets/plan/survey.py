"""Both sides as their metadata shows them now, and what that leaves to do."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from migration_assets.clickhouse.canonical_sql import canonical
from migration_assets.clickhouse.quoting import identifier
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError, TransientError, UsageError
from migration_assets.model.hashing import short_hash
from migration_assets.model.partition import Partition, PartitionState, ShardPartition
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.model.table import Table, TableName
from migration_assets.plan.planner import Planner, target_name
from migration_assets.sources.base import Choice

MAX_PARTITIONS = 25_000


@dataclass(frozen=True)
class Record:
    """What the orchestrator remembers of a partition's last load."""

    partition: str = ""  # its id; empty if it was never loaded
    source_version: str = ""
    target_version: str = ""
    loaded_at: int = 0
    # Whether checks ran after that load, and passed.
    passed: bool = False
    failed: bool = False

    @property
    def is_suspect(self) -> bool:
        """A check that is merely planned says nothing against a partition never loaded."""
        return self.failed or (bool(self.partition) and not self.passed)


def target_version(
    plan: TablePlan, shard_partitions: Mapping[ShardPartition, PartitionState]
) -> str:
    """Of the slots that one source partition's record watches: see `TargetState.watched`."""
    # The `schema` check must be made again when a difference comes or goes.
    differences = [difference.item for difference in plan.definition_differences]
    if plan.mode is Mode.APPEND:
        return short_hash(plan.target.uuid, bool(shard_partitions), *differences)
    identity = plan.target.uuid if plan.target.engine.has_parts else ""
    versions = sorted(
        (*shard_partition, state.version) for shard_partition, state in shard_partitions.items()
    )
    return short_hash(identity, plan.target_shape, versions, *_row_rules(plan), *differences)


def _row_rules(plan: TablePlan) -> list[str]:
    """The target's TTLs and defaults that decide what its parts read as."""
    columns = plan.target.columns
    # Under another TTL, other rows count: those that the old one expired may be missing.
    rules = [plan.target.ttl, *(column.ttl for column in columns)]
    # A part that is older than a column reads its default. `recipe` has ClickHouse's defaults.
    if any(column.native_type for column in plan.source.columns):
        written = {field.name for field in plan.written}
        rules += [
            f"{identifier(c.name)} = {c.default}"
            for c in columns
            if c.default and c.name in written
        ]
    return [canonical(rule) for rule in rules if rule]


def group_by_partition(
    shard_partitions: Mapping[ShardPartition, PartitionState],
) -> dict[str, dict[ShardPartition, PartitionState]]:
    grouped: dict[str, dict[ShardPartition, PartitionState]] = defaultdict(dict)
    for shard_partition, state in shard_partitions.items():
        grouped[shard_partition.partition][shard_partition] = state
    return grouped


@dataclass
class TargetState:
    """One target table, and the source tables that feed it."""

    plans: list[TablePlan]
    # Those that the configuration chooses, by id.
    partitions: dict[TableName, dict[str, Partition]]
    shard_partitions: dict[ShardPartition, PartitionState]
    # Whether the configuration leaves some of the source's partitions out.
    is_partial: bool = False

    @property
    def plan(self) -> TablePlan:
        return self.plans[0]

    @property
    def aligned(self) -> bool:
        return all(plan.aligned for plan in self.plans)

    @cached_property
    def _by_partition(self) -> dict[str, dict[ShardPartition, PartitionState]]:
        return group_by_partition(self.shard_partitions)

    def watched(self, partition: str) -> Mapping[ShardPartition, PartitionState]:
        """Where the ids differ, only the receipts know which slots a partition feeds."""
        return self._by_partition.get(partition, {}) if self.aligned else self.shard_partitions

    def stale(
        self, plan: TablePlan, records: Mapping[TableName, Mapping[str, Record]]
    ) -> list[Partition]:
        """A comparison of versions, so no failure or lost cursor can skip a change."""
        if plan.definition.affects_rows:
            return list(self.partitions[plan.name].values())
        own = records.get(plan.name, {})
        whole = "" if self.aligned else target_version(self.plan, self.shard_partitions)
        # Any one record that saw the table as it is now vouches for all its feeders.
        seen_whole = whole and any(
            record.target_version == whole
            for source_partition in self.plans
            for record in records.get(source_partition.name, {}).values()
        )

        def is_fresh(partition: Partition) -> bool:
            record = own.get(partition.key)
            if (
                not record
                or not record.passed
                or record.source_version != plan.version_of(partition.version)
            ):
                return False
            if whole:
                return bool(seen_whole)
            return record.target_version == target_version(self.plan, self.watched(partition.id))

        return [p for p in self.partitions[plan.name].values() if not is_fresh(p)]

    @property
    def only_on_target(self) -> list[str]:
        """Target partitions that no source partition feeds, where metadata can tell."""
        if not self.aligned or self.is_partial or self.plan.mode is Mode.APPEND:
            return []
        fed = {key for partitions in self.partitions.values() for key in partitions}
        return sorted(self._by_partition.keys() - fed)


@dataclass
class Survey:
    targets: list[TargetState] = field(default_factory=list)
    # Tables that cannot move as things stand.
    problems: dict[TableName, MigrationError] = field(default_factory=dict)
    partitions: dict[TableName, dict[str, Partition]] = field(default_factory=dict)
    choices: dict[TableName, Choice] = field(default_factory=dict)


def survey(migration: Migration, catalogue: Catalogue, names: Collection[TableName]) -> Survey:
    """Of the named tables and of any others in the catalogue that share a target with them."""
    migration.check_staging_folder()
    source_partitions: dict[TableName, list[Table]] = defaultdict(list)
    for table in catalogue.tables.values():
        source_partitions[target_name(migration, table)].append(table)
    source_partitions = {
        t: tables for t, tables in source_partitions.items() if any(s.name in names for s in tables)
    }
    listed = migration.source.partitions(
        [table for tables in source_partitions.values() for table in tables]
    )
    existing = migration.target.describe(source_partitions)
    shard_partitions = migration.target.shard_partitions(
        [t for t in existing.values() if isinstance(t, Table)]
    )
    found = Survey(
        problems={n: MigrationError(p) for n, p in catalogue.problems.items() if n in names}
    )
    broken = {migration.settings.target_of(name): name for name in catalogue.problems}
    planner = Planner(migration)
    for name, sources in source_partitions.items():
        try:
            found.choices |= {s.name: _chosen(migration, s.name, listed[s.name]) for s in sources}
            chosen = {source.name: found.choices[source.name].partitions for source in sources}
            found.partitions |= chosen
            if name in broken:
                raise MigrationError(
                    f"It shares its target with {broken[name]}, which cannot move."
                )
            if isinstance(target := existing.get(name), str):
                raise MigrationError(target)
            plans = planner.plan(sources, target)
            if not migration.settings.imports:
                shard_partitions |= migration.target.shard_partitions([plans[0].target])
        except TransientError:
            raise
        except MigrationError as error:
            found.problems |= {source.name: error for source in sources}
        else:
            entries = [migration.settings.entry_for(source.name) for source in sources]
            is_partial = any(entry and entry.partitions for entry in entries)
            found.targets.append(
                TargetState(plans, chosen, shard_partitions.get(name, {}), is_partial)
            )
    return found


def _chosen(migration: Migration, name: TableName, listed: dict[str, Partition]) -> Choice:
    entry = migration.settings.entry_for(name)
    if choice := migration.source.choose(name, listed):
        listed = choice.partitions
    elif entry and entry.partitions and not entry.is_whole:
        wanted = set(entry.partitions)
        listed = {key: p for key, p in listed.items() if not wanted.isdisjoint(p.names)}
        absent = wanted - {known for partition in listed.values() for known in partition.names}
        if absent and entry.pattern.exact_name:
            raise UsageError(f"{name} has no partition {min(absent)}. Correct `partitions`.")
    if len(listed) > MAX_PARTITIONS:
        raise MigrationError(
            f"{name} has {len(listed):,} partitions; the limit is {MAX_PARTITIONS:,}. "
            "Choose some with `partitions`."
        )
    return choice or Choice(listed)
