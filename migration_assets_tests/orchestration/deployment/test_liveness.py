"""Which runs hold their tables, when other machines launch, retry and run them."""

import time
from unittest.mock import patch

import dagster as dg
import pytest
from dagster._core.remote_origin import (
    RegisteredCodeLocationOrigin,
    RemoteJobOrigin,
    RemoteRepositoryOrigin,
)
from dagster._core.storage.dagster_run import RunOpConcurrency

from migration_assets.model.table import TableName
from migration_assets.orchestration import liveness
from migration_assets.orchestration.keys import Keys

TABLES = {TableName("shop", f"table_{number}") for number in range(300)}
TAGS = liveness.run_tags("project", TABLES)
LONG_AGO = {".dagster/migration_heartbeat": "1"}
ORIGIN = RemoteJobOrigin(RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("a"), "b"), "refresh")


@pytest.fixture
def instance():
    retries = {"run_retries": {"enabled": True, "max_retries": 1}}
    with dg.DagsterInstance.ephemeral(settings=retries) as opened:
        yield opened


def started(instance, tags=TAGS, **more):
    status = dg.DagsterRunStatus.STARTED
    return instance.add_run(dg.DagsterRun("refresh", status=status, tags=tags, **more))


def busy(instance):
    return liveness.busy_tables(instance, "project", (), Keys(None))


def clock_ahead(seconds):
    """Of the judge alone."""
    return patch.object(liveness, "time", **{"time.return_value": time.time() + seconds})


def test_a_heartbeat_is_judged_by_no_machine_s_clock(instance):
    run = started(instance, {})
    with clock_ahead(-3600), liveness.beating(instance, run.run_id, TAGS), clock_ahead(3600):
        assert busy(instance) == TABLES
    assert max(map(len, TAGS.values())) <= 2000


def test_a_dead_run_holds_its_tables_until_its_retry_does(instance):
    dead = started(instance, remote_job_origin=ORIGIN)
    instance.add_run_tags(dead.run_id, liveness.beat_tags(instance, dead.run_id) | LONG_AGO)
    inherited = instance.get_run_by_id(dead.run_id).tags
    assert busy(instance) == TABLES
    assert instance.get_run_by_id(dead.run_id).is_failure

    retry = started(instance, inherited)
    instance.add_run_tags(dead.run_id, {"dagster/auto_retry_run_id": retry.run_id})
    assert busy(instance) == TABLES
    with clock_ahead(3600):
        assert busy(instance) == set()
    assert busy(instance) == set()


def test_a_run_that_waits_for_a_slot_is_not_dead(instance):
    storage = instance.event_log_storage
    storage.set_concurrency_slots("pool", 1)
    storage.claim_concurrency_slot("pool", "other", "step")
    pools = RunOpConcurrency(
        root_key_counts={"pool": 1}, has_unconstrained_root_nodes=False, all_pools={"pool"}
    )
    run = started(instance, run_op_concurrency=pools)
    storage.claim_concurrency_slot("pool", run.run_id, "step")
    with clock_ahead(3600):
        assert busy(instance) == TABLES
        storage.free_concurrency_slots_for_run("other")
        assert busy(instance) == set()
    assert storage.get_concurrency_info("pool").pending_steps == []


def test_a_run_may_go_on_with_the_user_s_own_steps_after_ours(instance):
    run = started(instance, {})
    with liveness.beating(instance, run.run_id, TAGS):
        instance.add_run_tags(run.run_id, LONG_AGO)
    with clock_ahead(3600):
        assert busy(instance) == set()
    assert not instance.get_run_by_id(run.run_id).is_finished


def test_a_command_clears_dead_runs_out_of_both_pools_and_says_that_it_waits(scenario):
    scenario.create_events(rows=2)
    scenario.configure(dagster={"source_pool": "old", "target_pool": "new"})
    with scenario.instance() as instance:
        # Of another migration: killed at work, killed as it waited, and failed by hand.
        silent = [started(instance, TAGS | LONG_AGO) for _ in range(2)]
        failed = instance.add_run(dg.DagsterRun("refresh", status=dg.DagsterRunStatus.FAILURE))
        for pool, runs in (("old", silent), ("new", [failed])):
            instance.event_log_storage.set_concurrency_slots(pool, 1)
            for run in runs:
                instance.event_log_storage.claim_concurrency_slot(pool, run.run_id, "step")
        said = scenario.run().err
        assert all(f"Waiting for a slot in the pool {pool}." in said for pool in ("old", "new"))
        assert all(instance.get_run_by_id(run.run_id).is_failure for run in silent)
    scenario.assert_same("SELECT * FROM $db.events")
