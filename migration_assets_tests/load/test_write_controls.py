"""Statements around a write, batch sizes, rejected rows and conflicts."""

import json
import random
from datetime import UTC, datetime

import dagster as dg
import pytest
from pydantic import ValidationError

from migration_assets.clickhouse.sql.parameters import filled
from migration_assets.config.tables import TableSettings
from migration_assets.model.errors import UnreachableError
from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.sandbox.server import running
from migration_assets.staging.commit_records import CommitRecords
from migration_assets_tests.load.faults.worker import Trap, Worker
from migration_assets_tests.load.test_transforms import assert_refused
from migration_assets_tests.sources.maxcompute.scenario import MaxComputeScenario
from migration_assets_tests.sources.maxcompute.stand_in import StandIn

ROWS = "SELECT * FROM $db.t"
ISOLATE = {"name": "$db.t", "transform": {"n": "toUInt32(n)"}, "on_failed_batch": "isolate"}
KEYED = {"name": "$db.t", "unique_key": "k"}


def rejected_rows(scenario, kind):
    keys = [key for key in scenario.staged() if kind in key]
    return [json.loads(line) for key in keys for line in scenario.read_staged(key).splitlines()]


def create_numbers(scenario, rows, bad):
    """`n` is the id as text, unless the id is among `bad`."""
    scenario.on_source(
        "CREATE TABLE $db.t (id UInt64, n String, v Int64) ENGINE = MergeTree ORDER BY id",
        f"INSERT INTO $db.t SELECT number, concat(if(number IN {bad}, 'x', ''), toString(number)), "
        f"1 FROM numbers({rows})",
    )


def create_keyed(scenario, rows, partition_by="tuple()"):
    scenario.on_source(
        "CREATE TABLE $db.t (id UInt8, k UInt8, v String) ENGINE = MergeTree "
        f"PARTITION BY {partition_by} ORDER BY id",
        f"INSERT INTO $db.t VALUES {rows}",
    )


def letters(scenario):
    return "".join(v for (v,) in scenario.target_rows("SELECT v FROM $db.t ORDER BY v"))


def edit_on_target(scenario, change):
    scenario.on_target(f"ALTER TABLE $db.t {change} SETTINGS mutations_sync = 1")


@pytest.mark.parametrize("rows", [40, pytest.param(1_000_000, marks=pytest.mark.soak)])
def test_ten_bad_rows_load_the_rest_are_kept_with_reasons_and_fail_a_limit_of_nine(scenario, rows):
    bad = random.Random(7).sample(range(rows), 10)
    thrown, too_large, violations = bad[:6], bad[6:8], bad[8:]
    create_numbers(scenario, rows, thrown)
    scenario.on_source(
        f"ALTER TABLE $db.t UPDATE v = if(id IN {too_large}, 300, 13) WHERE id IN {bad[6:]} "
        "SETTINGS mutations_sync = 1"
    )
    scenario.on_target(
        "CREATE TABLE $db.t (id UInt64, n UInt32, v UInt8, CONSTRAINT lucky CHECK v != 13) "
        "ENGINE = MergeTree ORDER BY id"
    )
    scenario.configure(ISOLATE | {"max_rejected": 9})
    assert "max_rejected allows 9" in scenario.run(expect=1).text
    assert scenario.target_value("SELECT count() FROM $db.t") == 0

    scenario.configure(ISOLATE | {"max_rejected": 10})
    assert "10 rejected rows set aside" in scenario.run().text
    summary = "SELECT count(), sum(cityHash64(id, toString(n), toString(v))) FROM $db.t"
    scenario.assert_same(f"{summary} WHERE id NOT IN {bad}", summary)
    reasons = {int(r["row"]["id"]): r["reason"] for r in rejected_rows(scenario, "rejected-")}
    assert reasons.keys() == set(bad)
    assert all(f"Column n: Cannot parse string 'x{i}'" in reasons[i] for i in thrown)
    assert all("cannot hold the value 300" in reasons[i] for i in too_large)
    assert all("Constraint lucky" in reasons[i] for i in violations)
    assert "10 rejected rows" in scenario.verify().text
    assert not scenario.scratch_tables()
    with scenario.instance() as instance:
        event = instance.get_latest_materialization_event(dg.AssetKey(["import", scenario.db, "t"]))
    shown = event.asset_materialization.metadata
    assert shown["rejected_rows"].value == 10
    assert shown["dagster/partition_row_count"].value == rows - 10


@pytest.mark.soak
def test_rejected_rows_stay_accounted_for_and_load_once_the_target_takes_them(scenario):
    scenario.create_events("t", rows=30)
    scenario.on_target(
        "CREATE TABLE $db.t (id UInt64, day Date, note Nullable(String), amount Int64, CONSTRAINT "
        "c CHECK toMonth(day) != 1 AND id != 2) ENGINE = MergeTree PARTITION BY id % 2 ORDER BY id"
    )
    scenario.configure({"name": "$db.t", "on_failed_batch": "isolate", "max_rejected": "100%"})
    scenario.run()
    scenario.assert_same(f"{ROWS} WHERE toMonth(day) != 1 AND id != 2", ROWS)
    scenario.verify()
    edit_on_target(scenario, "DELETE WHERE id = 3")
    scenario.verify(expect=1)
    scenario.run()
    scenario.on_source(
        "ALTER TABLE $db.t UPDATE amount = amount WHERE 1 SETTINGS mutations_sync = 1"
    )
    assert scenario.run().total("moved") == 0

    scenario.configure("$db.t")
    scenario.verify(expect=1)
    scenario.configure({"name": "$db.t", "on_failed_batch": "isolate", "max_rejected": "100%"})
    scenario.on_target("ALTER TABLE $db.t DROP CONSTRAINT c")
    scenario.run()
    scenario.assert_same(ROWS)


def test_a_failed_batch_can_be_rejected_whole(scenario):
    create_numbers(scenario, 100, [42])
    scenario.configure(
        ISOLATE | {"on_failed_batch": "reject", "batch_rows": 20, "max_rejected": "20%"}
    )
    scenario.run()
    rejected = rejected_rows(scenario, "rejected-")
    ids = [int(r["row"]["id"]) for r in rejected]
    assert len(ids) == 20
    assert all(
        "Its batch failed. Column n: Cannot parse string 'x42'" in r["reason"] for r in rejected
    )
    scenario.assert_same(f"SELECT id FROM $db.t WHERE id NOT IN {ids}", "SELECT id FROM $db.t")
    scenario.verify()


def test_an_append_delivers_a_rejected_row_once_it_is_corrected(scenario):
    create_numbers(scenario, 8, [2, 5])
    scenario.configure(ISOLATE | {"mode": "append"}, target={"user": "least_writer"})
    scenario.run()
    scenario.on_source("ALTER TABLE $db.t UPDATE n = '5' WHERE id = 5 SETTINGS mutations_sync = 1")
    assert "1 rejected row set" in scenario.run().text
    assert scenario.target_rows("SELECT n FROM $db.t ORDER BY n") == [
        (n,) for n in range(8) if n != 2
    ]
    scenario.verify()
    edit_on_target(scenario, "DELETE WHERE id = 5")
    scenario.verify(expect=1)


def test_no_write_is_larger_than_the_batch(scenario):
    limits = {"by_rows": {"batch_rows": 100}, "by_bytes": {"batch_bytes": "4KB"}}
    for name in limits:
        scenario.on_source(
            f"CREATE TABLE $db.{name} (id UInt64) ENGINE = MergeTree ORDER BY id SETTINGS "
            "max_bytes_to_merge_at_max_space_in_pool = 0 AS SELECT number FROM numbers(2000)"
        )
    scenario.configure(*({"name": f"$db.{name}", **keys} for name, keys in limits.items()))
    scenario.run()
    sql = "SELECT table, max(rows) FROM system.parts WHERE database = '$db' AND active GROUP BY 1"
    largest = dict(scenario.target_rows(sql))
    assert largest["by_rows"] == 100
    assert 250 <= largest["by_bytes"] <= 500


def test_conflicts_within_a_load_stop_it_or_are_resolved_in_the_source_s_order(scenario):
    # Across two source partitions, and with one row twice.
    create_keyed(scenario, "(1,1,'a'), (2,1,'b'), (3,1,'c'), (4,2,'d'), (4,2,'d')", "id % 2")
    entry = KEYED | {"partition_by": "none"}
    scenario.configure(entry)
    assert "Conflicting rows: 3. Another row has (k) = (1)" in scenario.run(expect=1).text
    scenario.configure(entry, show_values=False)
    assert "Conflicting rows: 3. `show_values: false` hides" in scenario.run(expect=1).text
    assert not letters(scenario)
    for policy, kept, lost in (("keep", "ad", "bcd"), ("replace", "cd", "abd")):
        scenario.configure(entry | {"on_conflict": policy})
        assert "3 conflicting rows" in scenario.run().text
        assert letters(scenario) == kept
        assert sorted(r["row"]["v"] for r in rejected_rows(scenario, "conflicts/")) == list(lost)
    scenario.verify()

    scenario.on_source("ALTER TABLE $db.t DELETE WHERE id = 3 SETTINGS mutations_sync = 1")
    scenario.run()
    assert letters(scenario) == "bd"
    edit_on_target(scenario, "UPDATE v = 'a' WHERE k = 1")
    scenario.verify(expect=1)


def test_a_null_key_conflicts_with_nothing(scenario):
    create_keyed(scenario, "(1,0,'a'), (2,0,'b'), (3,1,'c'), (4,1,'d')")
    scenario.configure(KEYED | {"transform": {"k": "nullIf(k, 0)"}, "on_conflict": "keep"})
    scenario.run()
    assert letters(scenario) == "abc"
    assert scenario.verify().total("rows") == 3


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        ("error", "xy"),
        pytest.param("keep", "bexy", marks=pytest.mark.soak),
        ("replace", "adey"),
    ],
)
def test_an_append_meets_existing_keys_once_though_a_record_is_lost(
    scenario, monkeypatch, policy, kept
):
    record = CommitRecords.record_delivery

    def fail_once(*_):
        monkeypatch.setattr(CommitRecords, "record_delivery", record)
        raise UnreachableError("No answer.")

    create_keyed(scenario, "(1,1,'a'), (2,2,'b'), (3,2,'c')")
    scenario.on_target(
        "CREATE TABLE $db.t (id UInt8, k UInt8, v String) ENGINE = MergeTree ORDER BY id",
        "INSERT INTO $db.t VALUES (8,1,'x'), (9,9,'y')",
    )
    scenario.configure(KEYED | {"mode": "append", "on_conflict": policy})
    monkeypatch.setattr(CommitRecords, "record_delivery", fail_once)
    status = int(policy == "error")
    scenario.run(expect=status)
    scenario.on_source("INSERT INTO $db.t VALUES (4,3,'e'), (5,2,'d')")
    scenario.run(expect=status)
    assert letters(scenario) == kept
    if not status:
        assert len(rejected_rows(scenario, "conflicts/")) == 3
        scenario.verify()
        edit_on_target(scenario, "DELETE WHERE v = 'e'")
        scenario.verify(expect=1)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(12))
def test_a_killed_run_ends_as_an_undisturbed_one_would(scenario, seed):
    mode = ("mirror", "overwrite", "append")[seed % 3]
    policy = ("replace", "keep")[seed % 2]
    create_keyed(scenario, "(1,1,'a'), (2,2,'b'), (3,1,'c'), (4,3,'!'), (5,2,'d')", "intDiv(id, 3)")
    scenario.on_target("CREATE TABLE $db.log (partition String) ENGINE = Log")
    entry = {
        "transform": {"v": "if(throwIf(v = '!'), '', upper(v))"},
        "on_failed_batch": "isolate",
        "after_sql": "INSERT INTO $db.log VALUES (${partition})",
    }
    scenario.configure(
        KEYED | entry | {"mode": mode, "on_conflict": policy, "partition_by": "none"}
    )
    rng = random.Random(seed)
    for marker in rng.sample(["ALTER TABLE", "receipts/", "RENAME", "INSERT INTO", "DROP"], 3):
        Worker(scenario.file, Trap(rng.randrange(4), marker, victim=0)).wait()
    scenario.run()
    assert letters(scenario) == {"replace": "CD", "keep": "AB"}[policy]
    assert set(scenario.target_rows("SELECT * FROM $db.log")) == {("0",), ("1",)}
    scenario.verify()
    assert not scenario.scratch_tables()


@pytest.mark.soak
def test_all_controls_hold_on_a_sharded_target(make_scenario, tmp_path):
    servers = [ClickHouseServer(tmp_path / name, password="one-for-all") for name in "ab"]
    for server in servers:
        server.add_cluster("new", [[member] for member in servers])
    with running(*servers):
        scenario = make_scenario(target=servers[0])
        create_numbers(scenario, 40, [39])
        keys = {"add_columns": {"k": "id % 10"}, "unique_key": "k", "on_conflict": "replace"}
        entries = ISOLATE | keys, ISOLATE | keys | {"name": "$db.u", "mode": "append"}
        scenario.on_source(
            "CREATE TABLE $db.u ENGINE = MergeTree ORDER BY id AS SELECT * FROM $db.t"
        )
        scenario.configure(*entries, target={"cluster": "new"})
        scenario.run()
        for table in "tu":
            rows = scenario.target_rows(f"SELECT n, _shard_num FROM $db.{table} ORDER BY n")
            assert [n for n, _ in rows] == list(range(29, 39))
            assert {shard for _, shard in rows} == {1, 2}
        scenario.verify()


def test_plan_refuses_a_key_that_it_could_not_enforce(scenario):
    refusals = {
        "Add day": {"unique_key": "id"},
        "needs a MergeTree": {"unique_key": "id", "engine": "Log"},
        "writes no column k": {"unique_key": "k"},
        "rows that expired": {"unique_key": "day", "on_conflict": "keep", "ttl": "day + 9000"},
        "cannot be NULL": {
            "unique_key": ["day", "note"],
            "on_conflict": "replace",
            "mode": "append",
        },
        "Statement 2 in after_sql": {"after_sql": ["SELECT 1", "SELEC 2"]},
        "not a scheduling parameter": {"before_sql": "SELECT ${nothing}"},
    }
    assert_refused(scenario, refusals)


@pytest.mark.parametrize(
    "keys",
    [
        {"on_conflict": "keep"},
        {"max_rejected": 5},
        {"on_failed_batch": "isolate", "max_rejected": "101%"},
        {"on_failed_batch": "isolate", "max_rejected": 0.5},
        {"batch_rows": 0},
        {"transform": {"a": ""}},
    ],
)
def test_settings_that_would_do_nothing_or_mean_nothing_are_refused(keys):
    with pytest.raises(ValidationError):
        TableSettings(name="a.b", **keys)


def test_statements_run_around_each_due_partition_and_again_after_a_failure(scenario):
    scenario.create_events("t", rows=6)
    scenario.on_target("CREATE TABLE $db.log (entry String) ENGINE = Log")
    note = (
        "INSERT INTO $db.log SELECT concat('{} ${{partition}} ', ${{bizdate}}, ' ', "
        "toString(count())) "
        "FROM `${{database}}`.`${{table}}` WHERE _partition_id = ${{partition_id}}"
    )
    gate = "INSERT INTO $db.gate VALUES (1)"
    hooks = {"before_sql": note.format("before"), "after_sql": [note.format("after"), gate]}
    scenario.configure({"name": "$db.t", "partitions": ["202401", "202402"], **hooks})

    def run(expect=0):
        scenario.on_target("TRUNCATE TABLE $db.log")
        text = scenario.run("--bizdate", "20240229", expect=expect).text
        return text, sorted(entry for (entry,) in scenario.target_rows("SELECT * FROM $db.log"))

    def entries(before):
        counts = (("after", 2), ("before", before))
        return [f"{hook} {key} 20240229 {n}" for hook, n in counts for key in (202401, 202402)]

    text, log = run(expect=1)
    assert "Statement 2 in after_sql failed" in text
    assert log == entries(before=0)
    scenario.on_target("CREATE TABLE $db.gate (n UInt8) ENGINE = Log")
    assert run()[1] == entries(before=2)
    assert run()[1] == []


def test_a_statement_before_can_clear_the_way_and_its_failure_writes_nothing(scenario):
    scenario.create_events("t", rows=2)
    scenario.on_target(
        "CREATE TABLE $db.t (id UInt64, day Date, note Nullable(String), amount Int64) "
        "ENGINE = MergeTree PARTITION BY toYYYYMM(day) ORDER BY id",
        "INSERT INTO $db.t VALUES (99, '2024-01-01', '', 0)",
    )
    scenario.configure({"name": "$db.t", "mode": "append", "before_sql": "SELECT throwIf(1)"})
    assert "nothing was written" in scenario.run(expect=1).text
    assert scenario.target_value("SELECT count() FROM $db.t") == 1
    scenario.configure(
        {"name": "$db.t", "before_sql": "ALTER TABLE $db.t DROP PARTITION ${partition}"}
    )
    scenario.run()
    scenario.assert_same(ROWS)


def test_partitions_that_are_published_together_wait_for_each_other_s_statements(scenario):
    scenario.create_events("t", rows=6)
    entry = {"name": "$db.t", "partition_by": "none"}
    scenario.configure(entry | {"before_sql": "SELECT throwIf(${partition} = '202402')"})
    assert scenario.run(expect=1).total("failed") == 3
    assert scenario.target_value("SELECT count() FROM $db.t") == 0


def test_each_maxcompute_partition_has_its_own_business_date_and_bad_rows(make_scenario):
    with StandIn() as service:
        scenario = make_scenario(MaxComputeScenario, source=service)
        table = scenario.create("t", {"n": "string"}, {"ds": "string"})
        for day in ("20240101", "20240102"):
            table.write([("1",), ("x",)], day)
        scenario.on_target("CREATE TABLE $db.log (partition String, day String) ENGINE = Log")
        strict = {"transform": {"n": "toUInt32(assumeNotNull(n))"}}
        note = "INSERT INTO $db.log VALUES (${partition}, ${yyyy-mm-dd})"
        scenario.configure(ISOLATE | strict | {"partitions": "ds=${bizdate}", "after_sql": note})
        scenario.run("--bizdate", "20240101..20240102")
        assert scenario.loaded(table="t") == {"20240101": 1, "20240102": 1}
        log = scenario.target_rows("SELECT * FROM $db.log ORDER BY day")
        assert log == [("20240101", "2024-01-01"), ("20240102", "2024-01-02")]
        scenario.verify()


def test_a_parameter_stays_data_wherever_it_stands(target):
    rng, moment = random.Random(1), datetime(2024, 3, 1, tzinfo=UTC)
    names = '(SELECT 1 AS "a${p}", 2 AS `b${p}`)'
    template = "SELECT ${p}, '\\d${p}', `a${p}`, \"b${p}\" FROM " + names + " -- ${p}"
    for _ in range(50):
        value = "".join(
            rng.choices(["'", '"', "`", "\\", "\n", "${p}", "$$", "--", ";", "é", "a"], k=5)
        )
        assert target.rows(filled(template, moment, {"p": value}) + "\n") == [
            (value, f"\\d{value}", 1, 2)
        ]
    assert filled("$[yyyy-mm-dd] '$${p} $[0]'", moment, {}) == "'2024-03-01' '${p} $[0]'"
    with pytest.raises(ValueError, match="not a parameter"):
        filled("SELECT $$ ${p} $$", moment, {"p": "$$"})


def test_bytehouse_runs_statements_and_refuses_the_other_controls(make_scenario, tenant):
    scenario = make_scenario(target=tenant)
    for name in "tu":
        scenario.create_events(name, rows=2)
    copy = "INSERT INTO $db.log SELECT count() FROM $db.t"
    scenario.on_target("CREATE TABLE $db.log (n UInt64) ENGINE = CnchMergeTree ORDER BY n")
    scenario.configure({"name": "$db.t", "after_sql": copy}, {"name": "$db.u", "unique_key": "day"})
    assert "need a ClickHouse target" in scenario.plan(expect=2).text
    scenario.run("--table", "$db.t")
    assert scenario.target_rows("SELECT n FROM $db.log") == [(2,)]
