"""Whole runs that bring a loaded table up to date."""

import random
import threading
import time

import pymysql
import pytest

HITS = "SELECT * FROM $db.hits"


def test_only_changed_weeks_reload_and_an_emptied_week_is_emptied(either):
    either.create_hits()
    assert either.run().total("moved") == 3
    assert either.target_partitions("hits") == {"20240101": 34, "20240108": 28, "20240115": 28}
    parts = either.target_parts()
    assert either.run().total("moved") == 0
    assert either.target_parts() == parts

    either.on_source(
        "DELETE FROM hits WHERE created_at >= '2024-01-15'",
        "UPDATE hits SET created_at = NULL WHERE id = 8",
    )
    assert either.run().total("moved") == 3
    assert either.target_partitions("hits") == {"0": 1, "20240101": 34, "20240108": 27}
    assert parts[0] in either.target_parts()
    either.assert_same(HITS)


def test_a_purged_log_and_a_lost_index_reload_only_what_differs(scenario):
    scenario.create_hits()
    scenario.run()
    scenario.on_source("UPDATE hits SET type = 'new' WHERE id = 8", "FLUSH BINARY LOGS")
    while len(logs := scenario.source_rows("SHOW BINARY LOGS")) > 1:
        scenario.on_source(f"PURGE BINARY LOGS TO '{logs[-1][0]}'")
        time.sleep(0.05)
    result = scenario.run()
    assert (result.total("moved"), result.total("equal")) == (1, 2)

    scenario.on_source("DELETE FROM hits WHERE created_at >= '2024-01-15'")
    scenario.delete_staged(*scenario.staged("sources/"))
    result = scenario.run()
    assert (result.total("moved"), result.total("equal")) == (1, 2)
    scenario.assert_same(HITS)


def test_new_rows_are_appended_unless_one_commits_late_with_a_lower_id(either):
    def rows_exported():
        either.run()
        either.assert_same(
            "SELECT count(*), sum(user_id * id) % 1000003 = 0, max(id) FROM $db.hits"
        )
        manifest = max(either.manifests(), key=lambda manifest: manifest["attempt"])
        return (
            manifest["stored"]["rows"]
            - (manifest["base"] or {"stored": {"rows": 0}})["stored"]["rows"]
        )

    insert = "INSERT hits (user_id, location_id, created_at) VALUES (1, 1, '2024-01-02')"
    either.create_hits(rows=10_000, days=7)
    with either.session() as late:
        late.execute("BEGIN")
        late.execute(insert)
        either.on_source(insert)
        assert rows_exported() == 10_001
        either.on_source(insert, insert)
        assert rows_exported() == 2
        late.execute("COMMIT")
    assert rows_exported() == 10_004
    either.on_source(insert, "UPDATE hits SET type = 'new' WHERE id = 5")
    assert rows_exported() == 10_005
    either.assert_same(HITS)


def test_an_online_schema_change_and_a_truncate_reach_the_target(scenario):
    scenario.on_source("CREATE TABLE t (id int PRIMARY KEY, a int)", "INSERT t VALUES (1, 5)")
    scenario.configure("$db.t")
    scenario.run()
    scenario.on_source(
        "CREATE TABLE _t_new LIKE t",
        "ALTER TABLE _t_new ADD c int DEFAULT 3 AFTER id",
        "INSERT _t_new (id, a) SELECT * FROM t",
        "RENAME TABLE t TO _t_old, _t_new TO t",
        "INSERT t VALUES (2, 8, 6)",
        "DROP TABLE _t_old",
    )
    scenario.run()
    assert scenario.target_rows("SELECT id, c, a FROM $db.t ORDER BY id") == [(1, 3, 5), (2, 8, 6)]
    scenario.on_source("INSERT t VALUES (3, 0, 5)", "ALTER TABLE t CHANGE a b int")
    scenario.run()
    assert scenario.target_rows("SELECT b FROM $db.t ORDER BY id") == [(5,), (6,), (5,)]
    scenario.on_source("truncate t", "INSERT t VALUES (600000, 1, 1)")
    scenario.run()
    assert scenario.target_rows("SELECT id FROM $db.t") == [(600000,)]


def test_verify_finds_a_change_that_was_kept_out_of_the_log_and_run_repairs_it(scenario):
    scenario.create_hits()
    scenario.run()
    scenario.on_source("SET sql_log_bin = 0", "UPDATE hits SET user_id = 0 WHERE id = 8")
    assert scenario.verify(expect=1).total("different") == 1
    assert scenario.run().total("moved") == 1
    scenario.assert_same(HITS)


def random_change(rng):
    day = rng.choice(
        ["NULL", *(f"'2024-01-01' + INTERVAL {rng.randrange(900)} HOUR" for _ in range(9))]
    )
    rows = f"id BETWEEN {(first := rng.randrange(12_000))} AND {first + rng.randrange(20)}"
    return rng.choice(
        [
            *[f"INSERT hits VALUES (NULL, 'new', {rng.randrange(99)}, 1, {day})"] * 4,
            f"UPDATE hits SET user_id = user_id + 1, type = NULL WHERE {rows}",
            f"UPDATE hits SET created_at = {day} WHERE {rows}",
            f"DELETE FROM hits WHERE {rows}",
            *("BEGIN", "COMMIT", "COMMIT", "ROLLBACK"),
        ]
    )


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 20))]
)
def test_hits_ends_equal_after_random_changes_and_kills(scenario, seed):
    scenario.create_hits(rows=12_000, days=9)
    stop, rng, written = threading.Event(), random.Random(seed), []

    def write(own):
        with scenario.session() as cursor:
            while not stop.wait(0.01):
                try:
                    written.append(cursor.execute(random_change(own)))
                except pymysql.OperationalError as error:
                    assert error.args[0] == 1213, "only a deadlock is expected"  # noqa: PT017

    def kill_during_a_run():
        before = scenario.staged("exports/").keys()
        with scenario.spawn("run") as process:
            while process.poll() is None and not scenario.staged("exports/").keys() - before:
                time.sleep(0.05)
            time.sleep(rng.random() * 0.4)
            process.kill()

    writers = [threading.Thread(target=write, args=[random.Random(rng.random())]) for _ in "ab"]
    for writer in writers:
        writer.start()
    try:
        for _ in range(2):
            kill_during_a_run()
            scenario.run()
    finally:
        stop.set()
        for writer in writers:
            writer.join()
    scenario.run()
    assert sum(written) > 100
    scenario.assert_same(HITS)
    scenario.verify()
    assert scenario.scratch_tables() == []
