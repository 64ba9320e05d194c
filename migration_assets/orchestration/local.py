"""Runs a project's jobs in this process, on the instance that the UI reads."""

import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
from dagster._core.instance.ref import InstanceRef
from filelock import FileLock
from sqlalchemy.exc import OperationalError

from migration_assets.model.errors import CancelledError, MigrationError, UsageError
from migration_assets.orchestration.event_log import keep_connections_open, quick_set_up
from migration_assets.orchestration.jobs import Selection, build_job, run_config
from migration_assets.orchestration.liveness import (
    PROJECT_TAG,
)
from migration_assets.orchestration.pools import freeing_pool_slots
from migration_assets.orchestration.project import Project

# Capturing this process's output would take the terminal away from the progress bars.
_NO_CAPTURE = {
    "compute_logs": {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
}


@contextmanager
def open_instance(project: Project) -> Iterator[dg.DagsterInstance]:
    """Opens the migration's Dagster instance, creating it on first use."""
    project.make_home()
    warnings.filterwarnings("ignore", module="dagster")
    # Two first runs would both try to create the database's tables.
    with FileLock(project.snapshot_file.with_name("instance.lock")), quick_set_up():
        instance = _load(project.home)
    keep_connections_open(instance)
    with instance:
        yield instance


def _load(home: Path) -> dg.DagsterInstance:
    file = home / "dagster.yaml"
    try:
        return dg.DagsterInstance.from_ref(InstanceRef.from_dir(str(home), overrides=_NO_CAPTURE))
    except dg.DagsterInvalidConfigError as error:
        raise UsageError(f"{file}: {error.errors[0].message}") from None
    except Exception as error:
        if isinstance(cause := error.__cause__ or error.__context__, OperationalError):
            raise MigrationError(
                f"Cannot open the storage that {file} names: {cause.orig}".strip()
            ) from None
        if missing := next((e for e in (error, cause) if isinstance(e, ImportError)), None):
            raise UsageError(
                f"{file} needs the package {missing.name}. Install this project's `deploy` extra; "
                "PostgreSQL also needs `scheme: postgresql+psycopg2`."
            ) from None
        raise


def run_job(project: Project, name: str, selection: Selection) -> bool:
    """Runs a job and returns whether it succeeded. The project's listener hears the details."""
    config = run_config(name, selection).to_config_dict()  # type: ignore[no-untyped-call]
    config["loggers"] = {"console": {"config": {"log_level": "CRITICAL"}}}
    run_id = str(uuid.uuid4())
    with open_instance(project) as instance, freeing_pool_slots(project, instance, run_id):
        tags = {PROJECT_TAG: project.id}
        result = build_job(project, name).execute_in_process(
            config, instance=instance, raise_on_error=False, run_id=run_id, tags=tags
        )
    for event in result.all_events:
        if event.is_step_failure and not event.step_failure_data.user_failure_data:
            error = event.step_failure_data.error
            if error and error.cls_name == "DagsterExecutionInterruptedError":
                raise CancelledError("Stopped. The next run carries on from here.")
            raise MigrationError(f"Internal error. {error.to_string() if error else ''}")
    return result.success


def has_daemon(instance: dg.DagsterInstance) -> bool:
    """Returns whether a daemon is running the instance's sensors."""
    from dagster._daemon.controller import get_daemon_statuses

    return bool(get_daemon_statuses(instance, ["SENSOR"], ignore_errors=True)["SENSOR"].healthy)
