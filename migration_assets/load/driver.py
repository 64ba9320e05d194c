"""Moves a list of partitions, pipelined from export to check, and reports each as it finishes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from migration_assets.load import merge as patching
from migration_assets.load.append import append
from migration_assets.load.batching import batches
from migration_assets.load.cdc_ddl import rebuilt
from migration_assets.load.ddl import altered, job_before_ddl, record_definitions
from migration_assets.load.export import export
from migration_assets.load.hooks import AFTER, BEFORE, Hooks
from migration_assets.load.job import Request, Results, SourcePartition, SourcePartitionId, TableJob
from migration_assets.load.repartition import Change, repartition
from migration_assets.load.replace import mirror
from migration_assets.load.target_columns import refuse_taking_over
from migration_assets.load.tasks import Tasks
from migration_assets.migration import Migration
from migration_assets.model.commit_record import WrittenColumns
from migration_assets.model.errors import (
    AccessError,
    BadExportError,
    CancelledError,
    MigrationError,
    SealedError,
    SupersededError,
    TransientError,
)
from migration_assets.model.outcome import Failed, Imported, Notice, Outcome, Started, Verified
from migration_assets.model.plan import Mode
from migration_assets.model.table import TableName
from migration_assets.plan.survey import TargetState
from migration_assets.staging.commit_records import CommitRecords
from migration_assets.staging.keys import new_attempt

Load = Callable[[TableJob, Sequence[SourcePartition]], Results]


@dataclass(frozen=True)
class Work:
    state: TargetState
    requests: Mapping[TableName, Request]
    # Nothing else is due in this target table, so whatever older runs left there can go.
    is_whole: bool = False

    @property
    def source_partitions(self) -> list[SourcePartition]:
        plans = [plan for plan in self.state.plans if plan.name in self.requests]
        return [
            SourcePartition(plan, p) for plan in plans for p in self.requests[plan.name].partitions
        ]

    @property
    def imports(self) -> bool:
        return any(request.must_import for request in self.requests.values())


def move(migration: Migration, works: Sequence[Work], workers: int = 0) -> Iterator[list[Outcome]]:
    tasks = Tasks(migration, workers)
    for work in works:
        for plan in work.state.plans:
            if plan.name in work.requests:
                tasks.report(Started(plan, tuple(work.requests[plan.name].partitions)))
    for work in sorted(
        works, key=lambda work: -sum(f.partition.bytes for f in work.source_partitions)
    ):
        tasks.submit(_TableMove(migration, work, tasks).start)
    return tasks.outcomes()


def failure(
    source_partitions: Sequence[SourcePartition], table: TableName, error: Exception
) -> Failed:
    return Failed(
        table,
        tuple(
            source_partition.partition
            for source_partition in source_partitions
            if source_partition.plan.name == table
        ),
        str(
            error
            if isinstance(error, MigrationError)
            else MigrationError(f"Internal error: {error!r}")
        ),
        getattr(error, "comparison", None),
        "newer run" if isinstance(error, SupersededError | SealedError) else "data",
    )


class _TableMove:
    def __init__(self, migration: Migration, work: Work, tasks: Tasks) -> None:
        self._migration, self._work, self._tasks = migration, work, tasks
        self._began = new_attempt()
        self._hooks = Hooks(migration)
        # Past their before_sql. Other partitions are only rebuilt along with these.
        self._under_way: set[SourcePartitionId] = set()
        self._lock = threading.Lock()
        self._unfinished = 0
        self._has_failed = False

    def start(self) -> None:
        try:
            if self._work.imports:
                self._migration.retrying(self._prepare)
            self._job = TableJob(
                self._migration, self._work.state, self._work.requests, self._tasks.report
            )
            units = self._migration.retrying(self._units)
        except CancelledError:
            raise
        except MigrationError as error:
            for table in self._work.requests:
                self._tasks.report(
                    replace(failure(self._work.source_partitions, table, error), cause="schema")
                )
            return

        self._unfinished = len(units)
        for load, source_partitions in units:
            self._tasks.submit(partial(self._run_unit, load, source_partitions))

    def _prepare(self) -> None:
        state = rebuilt(self._migration, self._work.state, self._tasks.report)
        self._work = replace(self._work, state=state)
        migration, state = self._migration, self._work.state
        is_new, columns = not state.plan.target.uuid, WrittenColumns(fields=state.plan.written)
        if is_new:
            CommitRecords(migration.bucket, state.plan.target).announce_creation(columns)
        else:
            recorded = CommitRecords(migration.bucket, state.plan.target).written_columns()
            if recorded and recorded.fields != columns.fields:
                refuse_taking_over(job_before_ddl(migration, state, self._tasks.report), recorded)
        if state.plan.statements:
            state = altered(migration, state, self._tasks.report)
            self._work = replace(self._work, state=state)
        else:
            for notice in record_definitions(migration, [state]):
                self._tasks.report(notice)
        commits = CommitRecords(migration.bucket, state.plan.target)
        commits.record_columns(WrittenColumns(fields=state.plan.written))
        if is_new:
            commits.withdraw_creation()

    def _units(self) -> list[tuple[Load, list[SourcePartition]]]:
        if not (self._work.state.plan.row_key and self._work.imports):
            return self._whole_units(self._work.source_partitions)
        patches, others = patching.sort_out(self._job, self._work.source_partitions)
        return [*((patching.patch, batch) for batch in patches), *self._whole_units(others)]

    def _whole_units(
        self, source_partitions: list[SourcePartition]
    ) -> list[tuple[Load, list[SourcePartition]]]:
        state = self._work.state
        if not self._work.imports:
            return [
                (_export_only, batch)
                for batch in batches(self._migration.source, source_partitions, self._tasks.workers)
            ]
        if state.plan.mode is Mode.APPEND:
            if state.plan.unique_key and source_partitions:
                return [
                    (
                        _append,
                        sorted(source_partitions, key=lambda f: (f.plan.name, f.partition.key)),
                    )
                ]
            return [(_append, [source_partition]) for source_partition in source_partitions]
        if state.plan.one_to_one:
            return [
                (mirror, batch)
                for batch in batches(self._migration.source, source_partitions, self._tasks.workers)
            ]
        groups: dict[str | None, list[SourcePartition]] = defaultdict(list)
        for source_partition in source_partitions:
            groups[source_partition.id if state.aligned else None].append(source_partition)
        return [(partial(_repartition, key), group) for key, group in groups.items()]

    def _run_unit(self, load: Load, source_partitions: list[SourcePartition]) -> None:
        for batch in (
            [[source_partition] for source_partition in source_partitions]
            if load is _append
            else [source_partitions]
        ):
            ready = [
                source_partition
                for source_partition in batch
                if self._passes(BEFORE, source_partition)
            ]
            if len(ready) < len(batch) and load is not mirror:
                error = MigrationError("It is published with a partition whose before_sql failed.")
                self._conclude(
                    load, ready, {source_partition.name: error for source_partition in ready}
                )
            elif ready:
                self._under_way.update(source_partition.name for source_partition in ready)
                self._attempt(load, ready)
        with self._lock:
            self._unfinished -= 1
            is_last = not self._unfinished
        if is_last:
            # Leftovers do no harm, and the next run tries again.
            with suppress(MigrationError):
                self._tidy()

    def _passes(self, hook: str, source_partition: SourcePartition) -> bool:
        """A partition is recorded only after its last hook, so a failure leaves it due."""
        error = self._work.imports and self._hooks.run(
            hook, source_partition.plan, source_partition.partition
        )
        if error:
            self._has_failed = True
            self._tasks.report(failure([source_partition], source_partition.plan.name, error))
        return not error

    def _attempt(self, load: Load, source_partitions: list[SourcePartition]) -> None:
        job = self._job
        results: dict[SourcePartitionId, Imported | Exception] = {}
        try:
            results |= self._migration.retrying(lambda: load(job, source_partitions))
        except CancelledError:
            raise
        except Exception as error:  # noqa: BLE001  One partition must not end the others.
            is_batch = len(source_partitions) > 1 and load in (mirror, patching.patch, _export_only)
            if is_batch and not isinstance(error, AccessError | TransientError):
                for single in source_partitions:
                    self._attempt(load, [single])
                return
            results = {source_partition.name: error for source_partition in source_partitions}
        self._conclude(load, source_partitions, results)

    def _conclude(
        self,
        load: Load,
        source_partitions: list[SourcePartition],
        results: Mapping[SourcePartitionId, Imported | Exception],
    ) -> None:
        job = self._job
        for name, result in results.items():
            source_partition = job.source_partition(name)
            if isinstance(result, Imported):
                if (
                    source_partition
                    and name in self._under_way
                    and not self._passes(AFTER, source_partition)
                ):
                    continue
                self._tasks.report(result)
                for notice in rejected_rows_notices(result):
                    self._tasks.report(notice)
                for what, count in result.manifest.substitutions.items() if result.manifest else ():
                    message = f"Partition {result.partition.key}: {count:,} {what}."
                    self._tasks.report(Notice(name[0], message))
            elif (
                isinstance(result, BadExportError)
                and source_partition
                and name not in job.distrusted
            ):
                job.distrusted.add(name)
                self._tasks.report(
                    Notice(name[0], f"Exporting partition {source_partition.key} again. {result}")
                )
                self._attempt(load, [source_partition])
            else:
                self._has_failed = True
                self._tasks.report(
                    failure([source_partition] if source_partition else [], name[0], result)
                )
        for asked in source_partitions:
            if asked.name not in results and load is not _export_only:
                message = f"Partition {asked.partition.key} left the source before it was exported."
                self._tasks.report(Notice(asked.plan.name, message))

    def _tidy(self) -> None:
        if self._work.is_whole and not self._has_failed:
            self._job.commits.withdraw_before(self._began)
            if self._job.plan.row_key:
                patching.tidy(self._job, self._began)


def rejected_rows_notices(outcome: Imported | Verified) -> list[Notice]:
    lead = f"Partition {outcome.partition.key}"
    return [Notice(outcome.plan.name, f"{lead}: {rows}.") for rows in outcome.rejected_rows]


def _append(job: TableJob, source_partitions: Sequence[SourcePartition]) -> Results:
    return append(job, source_partitions[0])


def _repartition(
    key: str | None, job: TableJob, source_partitions: Sequence[SourcePartition]
) -> Results:
    return repartition(job, Change(key, refresh=list(source_partitions)))


def _export_only(job: TableJob, source_partitions: Sequence[SourcePartition]) -> Results:
    exported = export(job, source_partitions).items()
    return {
        (source_partitions[0].plan.name, k): error
        for k, error in exported
        if isinstance(error, MigrationError)
    }
