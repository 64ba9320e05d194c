"""Brings the target up to date: first load, resume and catch-up alike."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from migration_assets.load.cdc_ddl import rename_targets, retire
from migration_assets.load.checksum_upgrade import upgrade_checksums
from migration_assets.load.column_sums import summed_columns
from migration_assets.load.ddl import record_definitions
from migration_assets.load.driver import Work, move
from migration_assets.load.export import remove_stale_files
from migration_assets.load.hooks import Hooks
from migration_assets.load.job import Request
from migration_assets.load.objects import move_with_objects
from migration_assets.load.source_change import refuse_replaced_source
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError, TransientError, UsageError
from migration_assets.model.outcome import Failed, Notice, Outcome
from migration_assets.model.partition import Partition
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.model.table import TableName
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.survey import Record, Survey, TargetState, survey
from migration_assets.plan.transforms import check_target
from migration_assets.staging.exports import expire_kept

Records = Mapping[TableName, Mapping[str, Record]]


@dataclass(frozen=True)
class RefreshOptions:
    # Work on every partition in scope, stale or not, and report an export of each.
    everything: bool = False
    imports: bool = True
    # A mistake in the file stops the whole run, not only its table.
    strict: bool = False
    # With `everything`: trust neither the target's rows nor any earlier export.
    reload: bool = False
    # Returns the part of the work to do here. The caller sees to the rest.
    divide: Callable[[Sequence[Work]], list[Work]] = list


def refresh(
    migration: Migration,
    catalogue: Catalogue,
    scope: Scope,
    state_store: StateStore,
    refresh_options: RefreshOptions,
) -> Iterator[list[Outcome]]:
    refresh_options = replace(
        refresh_options, imports=refresh_options.imports and migration.settings.imports
    )
    found = migration.retrying(lambda: survey(migration, catalogue, scope.tables))
    refuse_replaced_source(migration, found)
    if refresh_options.imports and (renamed := rename_targets(migration, found)):
        yield [*renamed]
        found = migration.retrying(lambda: survey(migration, catalogue, scope.tables))
    upgrade_checksums(migration, found)
    scope.narrow(found, state_store)
    records = state_store.records(list(found.partitions))
    works = [_work(state, scope, records, state_store, refresh_options) for state in found.targets]
    due = [
        work
        for work in works
        if work.source_partitions or (work.state.plan.statements and refresh_options.imports)
    ]
    check_plans(migration, found, [work.state for work in due])
    if refresh_options.strict and (
        mistakes := [e for e in found.problems.values() if isinstance(e, UsageError)]
    ):
        raise mistakes[0]
    due = [work for work in due if work.state.plan.name not in found.problems]
    if refresh_options.imports:
        check_disk(
            migration,
            [
                (f.plan, f.partition)
                for w in due
                for f in w.source_partitions
                if not w.state.watched(f.partition.id)
            ],
        )
    for table, partitions in found.partitions.items():
        state_store.register(table, partitions.values())
    yield [_stopped(table, error, found, scope, records) for table, error in found.problems.items()]
    if refresh_options.strict:
        yield [*scope.missing(found)]
    if refresh_options.imports:
        yield from move_with_objects(
            migration, catalogue, scope, state_store, refresh_options.divide(due)
        )
    else:
        yield from move(migration, due)
    if not migration.settings.imports:
        yield [
            Notice(n, f"Left out: {why}.")
            for n, why in catalogue.skipped.items()
            if scope.is_whole(n)
        ]
    covered = [s for s in found.targets if all(scope.is_whole(p.name) for p in s.plans)]
    yield [*remove_stale_files(migration, covered)]
    if refresh_options.imports:
        yield [*retire(migration, catalogue, scope, state_store)]
        idle = [work.state for work in works if work.requests and not work.source_partitions]
        yield [*migration.retrying(lambda: record_definitions(migration, idle))]
    whole = [work.state for work in works if work.is_whole]
    yield [notice for state in whole for notice in leftovers(state, records)]
    with suppress(MigrationError):
        _tidy(migration, whole)


def check_plans(migration: Migration, found: Survey, states: Sequence[TargetState]) -> None:
    """Adds to the survey's problems each table that a server would refuse."""

    def check(state: TargetState) -> None:
        try:
            for plan in state.plans:
                _check_settings(migration, plan)
                migration.source.check(plan)
                check_target(migration, plan)
                Hooks(migration).check(plan)
            migration.target.check(state.plan)
        except TransientError:
            raise
        except MigrationError as error:
            found.problems.update({plan.name: error for plan in state.plans})

    with ThreadPoolExecutor(migration.settings.source.limits.concurrency) as pool:
        list(pool.map(lambda state: migration.retrying(lambda: check(state)), states))


def _check_settings(migration: Migration, plan: TablePlan) -> None:
    entry = migration.settings.entry_for(plan.name)
    summed_columns(plan, entry.sum_columns if entry else ())
    for name in plan.query_settings:
        if not (migration.source.knows_setting(name) or migration.target.knows_setting(name)):
            raise UsageError(f"query_settings of {plan.name}: neither server has a setting {name}.")


def check_disk(migration: Migration, arriving: Sequence[tuple[TablePlan, Partition]]) -> None:
    """Counts only what is sure to arrive whole."""
    needed = sum(
        partition.bytes
        for plan, partition in arriving
        if not plan.where and len(plan.columns) == len(plan.source.stored_columns)
    )
    if needed and (free := migration.target.free_bytes()) is not None and needed > free:
        raise MigrationError(
            f"The target has {free / 1e9:,.1f} GB free, and these tables take {needed / 1e9:,.1f} "
            "GB "
            "on the source. Add space, or move fewer tables at a time."
        )


def leftovers(state: TargetState, records: Records) -> list[Notice]:
    """What the target holds beyond the source. It is kept."""
    notices, explained = [], set[str]()
    for plan in state.plans if not state.is_partial and state.plan.mode is not Mode.APPEND else ():
        present = {partition.key for partition in state.partitions[plan.name].values()}
        vanished = {
            k: r for k, r in records.get(plan.name, {}).items() if k not in present and r.partition
        }
        if state.aligned:
            vanished = {key: r for key, r in vanished.items() if state.watched(r.partition)}
        if vanished:
            explained |= {record.partition for record in vanished.values()}
            notices.append(
                Notice(
                    plan.name,
                    (
                        "Gone from the source and kept on the target: partition "
                        f"{_some(vanished)}. `prune` drops what is gone."
                    ),
                    is_difference=True,
                )
            )
    if others := [key for key in state.only_on_target if key not in explained]:
        notices.append(
            Notice(
                state.plan.name,
                (
                    f"Only on the target, and kept: partition {_some(others)}. `prune` drops those "
                    "that this migration wrote."
                ),
                is_difference=True,
            )
        )
    return notices


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
    return ", ".join(sorted(names)[:10]) + more


def _work(
    state: TargetState,
    scope: Scope,
    records: Records,
    state_store: StateStore,
    refresh_options: RefreshOptions,
) -> Work:
    stale = {plan.name: state.stale(plan, records) for plan in state.plans}
    due = {}
    for plan in state.plans:
        ids = {partition.id for partition in stale[plan.name]}
        due[plan.name] = [
            partition
            for partition in scope.choose(plan.name, state.partitions[plan.name].values())
            if refresh_options.everything
            or partition.id in ids
            or not (partition.is_versioned and plan.target.engine.has_parts)
        ]
    if refresh_options.imports and state.plan.mode is not Mode.APPEND:
        # All that feed a target partition are published together.
        ids = {partition.id for partitions in due.values() for partition in partitions}
        for table, partitions in stale.items():
            along = [p for p in partitions if ids and (p.id in ids or not state.aligned)]
            due[table] = list(
                {partition.id: partition for partition in (*due[table], *along)}.values()
            )
    requests = {
        table: Request(
            partitions,
            state_store.exports(table) if partitions else {},
            refresh_options.everything and table in scope.tables,
            refresh_options.imports,
            frozenset(key for key, record in records[table].items() if record.is_suspect),
            frozenset(key for key, record in records[table].items() if record.partition),
            refresh_options.reload and table in scope.tables,
        )
        for table, partitions in due.items()
        if partitions or table in scope.tables
    }
    return Work(
        state,
        requests,
        all(scope.is_whole(plan.name) for plan in state.plans) and refresh_options.imports,
    )


def _stopped(
    table: TableName, error: MigrationError, found: Survey, scope: Scope, records: Records
) -> Failed:
    partitions = scope.choose(table, found.partitions.get(table, {}).values())
    # Those that are red already need no second record of it.
    own = records.get(table, {})
    fresh_news = [
        p for p in partitions if table in scope.keys or not own.get(p.key, Record()).failed
    ]
    return Failed(table, tuple(fresh_news), str(error), cause="schema")


def _tidy(migration: Migration, states: Sequence[TargetState]) -> None:
    if states:
        migration.target.sweep([state.plan.target for state in states])
    expire_kept(migration.bucket)
