"""A command that waits for a pool may have no daemon to clear the way, so it does that itself."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import dagster as dg

from migration_assets.orchestration.liveness import beat_tags, reap_dead_runs
from migration_assets.orchestration.pools import op_pool
from migration_assets.orchestration.project import Project

_POLL_SECONDS = 1


@contextmanager
def clearing_the_way(project: Project, instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    pools = {project.settings.dagster.source_pool, project.settings.dagster.target_pool} - {""}
    storage, stopped, announced = instance.event_log_storage, threading.Event(), set[str]()

    def look(pool: str) -> None:
        steps = storage.get_concurrency_info(pool).pending_steps
        if not any(step.run_id == run_id and not step.assigned_timestamp for step in steps):
            return
        # Dagster waits for this pool before our step begins. The step speaks for the other.
        if pool == op_pool(project):
            instance.add_run_tags(run_id, beat_tags(instance, run_id))
            if pool not in announced:
                announced.add(pool)
                project.listener.on_warning(f"Waiting for a slot in the pool {pool}.")
        reap_dead_runs(instance)
        for run in instance.get_runs(dg.RunsFilter(run_ids=[step.run_id for step in steps])):
            if run.is_finished:
                storage.free_concurrency_slots_for_run(run.run_id)

    def watch() -> None:
        while pools and not stopped.wait(_POLL_SECONDS):
            for pool in pools:
                # The storage may be back in time for the next look.
                with suppress(Exception):
                    look(pool)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
