"""How what is due is split into runs."""

import shutil

import dagster as dg
from hypothesis import given, settings
from hypothesis import strategies as st

from migration_assets.model.partition import Partition
from migration_assets.model.table import TableName
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.snapshot import read_snapshot
from migration_assets.plan.poll import Piece, cut, pack, size_of
from migration_assets_tests.orchestration.test_dagster import AT_ONCE, Sensor, definitions
from migration_assets_tests.plan.test_objects import NUMBERS, dictionary

SIZES = st.lists(st.integers(0, 2**34), min_size=1, max_size=60)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(SIZES, st.integers(1, 12))
def test_each_partition_lands_in_one_share_and_the_shares_are_even(sizes, runs):
    partitions = [Partition(f"{n:03}", f"{n:03}", 1, size, "") for n, size in enumerate(sizes)]
    even, table = -(-size_of(partitions) // runs), TableName("a", "b")
    stretches = cut(partitions[::-1], even)
    assert [partition for stretch in stretches for partition in stretch] == partitions
    shares = pack([Piece({table: [p.key for p in s]}, size_of(s)) for s in stretches], runs)
    assert len(shares) <= runs
    assert sorted(key for share in shares for key in share[table]) == [p.key for p in partitions]
    heaviest = max(size_of([partitions[int(key)] for key in share[table]]) for share in shares)
    assert heaviest <= even + size_of([max(partitions, key=lambda p: p.bytes)])


def shares_of(requests):
    configs = [request.run_config["ops"].values() for request in requests]
    return [{t.split(".")[1]: k for t, k in op["config"]["due"].items()} for (op,) in configs]


def test_a_first_load_is_shared_out_in_an_order_that_fails_nothing(scenario, tmp_path):
    scenario.create_events()
    scenario.add_events(1000, 3, month=4)
    scenario.add_events(2000, 3, month=5)
    columns = "(id UInt64) ENGINE = MergeTree ORDER BY id"
    scenario.on_source(
        f"CREATE TABLE $db.north {columns} AS SELECT 1",
        f"CREATE TABLE $db.south {columns} AS SELECT 2",
        dictionary("names", NUMBERS),
        "CREATE TABLE $db.named (id UInt64, v Int64 DEFAULT dictGet('$db.names', 'v', id)) "
        "ENGINE = MergeTree ORDER BY id AS SELECT 1, 3",
        "CREATE VIEW $db.total AS SELECT count() FROM $db.events",
    )
    scenario.configure(
        "$db.*",
        *({"name": f"$db.{table}", "to": "$db.both"} for table in ("north", "south")),
        deployment={"name": "shop", "runs": 2, "min_run_size": "1MB"},
        refresh={**AT_ONCE, "verify_cron": "0 3 * * *"},
    )
    assert "No daemon" in scenario.cli("start").text
    sensor, job = Sensor(scenario), definitions(scenario).resolve_job_def("refresh")

    def tick():
        requests = sensor.requests()
        with scenario.instance() as instance:
            for request in requests:
                job.execute_in_process(request.run_config, instance=instance, tags=request.tags)
        return shares_of(requests)

    assert tick() == [{"events": [""]}, {"names": []}, {"north": [], "south": []}]
    assert tick() == [{"events": ["202403", "202404", "202405"]}, {"events": ["202401", "202402"]}]
    assert tick() == [{"named": [], "total": []}]
    for table in ("events", "named", "total"):
        scenario.assert_same(f"SELECT * FROM $db.{table}")

    nightly = definitions(scenario).resolve_schedule_def("verify_everything")
    shares = shares_of(nightly.evaluate_tick(dg.build_schedule_context()).run_requests)
    assert [len(share) for share in shares] == [3, 3]
    assert any({"north", "south"} <= share.keys() for share in shares)

    here = Project.load(scenario.file)
    here.snapshot_file.unlink()
    elsewhere = Project.load(shutil.copy(scenario.file, tmp_path / "elsewhere.yaml"))
    assert elsewhere.id == here.id
    assert len(read_snapshot(elsewhere).names) == 6


def test_start_refuses_a_plan_with_a_problem_and_a_dry_run(scenario):
    scenario.create_events()
    scenario.on_target("CREATE TABLE $db.events (id UInt8) ENGINE = MergeTree ORDER BY id")
    assert "Nothing was started" in scenario.cli("start", expect=1).err
    assert Sensor(scenario).requests() == []
    scenario.configure(dry_run=True)
    assert "dry_run" in scenario.cli("start", expect=2).err
