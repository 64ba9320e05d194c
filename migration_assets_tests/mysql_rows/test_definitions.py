"""A MySQL table's defaults, comments and column order follow, in both kinds of sync."""

import pytest

from migration_assets_tests.test_definitions import differences

COLUMNS = "FROM system.columns WHERE database = '$db' AND table = 't' AND name NOT LIKE '\\_%'"


@pytest.mark.parametrize("sync", ["rows", "partitions"])
def test_columns_keep_their_place_and_comments_follow(scenario, sync):
    scenario.create(sync=sync)
    scenario.on_source(
        "ALTER TABLE t ADD x int AFTER id, MODIFY s varchar(20) COMMENT 'text' FIRST, COMMENT 'all'"
    )
    scenario.run()
    assert scenario.target_rows(f"SELECT name, comment {COLUMNS} ORDER BY position") == [
        ("s", "text"),
        ("id", ""),
        ("x", ""),
        ("v", ""),
    ]
    assert "COMMENT 'all'" in scenario.target_value("SHOW CREATE TABLE $db.t")
    scenario.assert_same("SELECT * FROM t", f"SELECT * FROM $db.t{'_live' * (sync == 'rows')}")
    assert differences(scenario) == {}
