"""Works out which rows of one target table differ from its sources'."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from migration_assets.clickhouse.row_sets import RowSet
from migration_assets.clickhouse.sql.text import columns_in
from migration_assets.load.checksum_upgrade import upgrade_checksums
from migration_assets.load.export import temporary_exports
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.cdc import STORED_HASH
from migration_assets.model.checksum import EMPTY, Checksum, by_partition, total
from migration_assets.model.difference import DifferingPartition, TableDifference
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.outcome import Verified
from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.model.plan import Mode, TablePlan, ttl_instant
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.survey import SourcePartition, TargetState, survey
from migration_assets.sources.base import SupportsQueries
from migration_assets.targets.capabilities import RowReader
from migration_assets.verify.compare import source_checksums
from migration_assets.verify.row_search import Sides, bisect, differing_rows
from migration_assets.verify.transforms import as_written

_SAMPLE_ROWS = 5
_SAMPLES_PER_TABLE = 3


def differences(
    migration: Migration, catalogue: Catalogue, scope: Scope, state_store: StateStore, limit: int
) -> list[TableDifference]:
    """Finds up to `limit` differing rows of each target table in scope."""
    found = migration.retrying(lambda: survey(migration, catalogue, scope.tables))
    upgrade_checksums(migration, found)
    for error in found.problems.values():
        raise error
    if not found.targets:
        raise UsageError(f"{min(scope.tables)} stores no rows to compare. Name a table.")
    scope.narrow(found, state_store)

    def compare(state: TargetState) -> TableDifference:
        ids = {own.id for own in scope.source_partitions(state)} if scope.partitions else None
        return migration.retrying(partial(Differ(migration, state).compare, ids, limit))

    return [compare(state) for state in found.targets]


class Sampler:
    """The source of the sample rows that a table's first failed checks show."""

    def __init__(self, migration: Migration, state: TargetState) -> None:
        self._migration, self._state = migration, state
        # Where partitions do not line up, every sample would be of the whole table.
        self._turns = iter(range(_SAMPLES_PER_TABLE if state.aligned else 1))

    def illustrate(self, verified: Verified) -> Verified:
        """Adds a few of the rows that differ to a failed check, while turns are left."""
        if verified.verdict == "copy is wrong" and next(self._turns, None) is not None:
            # The check has failed either way.
            with suppress(MigrationError):
                differ = Differ(self._migration, self._state)
                sample = differ.compare({verified.partition.id}, _SAMPLE_ROWS).rows
                return replace(verified, sample=tuple(sample))
        return verified


class Differ:
    """The search for the rows in which one target table differs from its sources."""

    def __init__(self, migration: Migration, state: TargetState) -> None:
        self._migration, self._state, self._plan = migration, state, state.plan
        self._live = migration.target.open(state.plan)
        self._instant = ttl_instant(state.plans)
        self._appends = state.plan.mode is Mode.APPEND

    def compare(self, ids: Collection[str] | None, limit: int) -> TableDifference:
        """Compares the source partitions with these ids, or with None everything."""
        plan, state = self._plan, self._state
        if plan.statements:
            lack = "lags the source's columns" if plan.target.uuid else "does not exist"
            raise MigrationError(f"{plan.target.name} {lack} on the target. Use `run` first.")
        result = TableDifference(", ".join(str(p.name) for p in state.plans), str(plan.target.name))
        if ids is not None and not (state.aligned or self._appends):
            result.notes.append("The target is partitioned its own way, so all of it is compared.")
            ids = None
        chosen = [own for own in state.source_partitions if ids is None or own.id in ids]
        held = {shard.partition for shard in self._live.shard_partitions()}
        if state.aligned and (ids is not None or state.is_partial):
            held &= {own.id for own in chosen}
        with ExitStack() as cleanup:
            sides = self._in_place(chosen, held) or self._exported(chosen, held, cleanup, result)
            self._fill(result, sides if state.aligned else sides.labelled(WHOLE_TABLE), limit)
        if plan.keeps_unmerged and plan.source.engine.sign and (state.aligned or result.is_equal):
            self._compare_cancels(chosen, held, result)
        if not result.is_equal and plan.rows_may_combine:
            result.notes.append(
                f"The target's {plan.target.engine.name} may rightly fold rows that the source "
                "keeps apart. `verify` allows for that."
            )
        return result

    def _in_place(self, chosen: list[SourcePartition], held: set[str]) -> Sides | None:
        """Returns both sides' own rows, if the source can be queried for what the target has."""
        source, on_source = self._migration.source, list[RowSet]()
        if self._appends or self._state.is_transformed or not isinstance(source, SupportsQueries):
            return None
        for plan in self._state.plans:
            ids = [own.id for own in chosen if own.plan is plan]
            if (rows := source.row_sets(plan, ids, instant=self._instant)) is None:
                return None
            on_source += rows
        return Sides(on_source, RowReader.of(self._live).row_sets(held, instant=self._instant))

    def _exported(
        self,
        chosen: list[SourcePartition],
        held: set[str],
        cleanup: ExitStack,
        result: TableDifference,
    ) -> Sides:
        """Lets fresh exports, which the target reads, stand in for the source."""
        migration, state, reader = self._migration, self._state, RowReader.of(self._live)
        if not (self._appends or state.is_transformed):
            equal = self._equal_checksums(chosen, held)
            result.source_rows += total(equal.values()).rows
            chosen, held = [own for own in chosen if own.id not in equal], held - equal.keys()
        exports = [
            export
            for plan in state.plans
            for export in cleanup.enter_context(temporary_exports(migration, plan, chosen))
        ]
        displaced = []
        if state.is_transformed:
            exports, lost = as_written(migration, state.plans, exports, held)
            displaced = [reader.displaced_rows(key, rows) for key, rows in lost.items()]
        source = [reader.staged_rows(export, instant=self._instant) for export in exports]
        target = reader.row_sets(held, instant=self._instant)
        if self._plan.row_key:
            source, target = ([*map(_without_row_hash, side)] for side in (source, target))
        if self._appends:
            result.notes.append("Other rows share the target, so only missing ones are shown.")
            target = [_among(rows, source) for rows in target] if source else []
        return Sides(source, [*target, *displaced])

    def _equal_checksums(
        self, chosen: list[SourcePartition], held: set[str]
    ) -> dict[str, Checksum]:
        """Returns, by id, the checksum of each partition in which both sides agree."""
        expected, instant = dict.fromkeys(held, EMPTY), self._instant
        on_source = source_checksums(self._migration, self._state.plans, chosen, instant)
        for (_, key), checksum in on_source.items():
            expected[key] = expected.get(key, EMPTY) + checksum
        found = by_partition(self._live.checksums(self._plan.fields, held, instant=instant))
        if self._state.aligned:
            return {key: own for key, own in expected.items() if own == found.get(key, EMPTY)}
        return expected if total(expected.values()) == total(found.values()) else {}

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
        self, chosen: list[SourcePartition], held: set[str], result: TableDifference
    ) -> None:
        """Adds the partitions that differ only in cancel rows, which FINAL hides."""
        named = {partition.partition for partition in result.partitions}
        chosen = [own for own in chosen if own.key not in named]
        held = {key for key in held if self._name(key) not in named}
        differing = ({own.id for own in chosen} | held) - self._equal_checksums(chosen, held).keys()
        if others := [self._name(key) for key in sorted(differing)]:
            result.partitions += [DifferingPartition(key, 0, 0) for key in others]
            result.notes.append(
                f"In {', '.join(others)}, the difference is in cancel rows that match no state row."
            )

    def _name(self, key: str) -> str:
        own = (listed[key] for listed in self._state.partitions.values() if key in listed)
        return next((partition.key for partition in own), key)


def _key_of(plan: TablePlan) -> list[str]:
    """Returns the copied columns of the unique key, the source's key or else the target's."""
    renamed = {column.source_name: column.target_name for column in plan.columns}
    key = (
        set(plan.unique_key)
        or {renamed[name] for name in columns_in(plan.source.order_by, renamed)}
        or columns_in(plan.target.replacing_key or plan.target.order_by, renamed.values())
    )
    names = [name for name in renamed.values() if name in key]
    return names if len(names) < len(renamed) else []


def _without_row_hash(rows: RowSet) -> RowSet:
    # The stored hash is none of the user's values, and an earlier scheme may have written it.
    return replace(rows, values={name: v for name, v in rows.values.items() if name != STORED_HASH})


def _among(rows: RowSet, exported: Sequence[RowSet]) -> RowSet:
    hashes = " UNION ALL ".join(f"SELECT {own.row_hash} {own.clauses(own.ids)}" for own in exported)
    return replace(
        rows,
        settings={**exported[0].settings, **rows.settings},
        clauses=lambda ids: f"{rows.clauses(ids)} AND {rows.row_hash} IN ({hashes})",
    )
