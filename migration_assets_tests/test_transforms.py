"""Transformed and added columns."""

import time

import pytest

from migration_assets.sandbox.mariadb import MariaDbServer
from migration_assets_tests.mysql.scenario import BY_WEEK, MySqlScenario

EVENTS = "SELECT * FROM $db.events"
SHAPED = {
    "name": "$db.events",
    "rename": {"note": "text"},
    "transform": {"text": "concat('#', text) -- a comment", "amount": "amount / 4"},
    "add_columns": {"doubled": "amount * 2", "origin": "${source_table}"},
}
EXPECTED = "SELECT id, day, concat('#', note), amount / 4, amount * 2, 'events' FROM $db.events"


def assert_refused(scenario, refusals):
    """From words of each message to the keys that earn it."""
    scenario.create_events(rows=1)
    for words, keys in refusals.items():
        scenario.configure({"name": "$db.events", **keys})
        assert words in scenario.cli("plan", expect=2).text


def corrupt(scenario, assignment, table="events"):
    scenario.on_target(
        f"ALTER TABLE $db.{table} UPDATE {assignment} WHERE id = 4 SETTINGS mutations_sync = 1"
    )


@pytest.mark.parametrize("more", [{}, {"mode": "overwrite", "partition_by": "id % 2"}])
def test_computed_columns_are_loaded_checked_and_repaired(scenario, more):
    scenario.create_events()
    scenario.configure(SHAPED | more)
    scenario.run()
    scenario.assert_same(EXPECTED, EVENTS)
    assert scenario.verify().total("equal") == 3

    parts = scenario.target_parts()
    scenario.on_source(
        "ALTER TABLE $db.events UPDATE amount = amount WHERE 1 SETTINGS mutations_sync = 1"
    )
    assert scenario.run().total("moved") == 0
    assert scenario.target_parts() == parts

    corrupt(scenario, "doubled = 0")
    assert "copy is wrong" in scenario.verify(expect=1).text
    scenario.run()
    scenario.assert_same(EXPECTED, EVENTS)
    assert not scenario.scratch_tables()


def test_a_changed_expression_makes_every_partition_stale(scenario):
    scenario.create_events()
    scenario.run()
    scenario.configure({"name": "$db.events", "transform": {"amount": "amount + 1"}})
    # The target equals the source, which is now wrong.
    assert "settings changed" in scenario.verify(expect=1).text
    assert scenario.run().total("moved") == 3
    entry = {"name": "$db.events", "transform": {"amount": "-amount"}}
    scenario.configure(entry | {"add_columns": {"at": "${exported_at}"}})
    assert scenario.run().total("moved") == 3
    scenario.assert_same("SELECT id, -amount FROM $db.events", "SELECT id, amount FROM $db.events")
    assert (
        scenario.target_value("SELECT countIf(at BETWEEN now() - 3600 AND now()) FROM $db.events")
        == 300
    )


def test_an_append_adds_only_new_rows_and_notices_a_corrupted_value(scenario):
    scenario.create_events()
    scenario.configure(SHAPED | {"mode": "append"})
    scenario.run()
    scenario.add_events(300, 10, month=1)
    scenario.run()
    scenario.assert_same(EXPECTED, EVENTS)
    scenario.verify()
    corrupt(scenario, "text = 'x'")
    assert "copy is wrong" in scenario.verify(expect=1).text

    scenario.configure(
        SHAPED | {"mode": "append", "add_columns": {"doubled": "amount", "origin": "''"}}
    )
    assert "Put the settings back" in scenario.run(expect=1).text
    assert scenario.target_value("SELECT count() FROM $db.events") == 310


def test_a_transformed_partition_key_moves_rows_between_partitions(scenario):
    scenario.create_events()
    scenario.configure({"name": "$db.events", "transform": {"day": "day + 20 * (id % 2)"}})
    scenario.run()
    scenario.on_source("ALTER TABLE $db.events DELETE WHERE id < 20 SETTINGS mutations_sync = 1")
    scenario.run()
    scenario.assert_same(
        "SELECT id, day + 20 * (id % 2) FROM $db.events", "SELECT id, day FROM $db.events"
    )
    scenario.verify()
    scenario.on_target("INSERT INTO $db.events VALUES (1, '2030-01-01', '', 0)")
    assert "203001" in scenario.verify(expect=1).text


def test_tables_that_share_a_target_keep_their_own_expressions(scenario):
    for name in "ab":
        scenario.create_events(name, rows=6)
    entries = [
        {"name": f"$db.{n}", "to": "$db.both", "add_columns": {"shop": f"'{n}'"}} for n in "ab"
    ]
    scenario.configure(*entries)
    scenario.run()
    scenario.on_source("ALTER TABLE $db.b DROP PARTITION 202401")
    scenario.add_events(6, 1, "a", month=1)
    scenario.run(expect=None)
    rows = scenario.target_rows("SELECT shop, count() FROM $db.both GROUP BY 1 ORDER BY 1")
    assert rows == [("a", 7), ("b", 6)]


def test_rows_that_expire_on_the_target_are_no_difference(scenario):
    scenario.on_source(
        "CREATE TABLE $db.events (id UInt8, age UInt8) ENGINE = MergeTree ORDER BY id",
        "INSERT INTO $db.events SELECT number, number % 2 FROM numbers(10)",
    )
    added = {"until": f"toDateTime({int(time.time())} + if(age, -60, 3600))"}
    scenario.configure({"name": "$db.events", "add_columns": added, "ttl": "until"})
    scenario.run()
    scenario.on_target("OPTIMIZE TABLE $db.events FINAL")
    assert scenario.target_value("SELECT count() FROM $db.events") == 5
    scenario.verify()
    corrupt(scenario, "age = 7")
    scenario.verify(expect=1)


def test_an_expression_that_throws_names_the_column_and_the_value(scenario):
    scenario.create_events(rows=2)
    sql = "toUInt8(if(id = 1, 'one', '0')) + 0 * length('a-salt')"
    scenario.configure({"name": "$db.events", "add_columns": {"n": sql}})
    text = scenario.run(expect=1).text
    assert "Column n: Cannot parse string 'one'" in text
    assert scenario.target_value("SELECT count() FROM $db.events") == 0
    assert "a-salt" not in text
    assert not any(b"a-salt" in scenario.read_staged(key) for key in scenario.staged())


def test_a_transform_that_would_merge_rows_away_is_not_published(scenario):
    scenario.create_events(rows=12, engine="ReplacingMergeTree")
    scenario.configure({"name": "$db.events", "transform": {"id": "intDiv(id, 2)"}})
    assert "would merge away" in scenario.run(expect=1).text


REFUSALS = {
    "cannot run": {"transform": {"amount": "amount +* 1"}},
    "`missing`": {"transform": {"amount": "missing + 1"}},
    "Aggregate function": {"transform": {"amount": "sum(amount)"}},
    "stray bracket": {"transform": {"amount": "1) FROM t --"}},
    "writes no column price": {"transform": {"price": "1"}},
    "has a column id": {"add_columns": {"id": "1"}},
    "has no type": {"add_columns": {"n": "NULL"}},
    "uses now": {"add_columns": {"n": "now()"}},
    "uses rand": {"add_columns": {"n": "rand()"}},
    "Columns may use": {"add_columns": {"n": "${nothing}"}},
    "recognises its rows": {"add_columns": {"n": "${exported_at}"}, "mode": "append"},
    "route: parts": {"add_columns": {"n": "1"}, "route": "parts"},
    "sum_columns would differ": {"transform": {"amount": "1"}, "sum_columns": "amount"},
}


def test_plan_refuses_what_could_not_run_or_be_checked(scenario):
    assert_refused(scenario, REFUSALS)


def test_mysql_rows_are_transformed_too(make_scenario, tmp_path):
    with MariaDbServer(tmp_path / "mariadb") as server:
        scenario = make_scenario(MySqlScenario, source=server)
        scenario.create_hits()
        added = {"pair": "[user_id, location_id]", "half": "user_id / 2"}
        scenario.configure(BY_WEEK | {"transform": {"type": "upper(type)"}, "add_columns": added})
        scenario.run()
        scenario.on_source("UPDATE hits SET type = 'new' WHERE id = 5")
        assert scenario.run().total("moved") == 1
        scenario.assert_same(
            "SELECT id, UPPER(type), location_id, user_id / 2e0 FROM hits",
            "SELECT id, type, pair[2], half FROM $db.hits",
        )
        scenario.verify()
        corrupt(scenario, "pair = [1]", "hits")
        scenario.verify(expect=1)
