"""A ByteHouse table follows what it can have of the source's definition."""

from migration_assets_tests.plan.test_definitions import alter, differences, plans


def test_defaults_zones_order_and_the_partition_ttl_follow(scenario):
    scenario.on_source(
        "CREATE TABLE $db.t (id UInt32, d Date, net Int32 DEFAULT 1, at DateTime('UTC'), "
        "gross Int32 ALIAS net + 19) ENGINE = MergeTree PARTITION BY d ORDER BY id "
        "TTL d + INTERVAL 30 DAY",
        "INSERT INTO $db.t (id, d) VALUES (1, today())",
    )
    scenario.run()
    alter(
        scenario.on_source,
        "MODIFY TTL d + INTERVAL 365 DAY",
        "MODIFY COLUMN net Int32 DEFAULT 2 FIRST",
        "MODIFY COLUMN gross ALIAS net + 21",
        "MODIFY COLUMN at DateTime('Asia/Tokyo')",
        "ADD INDEX i net TYPE minmax",
    )
    scenario.on_source("INSERT INTO $db.t (id, d) VALUES (2, today() - 100)")
    scenario.run()
    assert differences(scenario) == {}
    [plan] = plans(scenario)
    assert plan.target.ttl == "d + toIntervalDay(365)"
    assert plan.target.column("net").default == "2"
    scenario.assert_same("SELECT *, gross FROM $db.t")
    scenario.verify()

    scenario.on_target("ALTER TABLE $db.t MODIFY TTL d + INTERVAL 200 DAY")
    assert list(differences(scenario)) == ["ttl"]
