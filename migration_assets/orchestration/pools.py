"""Holds a slot in the source's concurrency pool and one in the target's, for each step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from migration_assets.orchestration.liveness import (
    PROJECT_TAG,
    beat_tags,
    beating,
    reap_dead_runs,
    repeating,
)
from migration_assets.orchestration.project import Project

_POLL_SECONDS = 1


def op_pool(project: Project) -> str | None:
    """Returns the pool in which Dagster itself takes a slot for each op, if any."""
    settings = project.settings.dagster
    return settings.source_pool or settings.target_pool or None


@contextmanager
def target_slot(project: Project, context: dg.OpExecutionContext) -> Iterator[None]:
    """Holds a slot in the target's pool, since Dagster gives an op only one pool."""
    pool, storage = project.settings.dagster.target_pool, context.instance.event_log_storage
    if pool in ("", op_pool(project)):
        yield
        return
    claimant = context.run_id, f"{context.op.name}.target"

    def claim() -> bool:
        limit = next((limit for limit in storage.get_pool_limits() if limit.name == pool), None)
        default = storage.get_pool_config().default_pool_limit
        if limit is None and default is None:
            return True
        if limit is None or (limit.from_default and limit.limit != default):
            storage.initialize_concurrency_limit_to_default(pool)
        return bool(storage.claim_concurrency_slot(pool, *claimant).is_claimed)

    try:
        if not claim():
            message = f"Waiting for a slot in the pool {pool}."
            context.log.info(message)
            project.listener.on_warning(message)
            with beating(context.instance, context.run_id, {PROJECT_TAG: project.id}):
                while not claim():
                    time.sleep(_POLL_SECONDS)
        yield
    finally:
        storage.free_concurrency_slot_for_step(*claimant)


@contextmanager
def freeing_pool_slots(
    project: Project, instance: dg.DagsterInstance, run_id: str
) -> Iterator[None]:
    """Frees the slots of dead runs while this run waits for one, as a daemon would."""
    storage, announced = instance.event_log_storage, set[str]()

    def poll(pool: str) -> None:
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

    with repeating(lambda: list(map(poll, _pools(project))), _POLL_SECONDS):
        yield


def is_awaited(project: Project, instance: dg.DagsterInstance) -> bool:
    """Returns whether another run waits for one of the migration's pools."""
    pools = _pools(project)
    if not pools:
        return False
    if any(instance.event_log_storage.get_concurrency_info(p).pending_step_count for p in pools):
        return True
    queued = instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.QUEUED]))
    needs = (run.run_op_concurrency for run in queued)
    return any(not pools.isdisjoint(need.all_pools or ()) for need in needs if need)


def _pools(project: Project) -> set[str]:
    return {project.settings.dagster.source_pool, project.settings.dagster.target_pool} - {""}
