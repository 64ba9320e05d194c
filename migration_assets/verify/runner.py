"""Runs the comparisons of `verify` side by side."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from migration_assets.load.batching import batches
from migration_assets.load.cdc_compare import RowComparer
from migration_assets.load.checksum_upgrade import upgrade_checksums
from migration_assets.load.column_sums import compare_sums, summed_columns
from migration_assets.load.driver import failure, rejected_rows_notices
from migration_assets.load.job import SourcePartition
from migration_assets.load.refresh import leftovers
from migration_assets.load.tasks import Tasks
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.checksum import EMPTY, Checksum, by_partition
from migration_assets.model.errors import CancelledError, MigrationError, UsageError
from migration_assets.model.outcome import Comparison, Failed, Notice, Outcome, Started, Verified
from migration_assets.model.plan import Mode, ttl_instant
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.survey import TargetState, survey
from migration_assets.verify.compare import Comparer
from migration_assets.verify.diff import Sampler
from migration_assets.verify.stamps import ContentStamps, content_stamps, stamped


def without_spent_partitions(migration: Migration, state: TargetState) -> TargetState:
    """Less the partitions only on the target whose rows have all expired or cancelled out."""
    plan, extra = state.plan, state.only_on_target
    engine = plan.target.engine
    if not extra or plan.statements or not (plan.has_ttl or engine.sign or engine.combines_rows):
        return state
    live, instant = migration.target.open(plan), ttl_instant(state.plans)
    found = by_partition(
        migration.retrying(lambda: live.checksums(plan.fields, extra, instant=instant))
    )
    spent = {key for key in extra if found.get(key, EMPTY) == EMPTY}
    return replace(
        state,
        shard_partitions={
            s: v for s, v in state.shard_partitions.items() if s.partition not in spent
        },
    )


Compare = Callable[[], Sequence[Verified | Notice]]


def verify(
    migration: Migration, catalogue: Catalogue, scope: Scope, state_store: StateStore
) -> Iterator[list[Outcome]]:
    """Compares every value of the partitions in scope, and the definitions of their tables."""
    whole = [table for name, table in catalogue.tables.items() if scope.is_whole(name)]
    migration.retrying(lambda: migration.source.find_unlogged_partitions(whole))
    found = migration.retrying(lambda: survey(migration, catalogue, scope.tables))
    upgrade_checksums(migration, found)
    scope.narrow(found, state_store)
    for table, partitions in found.partitions.items():
        state_store.register(table, partitions.values())
    tasks, contents = Tasks(migration), content_stamps(migration, found.targets)
    for table, error in found.problems.items():
        if isinstance(error, UsageError):
            raise error
        chosen = scope.choose(table, found.partitions.get(table, {}).values())
        yield [Failed(table, tuple(chosen), str(error), cause="schema")]
    for state in found.targets:
        chosen_by_plan = [
            (plan, scope.choose(plan.name, state.partitions[plan.name].values()))
            for plan in state.plans
        ]
        wanted = [
            SourcePartition(plan, partition)
            for plan, chosen in chosen_by_plan
            for partition in chosen
        ]
        yield [
            Started(plan, tuple(chosen))
            for plan, chosen in chosen_by_plan
            if plan.name in scope.tables
        ]
        if state.plan.statements:
            yield _not_ready(state, wanted)
            continue
        yield [
            Notice(plan.name, f"{difference.message} {difference.remedy}", is_difference=True)
            for plan in state.plans
            if scope.is_whole(plan.name)
            for difference in plan.definition_differences
        ]
        sampler = Sampler(migration, state)
        for compare, source_partitions in _comparisons(migration, state, wanted, tasks.workers):
            tasks.submit(
                partial(
                    _run, migration, tasks, state, contents, sampler, compare, source_partitions
                )
            )
        if all(scope.is_whole(plan.name) for plan in state.plans) and state.aligned:
            records = state_store.records(list(state.partitions))
            yield [*leftovers(without_spent_partitions(migration, state), records)]
    yield from tasks.outcomes()


def _not_ready(state: TargetState, wanted: Sequence[SourcePartition]) -> list[Outcome]:
    plan = state.plan
    if plan.target.uuid:
        error = MigrationError(
            f"The definition of {plan.target.name} lags the source's. `run` alters it."
        )
        return [replace(failure(wanted, own.name, error), cause="schema") for own in state.plans]
    absent = Notice(
        plan.name, f"{plan.target.name} does not exist on the target.", is_difference=True
    )
    return [
        absent,
        *(
            Verified(
                f.plan, f.partition, Comparison(Checksum(f.partition.rows), EMPTY), "not loaded"
            )
            for f in wanted
        ),
    ]


def _comparisons(
    migration: Migration, state: TargetState, wanted: list[SourcePartition], workers: int
) -> Iterator[tuple[Compare, list[SourcePartition]]]:
    comparer = Comparer(
        migration.source,
        migration.target.open(state.plan),
        migration.bucket,
        state.plans,
        migration.target,
    )
    members = [
        (plan, partition)
        for plan in state.plans
        for partition in state.partitions[plan.name].values()
    ]
    entry = migration.settings.entry_for(state.plan.name)
    if entry and (columns := summed_columns(state.plan, entry.sum_columns)):
        ids_of = {plan.name: list(state.partitions[plan.name]) for plan in state.plans}
        # Sums cover the whole table, so a narrowed `verify` leaves them out.
        if len(wanted) == len(members) and (state.aligned or not state.is_partial):
            source, live = migration.source, comparer.live
            yield partial(compare_sums, source, live, state.plans, ids_of, columns), wanted
    if state.plan.mode is Mode.APPEND:
        for source_partition in wanted:
            yield partial(_appended, comparer, source_partition), [source_partition]
    elif state.plan.row_key:
        log, change_applier = migration.source.change_log(), migration.target.change_applier()
        rows = RowComparer(state.plan, log, change_applier, migration.bucket)
        for batch in batches(migration.source, wanted, workers):
            yield partial(_by_rows, comparer, rows, batch), batch
    elif not state.aligned:
        yield partial(comparer.repartitioned, members, is_partial=state.is_partial), wanted
    else:
        for batch in batches(
            migration.source,
            list({source_partition.id: source_partition for source_partition in wanted}.values()),
            workers,
        ):
            ids = {source_partition.id for source_partition in batch}
            together = [member for member in members if member[1].id in ids]
            yield partial(comparer.aligned, together), [f for f in wanted if f.partition.id in ids]


def _by_rows(
    comparer: Comparer, rows: RowComparer, source_partitions: list[SourcePartition]
) -> list[Verified]:
    if rows.plan.source.skipped_changes:
        return [
            rows.with_commit(source_partition.partition) for source_partition in source_partitions
        ]
    verdicts = comparer.aligned(
        [
            (source_partition.plan, source_partition.partition)
            for source_partition in source_partitions
        ]
    )
    return list(map(rows.apart_from_changes, verdicts))


def _appended(comparer: Comparer, source_partition: SourcePartition) -> list[Verified]:
    return [comparer.appended(source_partition.plan, source_partition.partition)]


def _run(
    migration: Migration,
    tasks: Tasks,
    state: TargetState,
    contents: ContentStamps,
    sampler: Sampler,
    compare: Compare,
    wanted: list[SourcePartition],
) -> None:
    names = {source_partition.name for source_partition in wanted}
    try:
        outcomes = migration.retrying(compare)
        if any(source_partition.plan.has_ttl for source_partition in wanted) and not all(
            map(_is_equal, outcomes)
        ):
            # A merge may have dropped rows that fell due just after the instant compared.
            outcomes = migration.retrying(compare)
    except CancelledError:
        raise
    except MigrationError as error:
        for table in {source_partition.plan.name for source_partition in wanted}:
            tasks.report(failure(wanted, table, error))
        return
    if any(isinstance(outcome, Notice) and outcome.is_difference for outcome in outcomes):
        contents = {}  # Skipping this comparison next time would hide that difference.
    for outcome in outcomes:
        if isinstance(outcome, Notice) or (outcome.plan.name, outcome.partition.id) in names:
            tasks.report(
                sampler.illustrate(stamped(state, contents, outcome))
                if isinstance(outcome, Verified)
                else outcome
            )
            for notice in rejected_rows_notices(outcome) if isinstance(outcome, Verified) else ():
                tasks.report(notice)


def _is_equal(outcome: Verified | Notice) -> bool:
    return isinstance(outcome, Verified) and outcome.verdict == "equal"
