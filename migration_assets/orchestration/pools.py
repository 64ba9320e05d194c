"""A slot in the source's concurrency pool and one in the target's, for each step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from migration_assets.orchestration.liveness import PROJECT_TAG, beating
from migration_assets.orchestration.project import Project

_POLL_SECONDS = 1


def op_pool(project: Project) -> str | None:
    settings = project.settings.dagster
    return settings.source_pool or settings.target_pool or None


@contextmanager
def target_slot(project: Project, context: dg.OpExecutionContext) -> Iterator[None]:
    """An op has only one pool, so the step claims its slot in the second itself."""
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


def is_awaited(project: Project, instance: dg.DagsterInstance) -> bool:
    """Whether another run waits for one of its pools. A run that could go on then gives way."""
    pools = {project.settings.dagster.source_pool, project.settings.dagster.target_pool} - {""}
    if not pools:
        return False
    if any(instance.event_log_storage.get_concurrency_info(p).pending_step_count for p in pools):
        return True
    queued = instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.QUEUED]))
    needs = (run.run_op_concurrency for run in queued)
    return any(not pools.isdisjoint(need.all_pools or ()) for need in needs if need)
