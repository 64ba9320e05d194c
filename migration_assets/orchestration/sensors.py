"""Keeps fresh what has been loaded, and re-verifies it on a schedule."""

import time
from contextlib import suppress

import dagster as dg
from pydantic import TypeAdapter, ValidationError

from migration_assets.config.patterns import exact_pattern, parse_pattern
from migration_assets.model.errors import MigrationError, SealedError
from migration_assets.model.table import TableName
from migration_assets.orchestration.jobs import Selection, run_config
from migration_assets.orchestration.liveness import busy_tables, run_tags
from migration_assets.orchestration.memory import DagsterMemory
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.snapshot import read_snapshot, rediscover
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.objects import due_objects
from migration_assets.transfer.scope import Scope
from migration_assets.transfer.sealed import Seals
from migration_assets.transfer.survey import survey
from migration_assets.transfer.watch import Due, Timers, Watch

_TIMERS = TypeAdapter(Timers)


def freshness_sensor(project: Project, job: dg.JobDefinition) -> dg.SensorDefinition:
    @dg.sensor(
        name="keep_fresh",
        job=job,
        description="Compares both sides' metadata with the record, and refreshes what is stale.",
        minimum_interval_seconds=int(project.settings.refresh.every),
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def keep_fresh(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        timers = Timers()
        with suppress(ValidationError):
            timers = _TIMERS.validate_json(context.cursor or "{}")
        try:
            due = _look(project, context.instance, timers)
        except SealedError as error:
            return dg.SensorResult(skip_reason=str(error))
        except MigrationError as error:
            raise dg.Failure(str(error)) from None
        cursor = _TIMERS.dump_json(due.timers).decode()
        chosen: dict[TableName, list[str]] = {**{table: [] for table in due.whole}, **due.keys}
        if not chosen:
            return dg.SensorResult(skip_reason="Nothing is due.", cursor=cursor)
        selection = Selection(due={exact_pattern(table): keys for table, keys in chosen.items()})
        request = dg.RunRequest(
            run_config=run_config(job.name, selection), tags=run_tags(project.id, chosen)
        )
        return dg.SensorResult([request], cursor=cursor)

    return keep_fresh


def verify_schedule(cron: str, job: dg.JobDefinition) -> dg.ScheduleDefinition:
    return dg.ScheduleDefinition(
        name="verify_everything",
        job=job,
        cron_schedule=cron,
        description="Compares every value again. The sensor repairs what this finds.",
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )


def _look(project: Project, instance: dg.DagsterInstance, timers: Timers) -> Due:
    migration, memory = (
        Migration(project.settings),
        DagsterMemory(instance, imports=project.settings.imports),
    )
    seals = Seals(migration)
    seals.refuse_whole()
    # Read first: a run that ends during the look would otherwise leave a stale picture behind.
    busy = busy_tables(instance, project.id, read_snapshot(project).names)
    catalogue = rediscover(project, migration, strict=False)
    busy = {*busy, *seals.on_sources(catalogue.names)}
    found = survey(migration, catalogue, set(catalogue.names))
    records = memory.records(list(found.partitions))
    patterns = [parse_pattern(text) for text in memory.followed(project.id)]
    named = {pattern.exact_name for pattern in patterns}
    wild = [pattern for pattern in patterns if not pattern.exact_name]
    followed = {n for n in catalogue.names if n in named or any(p.matches(n) for p in wild)}
    for table, partitions in found.partitions.items():
        loaded = {key for key, record in records[table].items() if record.partition}
        if table not in followed and loaded and loaded.issuperset(memory.registered(table)):
            # The user has loaded all of it from the UI.
            memory.follow(project.id, [exact_pattern(table)])
            followed.add(table)
        memory.register(table, partitions.values())
    Scope(frozenset(catalogue.names)).narrow(found, memory)
    interval = project.settings.refresh.min_interval
    watch = Watch(records, followed.__contains__, busy, timers, interval, int(time.time()))
    return watch.due(found, due_objects(migration, catalogue, found, records, watch.is_followed))
