"""Works out which rows of one target table differ from its sources'."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from migration_assets.clickhouse.row_sets import RowSet
from migration_assets.clickhouse.sql_text import columns_in
from migration_assets.load.checksum_upgrade import upgrade_checksums
from migration_assets.load.export import temporary_exports
from migration_assets.load.job import SourcePartition
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.cdc import DIGEST
from migration_assets.model.checksum import EMPTY, by_partition, total
from migration_assets.model.commit_record import as_loaded
from migration_assets.model.difference import DifferingPartition, TableDifference
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Verified
from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.model.plan import Mode, TablePlan, ttl_instant
from migration_assets.model.transforms import RejectedRows, TransformedExport
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.survey import TargetState, survey
from migration_assets.staging.commit_records import CommitRecords
from migration_assets.verify.row_search import Sides, bisect, differing_rows

_SAMPLE_ROWS = 5
_SAMPLES_PER_TABLE = 3


def differences(
    migration: Migration, catalogue: Catalogue, scope: Scope, state_store: StateStore, limit: int
) -> list[TableDifference]:
    found = migration.retrying(lambda: survey(migration, catalogue, scope.tables))
    upgrade_checksums(migration, found)
    for error in found.problems.values():
        raise error
    if not found.targets:
        raise UsageError(f"{min(scope.tables)} stores no rows to compare. Name a table.")
    scope.narrow(found, state_store)

    def compare(state: TargetState) -> TableDifference:
        chosen = (scope.choose(p.name, state.partitions[p.name].values()) for p in state.plans)
        ids = {partition.id for partitions in chosen for partition in partitions}
        differ = Differ(migration, state)
        return migration.retrying(lambda: differ.compare(ids if scope.partitions else None, limit))

    return [compare(state) for state in found.targets]


class Sampler:
    """Adds a few of the rows that differ to a table's first failed checks."""

    def __init__(self, migration: Migration, state: TargetState) -> None:
        self._migration, self._state = migration, state
        # Where partitions do not line up, every sample would be of the whole table.
        self._turns = iter(range(_SAMPLES_PER_TABLE if state.aligned else 1))

    def illustrate(self, verified: Verified) -> Verified:
        if verified.verdict == "copy is wrong" and next(self._turns, None) is not None:
            # The check has failed either way.
            with suppress(MigrationError):
                differ = Differ(self._migration, self._state)
                sample = differ.compare({verified.partition.id}, _SAMPLE_ROWS).rows
                return replace(verified, sample=tuple(sample))
        return verified


class Differ:
    def __init__(self, migration: Migration, state: TargetState) -> None:
        self._migration, self._state, self._plan = migration, state, state.plan
        self._live = migration.target.open(state.plan)
        self._instant = ttl_instant(state.plans)
        self._appends = state.plan.mode is Mode.APPEND
        self._is_transformed = any(plan.transforms for plan in state.plans)

    def compare(self, ids: Collection[str] | None, limit: int) -> TableDifference:
        """Of the source partitions with these ids, or with None of everything."""
        plan, state = self._plan, self._state
        if plan.statements:
            lack = "lags the source's columns" if plan.target.uuid else "does not exist"
            raise MigrationError(f"{plan.target.name} {lack} on the target. Use `run` first.")
        result = TableDifference(", ".join(str(p.name) for p in state.plans), str(plan.target.name))
        if ids is not None and not (state.aligned or self._appends):
            result.notes.append("The target is partitioned its own way, so all of it is compared.")
            ids = None
        source_partitions = [
            SourcePartition(own, partition)
            for own in state.plans
            for partition in state.partitions[own.name].values()
            if ids is None or partition.id in ids
        ]
        held = {shard_partition.partition for shard_partition in self._live.shard_partitions()}
        if state.aligned and (ids is not None or state.is_partial):
            held &= {source_partition.id for source_partition in source_partitions}
        with ExitStack() as exports:
            sides = self._sides(source_partitions, held, exports, result)
            self._fill(result, sides, limit)
        if plan.keeps_unmerged and plan.source.engine.sign and (state.aligned or result.is_equal):
            self._compare_cancels(source_partitions, held, result)
        if not result.is_equal and plan.rows_may_combine:
            result.notes.append(
                f"The target's {plan.target.engine.name} may rightly fold rows that the source "
                "keeps apart. `verify` allows for that."
            )
        return result

    def _sides(
        self,
        source_partitions: list[SourcePartition],
        held: set[str],
        exports: ExitStack,
        result: TableDifference,
    ) -> Sides:
        migration, source = self._migration, list[RowSet]()
        for plan in self._state.plans:
            ids = [
                source_partition.id
                for source_partition in source_partitions
                if source_partition.plan is plan
            ]
            own = migration.source.row_sets(plan, ids, instant=self._instant)
            if own is None or self._appends or plan.transforms:
                break
            source += own
        else:
            return self._labelled(source, self._live.row_sets(held, instant=self._instant))
        if not (self._appends or self._is_transformed):
            equal = self._equal_already(source_partitions, held, result)
            source_partitions, held = (
                [f for f in source_partitions if f.partition.id not in equal],
                held - equal,
            )
        manifests = [
            manifest
            for plan in self._state.plans
            for manifest in exports.enter_context(
                temporary_exports(migration, plan, source_partitions)
            )
        ]
        displaced: list[RowSet] = []
        if self._is_transformed:
            manifests, displaced = self._as_written(manifests, held)
        source = [self._live.staged_rows(m, instant=self._instant) for m in manifests]
        target = self._live.row_sets(held, instant=self._instant)
        if self._plan.row_key:
            source, target = ([*map(_without_row_hash, side)] for side in (source, target))
        if self._appends:
            result.notes.append("Other rows share the target, so only missing ones are shown.")
            target = [_among(rows, source) for rows in target] if source else []
        return self._labelled(source, [*target, *displaced])

    def _as_written(
        self, exports: Sequence[Manifest], held: set[str]
    ) -> tuple[list[Manifest], list[RowSet]]:
        """Through the table's expressions, and with the rows that are rightly not on the target."""
        commits = CommitRecords(self._migration.bucket, self._plan.target)
        published = {} if self._appends else commits.read_for(None)
        lineages = {
            lineage.name: lineage for commit in published.values() for lineage in commit.lineages
        }
        sets: dict[str, Sequence[RejectedRows]] = {
            k: (r.displaced,) for k, r in published.items() if r.displaced and k in held
        }
        plans, transformed = {plan.name: plan for plan in self._state.plans}, []
        for export in exports:
            plan, lineage = plans[export.table], lineages.get((export.table, export.partition))
            if self._appends and (delivery := commits.delivery(export.table, export.partition)):
                lineage = delivery.lineage
                if lost := commits.displaced(plan, lineage):
                    sets[export.partition] = lost
            if lineage and lineage.attempt:
                # ${exported_at} comes from the attempt.
                transformed.append(
                    as_loaded(plan, lineage, replace(export, attempt=lineage.attempt))
                )
            else:
                transformed.append(
                    TransformedExport.of(export, plan.transforms) if plan.transforms else export
                )
        return transformed, [self._live.displaced_rows(key, lost) for key, lost in sets.items()]

    def _labelled(self, source: Sequence[RowSet], target: Sequence[RowSet]) -> Sides:
        if self._state.aligned:
            return Sides(source, target)
        return Sides(*([replace(r, label=WHOLE_TABLE) for r in side] for side in (source, target)))

    def _equal_already(
        self, source_partitions: list[SourcePartition], held: set[str], result: TableDifference
    ) -> set[str]:
        """Partitions whose checksums agree. They need no export."""
        expected = dict.fromkeys(
            {source_partition.id for source_partition in source_partitions} | held, EMPTY
        )
        for plan in self._state.plans:
            ids = [
                source_partition.id
                for source_partition in source_partitions
                if source_partition.plan is plan
            ]
            own = self._migration.source.checksums(plan, ids, instant=self._instant)
            expected |= {key: expected[key] + checksum for key, checksum in own.items()}
        shard_checksums = self._live.checksums(self._plan.fields, held, instant=self._instant)
        if self._state.aligned:
            found = by_partition(shard_checksums)
            equal = {key for key, own in expected.items() if own == found.get(key, EMPTY)}
        else:
            equal = (
                set(expected)
                if total(expected.values()) == total(shard_checksums.values())
                else set()
            )
        result.source_rows += sum(expected[key].rows for key in equal)
        return equal

    def _fill(self, result: TableDifference, sides: Sides, limit: int) -> None:
        found = bisect(sides, 2 * limit)
        if self._appends:
            # Further copies of our rows may be someone else's.
            found.surplus = {place: count for place, count in found.surplus.items() if count > 0}
            if found.is_complete:
                found.differing = {place.partition for place in found.surplus}
        key = () if self._appends else _key_of(self._plan)
        rows, result.is_complete = differing_rows(sides, found, key, limit)
        result.source_rows += found.source_rows.total()
        result.partitions = [
            DifferingPartition(self._name(k), found.source_rows[k], found.target_rows[k])
            for k in sorted(found.differing)
        ]
        shows_values = self._migration.settings.show_values
        result.rows = [
            replace(r if shows_values else r.without_values(), partition=self._name(r.partition))
            for r in rows
        ]

    def _compare_cancels(
        self, source_partitions: list[SourcePartition], held: set[str], result: TableDifference
    ) -> None:
        """Checksums also cover the cancel rows that FINAL hides."""
        named = {partition.partition for partition in result.partitions}
        source_partitions = [
            source_partition
            for source_partition in source_partitions
            if source_partition.key not in named
        ]
        held = {key for key in held if self._name(key) not in named}
        equal = self._equal_already(source_partitions, held, replace(result))
        if others := [
            *map(self._name, sorted(({f.partition.id for f in source_partitions} | held) - equal))
        ]:
            result.partitions += [DifferingPartition(key, 0, 0) for key in others]
            result.notes.append(
                f"In {', '.join(others)}, the difference is in cancel rows that match no state row."
            )

    def _name(self, key: str) -> str:
        own = (listed[key] for listed in self._state.partitions.values() if key in listed)
        return next((partition.key for partition in own), key)


def _key_of(plan: TablePlan) -> list[str]:
    """The copied columns of the source's key, or else of the target's."""
    renamed = {column.source_name: column.target_name for column in plan.columns}
    key = {renamed[name] for name in columns_in(plan.source.order_by, renamed)}
    key = (
        set(plan.unique_key)
        or key
        or columns_in(plan.target.replacing_key or plan.target.order_by, renamed.values())
    )
    names = [name for name in renamed.values() if name in key]
    return names if len(names) < len(renamed) else []


def _without_row_hash(rows: RowSet) -> RowSet:
    """The stored hash is none of the user's values, and an earlier scheme may have written it."""
    return replace(rows, values={name: v for name, v in rows.values.items() if name != DIGEST})


def _among(rows: RowSet, exported: Sequence[RowSet]) -> RowSet:
    digests = " UNION ALL ".join(
        f"SELECT {own.row_hash} {own.clauses(own.ids)}" for own in exported
    )
    return replace(
        rows,
        settings={**exported[0].settings, **rows.settings},
        clauses=lambda ids: f"{rows.clauses(ids)} AND {rows.row_hash} IN ({digests})",
    )
