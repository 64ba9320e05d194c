"""Tells a run that is working from one that died, so that a dead run blocks nothing."""

import json
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import dagster as dg

from migration_assets.model.table import TableName
from migration_assets.orchestration.keys import export_key, import_key

PROJECT_TAG = "migration/project"

# Tags that start with .dagster/ stay out of the UI.
_HEARTBEAT_TAG = ".dagster/migration_heartbeat"
_TABLES_TAG = ".dagster/migration_tables"
_BEAT_SECONDS = 10
_SILENCE_SECONDS = 60
_START_SECONDS = 300
_STATUSES = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
]


def run_tags(project_id: str, tables: Collection[TableName]) -> dict[str, str]:
    return {PROJECT_TAG: project_id, _TABLES_TAG: json.dumps(sorted(tables))}


@contextmanager
def beating(instance: dg.DagsterInstance, run_id: str, tags: dict[str, str]) -> Iterator[None]:
    stopped = threading.Event()

    def beat() -> None:
        while not stopped.wait(_BEAT_SECONDS):
            instance.add_run_tags(run_id, {_HEARTBEAT_TAG: str(int(time.time()))})

    instance.add_run_tags(run_id, {**tags, _HEARTBEAT_TAG: str(int(time.time()))})
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def busy_tables(
    instance: dg.DagsterInstance, project_id: str, known: Collection[TableName]
) -> set[TableName]:
    """Also marks runs that have fallen silent as failed."""
    busy: set[TableName] = set()
    by_asset = {key(table): table for table in known for key in (export_key, import_key)}
    for record in instance.get_run_records(dg.RunsFilter(statuses=_STATUSES)):
        run, beat = record.dagster_run, record.dagster_run.tags.get(_HEARTBEAT_TAG)
        started_by = record.update_timestamp.timestamp() + _START_SECONDS
        deadline = int(beat) + _SILENCE_SECONDS if beat else started_by
        is_alive = run.status is dg.DagsterRunStatus.QUEUED or time.time() <= deadline
        if run.tags.get(PROJECT_TAG) != project_id:
            # A run from the UI carries our tags only once it has begun.
            assets = run.asset_selection or () if is_alive else ()
            busy.update(by_asset[key] for key in assets if key in by_asset)
        elif is_alive:
            busy.update(TableName(*name) for name in json.loads(run.tags.get(_TABLES_TAG, "[]")))
        else:
            instance.report_run_failed(run, "The run's process has gone. Its work will be retried.")
    return busy
