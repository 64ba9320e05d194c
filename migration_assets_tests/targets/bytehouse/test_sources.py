"""MySQL as the source. MaxCompute's turn is among its own tests of types."""

import pytest

from migration_assets_tests.sources.mysql.scenario import MySqlScenario


@pytest.fixture
def scenario(request, make_scenario, tenant):
    return make_scenario(MySqlScenario, source=request.getfixturevalue("mariadb"), target=tenant)


def test_a_mysql_table_is_generated_loaded_and_refreshed(scenario):
    scenario.on_source(
        "CREATE TABLE t (id bigint unsigned PRIMARY KEY, note text, price decimal(12, 2), "
        "ratio double, day date NOT NULL, at datetime(3), size enum('s', 'l'), KEY (day)) "
        "CHARSET utf8mb4",
        "INSERT INTO t VALUES (1, NULL, NULL, NULL, '2024-01-31', NULL, NULL), "
        "(18446744073709551615, 'ï 中', -1.25, 0.1, '2024-02-29', '2024-03-31 02:30:00.5', 'l')",
    )
    scenario.configure({"name": "$db.t", "partition_by": {"column": "day", "every": "month"}})
    assert scenario.run().total("moved") == 2
    scenario.assert_same("SELECT * FROM $db.t")
    scenario.on_source("UPDATE t SET note = '' WHERE id = 1")
    assert scenario.run().total("moved") == 1
    scenario.assert_same("SELECT * FROM $db.t")
