"""A command that waits for a pool may have no daemon to clear the way, so it does that itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from migration_assets.orchestration.liveness import beat_tags, reap_dead_runs
from migration_assets.orchestration.pools import op_pool
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.repeating import repeating

_POLL_SECONDS = 1


@contextmanager
def clearing_the_way(project: Project, instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    pools = {project.settings.dagster.source_pool, project.settings.dagster.target_pool} - {""}
    storage, announced = instance.event_log_storage, set[str]()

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

    with repeating(lambda: list(map(look, pools)), _POLL_SECONDS):
        yield
