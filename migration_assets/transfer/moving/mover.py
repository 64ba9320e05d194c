"""Moves a list of partitions, pipelined from export to check, and reports each as it finishes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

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
from migration_assets.model.receipt import WrittenColumns
from migration_assets.model.table import TableName
from migration_assets.staging.keys import new_attempt
from migration_assets.staging.receipts import Receipts
from migration_assets.transfer.job import Feeder, FeedName, Request, Results, TableJob
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.moving.altering import altered, job_before_ddl, record_definitions
from migration_assets.transfer.moving.append import append
from migration_assets.transfer.moving.batching import batches
from migration_assets.transfer.moving.exporting import export
from migration_assets.transfer.moving.hooks import AFTER, BEFORE, Hooks
from migration_assets.transfer.moving.mirror import mirror
from migration_assets.transfer.moving.regroup import Change, regroup
from migration_assets.transfer.moving.target_columns import refuse_taking_over
from migration_assets.transfer.planning.survey import TargetState
from migration_assets.transfer.rows import patching
from migration_assets.transfer.rows.rebuilding import rebuilt
from migration_assets.transfer.tasks import Tasks

Load = Callable[[TableJob, Sequence[Feeder]], Results]


@dataclass(frozen=True)
class Work:
    state: TargetState
    requests: Mapping[TableName, Request]
    # Nothing else is due in this target table, so whatever older runs left there can go.
    is_whole: bool = False

    @property
    def feeders(self) -> list[Feeder]:
        plans = [plan for plan in self.state.plans if plan.name in self.requests]
        return [Feeder(plan, p) for plan in plans for p in self.requests[plan.name].partitions]

    @property
    def imports(self) -> bool:
        return any(request.must_import for request in self.requests.values())


def move(migration: Migration, works: Sequence[Work], workers: int = 0) -> Iterator[list[Outcome]]:
    tasks = Tasks(migration, workers)
    for work in works:
        for plan in work.state.plans:
            if plan.name in work.requests:
                tasks.report(Started(plan, tuple(work.requests[plan.name].partitions)))
    for work in sorted(works, key=lambda work: -sum(f.partition.bytes for f in work.feeders)):
        tasks.submit(_TableMove(migration, work, tasks).start)
    return tasks.outcomes()


def failure(feeders: Sequence[Feeder], table: TableName, error: Exception) -> Failed:
    return Failed(
        table,
        tuple(feeder.partition for feeder in feeders if feeder.plan.name == table),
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
        self._under_way: set[FeedName] = set()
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
                    replace(failure(self._work.feeders, table, error), cause="schema")
                )
            return

        self._unfinished = len(units)
        for load, feeders in units:
            self._tasks.submit(partial(self._run_unit, load, feeders))

    def _prepare(self) -> None:
        state = rebuilt(self._migration, self._work.state, self._tasks.report)
        self._work = replace(self._work, state=state)
        migration, state = self._migration, self._work.state
        is_new, columns = not state.plan.target.uuid, WrittenColumns(fields=state.plan.written)
        if is_new:
            Receipts(migration.bucket, state.plan.target).announce_creation(columns)
        else:
            recorded = Receipts(migration.bucket, state.plan.target).written_columns()
            if recorded and recorded.fields != columns.fields:
                refuse_taking_over(job_before_ddl(migration, state, self._tasks.report), recorded)
        if state.plan.statements:
            state = altered(migration, state, self._tasks.report)
            self._work = replace(self._work, state=state)
        else:
            for notice in record_definitions(migration, [state]):
                self._tasks.report(notice)
        receipts = Receipts(migration.bucket, state.plan.target)
        receipts.record_columns(WrittenColumns(fields=state.plan.written))
        if is_new:
            receipts.withdraw_creation()

    def _units(self) -> list[tuple[Load, list[Feeder]]]:
        if not (self._work.state.plan.row_key and self._work.imports):
            return self._whole_units(self._work.feeders)
        patches, others = patching.sort_out(self._job, self._work.feeders)
        return [*((patching.patch, batch) for batch in patches), *self._whole_units(others)]

    def _whole_units(self, feeders: list[Feeder]) -> list[tuple[Load, list[Feeder]]]:
        state = self._work.state
        if not self._work.imports:
            return [
                (_export_only, batch)
                for batch in batches(self._migration.source, feeders, self._tasks.workers)
            ]
        if state.plan.mode is Mode.APPEND:
            if state.plan.unique_key and feeders:
                return [(_append, sorted(feeders, key=lambda f: (f.plan.name, f.partition.key)))]
            return [(_append, [feeder]) for feeder in feeders]
        if state.plan.one_to_one:
            return [
                (mirror, batch)
                for batch in batches(self._migration.source, feeders, self._tasks.workers)
            ]
        groups: dict[str | None, list[Feeder]] = defaultdict(list)
        for feeder in feeders:
            groups[feeder.partition.id if state.aligned else None].append(feeder)
        return [(partial(_regroup, key), group) for key, group in groups.items()]

    def _run_unit(self, load: Load, feeders: list[Feeder]) -> None:
        for batch in [[feeder] for feeder in feeders] if load is _append else [feeders]:
            ready = [feeder for feeder in batch if self._passes(BEFORE, feeder)]
            if len(ready) < len(batch) and load is not mirror:
                error = MigrationError("It is published with a partition whose before_sql failed.")
                self._conclude(load, ready, {feeder.name: error for feeder in ready})
            elif ready:
                self._under_way.update(feeder.name for feeder in ready)
                self._attempt(load, ready)
        with self._lock:
            self._unfinished -= 1
            is_last = not self._unfinished
        if is_last:
            # Leftovers do no harm, and the next run tries again.
            with suppress(MigrationError):
                self._tidy()

    def _passes(self, hook: str, feeder: Feeder) -> bool:
        """A partition is recorded only after its last hook, so a failure leaves it due."""
        error = self._work.imports and self._hooks.run(hook, feeder.plan, feeder.partition)
        if error:
            self._has_failed = True
            self._tasks.report(failure([feeder], feeder.plan.name, error))
        return not error

    def _attempt(self, load: Load, feeders: list[Feeder]) -> None:
        job = self._job
        results: dict[FeedName, Imported | Exception] = {}
        try:
            results |= self._migration.retrying(lambda: load(job, feeders))
        except CancelledError:
            raise
        except Exception as error:  # noqa: BLE001  One partition must not end the others.
            is_batch = len(feeders) > 1 and load in (mirror, patching.patch, _export_only)
            if is_batch and not isinstance(error, AccessError | TransientError):
                for single in feeders:
                    self._attempt(load, [single])
                return
            results = {feeder.name: error for feeder in feeders}
        self._conclude(load, feeders, results)

    def _conclude(
        self, load: Load, feeders: list[Feeder], results: Mapping[FeedName, Imported | Exception]
    ) -> None:
        job = self._job
        for name, result in results.items():
            feeder = job.feeder(name)
            if isinstance(result, Imported):
                if feeder and name in self._under_way and not self._passes(AFTER, feeder):
                    continue
                self._tasks.report(result)
                for notice in set_aside_notices(result):
                    self._tasks.report(notice)
                for what, count in result.manifest.substitutions.items() if result.manifest else ():
                    message = f"Partition {result.partition.key}: {count:,} {what}."
                    self._tasks.report(Notice(name[0], message))
            elif isinstance(result, BadExportError) and feeder and name not in job.distrusted:
                job.distrusted.add(name)
                self._tasks.report(
                    Notice(name[0], f"Exporting partition {feeder.partition.key} again. {result}")
                )
                self._attempt(load, [feeder])
            else:
                self._has_failed = True
                self._tasks.report(failure([feeder] if feeder else [], name[0], result))
        for asked in feeders:
            if asked.name not in results and load is not _export_only:
                message = f"Partition {asked.partition.key} left the source before it was exported."
                self._tasks.report(Notice(asked.plan.name, message))

    def _tidy(self) -> None:
        if self._work.is_whole and not self._has_failed:
            self._job.receipts.withdraw_before(self._began)
            if self._job.plan.row_key:
                patching.tidy(self._job, self._began)


def set_aside_notices(outcome: Imported | Verified) -> list[Notice]:
    lead = f"Partition {outcome.partition.key}"
    return [Notice(outcome.plan.name, f"{lead}: {rows}.") for rows in outcome.set_aside]


def _append(job: TableJob, feeders: Sequence[Feeder]) -> Results:
    return append(job, feeders[0])


def _regroup(key: str | None, job: TableJob, feeders: Sequence[Feeder]) -> Results:
    return regroup(job, Change(key, refresh=list(feeders)))


def _export_only(job: TableJob, feeders: Sequence[Feeder]) -> Results:
    exported = export(job, feeders).items()
    return {
        (feeders[0].plan.name, k): error
        for k, error in exported
        if isinstance(error, MigrationError)
    }
