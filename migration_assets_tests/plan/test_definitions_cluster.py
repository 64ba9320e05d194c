"""Every shard of a cluster, and its Distributed table, follows the source's definition."""

import pytest

from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.sandbox.server import running
from migration_assets_tests.plan.test_definitions import alter, create, differences


@pytest.fixture
def shards(tmp_path_factory):
    nodes = [ClickHouseServer(tmp_path_factory.mktemp("shard"), password="one") for _ in range(2)]
    for node in nodes:
        node.add_cluster("pair", [[member] for member in nodes])
    with running(*nodes):
        yield nodes


def test_all_shards_follow_and_one_that_differs_is_reported(make_scenario, shards):
    scenario = make_scenario(target=shards[0])
    scenario.configure(target={"cluster": "pair"})
    create(scenario, " DEFAULT 1, gross Int32 ALIAS net + 19", "TTL d + INTERVAL 30 DAY")
    scenario.run()
    # As after a run that was killed between two nodes.
    shards[1].execute(scenario.expand("ALTER TABLE $db.t_local REMOVE TTL"))
    alter(
        scenario.on_source,
        "REMOVE TTL",
        "MODIFY COLUMN net REMOVE DEFAULT",
        "MODIFY COLUMN gross ALIAS net + 21",
        "ADD COLUMN x Int8 DEFAULT 3 AFTER id",
        "ADD INDEX i net TYPE minmax",
    )
    scenario.run()
    assert differences(scenario) == {}
    columns = "SELECT name, position, default_expression FROM system.columns WHERE database = '$db'"
    expected = scenario.source_rows(f"{columns} ORDER BY position")
    for node in shards:
        for table in ("t", "t_local"):
            sql = scenario.expand(f"{columns} AND table = '{table}' ORDER BY position")
            assert node.rows(sql) == expected
        [(local,)] = node.rows(scenario.expand("SHOW CREATE TABLE $db.t_local"))
        assert "INDEX i" in local
        assert "TTL" not in local
    scenario.verify()

    shards[1].execute(scenario.expand("ALTER TABLE $db.t_local MODIFY TTL d + INTERVAL 9 YEAR"))
    shards[1].execute(scenario.expand("ALTER TABLE $db.t MODIFY COLUMN x DEFAULT 4"))
    assert sorted(differences(scenario)) == ["nodes.default.x", "nodes.ttl"]

    shards[1].execute(scenario.expand("ALTER TABLE $db.t MODIFY COLUMN x UInt8"))
    obstacles = scenario.cli("report", "--json", expect=1).json["obstacles"]
    assert f"definition:{scenario.db}.t:type.x" in [obstacle["id"] for obstacle in obstacles]
