import pytest

from migration_assets.sandbox.clickhouse import ClickHouseServer

EVENTS = "SELECT * FROM $db.events"
DEFINITION = "SELECT create_table_query FROM system.tables WHERE database = '$db' AND name = '{}'"
RICH = """
CREATE TABLE $db.rich (
    id UInt64 COMMENT 'it''s the key, (really)' CODEC(Delta, ZSTD(3)),
    at DateTime DEFAULT now(),
    name LowCardinality(String) DEFAULT 'TTL, CODEC',
    raw String EPHEMERAL 'x',
    size UInt32 MATERIALIZED length(raw),
    stamp UInt32 MATERIALIZED rand(),
    twice UInt64 ALIAS id * 2,
    extra String TTL at + INTERVAL 50 YEAR,
    n Nested(a Int8, b String),
    INDEX by_name name TYPE set(10) GRANULARITY 2,
    PROJECTION totals (SELECT name, count() GROUP BY name),
    CONSTRAINT small CHECK id < 1000
) ENGINE = MergeTree PARTITION BY toYear(at) PRIMARY KEY id ORDER BY (id, intHash32(id))
TTL at + INTERVAL 60 YEAR DELETE WHERE name = 'old'
SETTINGS index_granularity = 1024 COMMENT 'A table'
"""


@pytest.fixture(scope="module")
def tokyo(tmp_path_factory):
    with ClickHouseServer(tmp_path_factory.mktemp("tokyo"), timezone="Asia/Tokyo") as server:
        yield server


def create_rich(scenario):
    scenario.on_source(
        RICH,
        "INSERT INTO $db.rich (id, at, raw, extra, n.a, n.b) "
        "SELECT number, toDateTime('2025-12-31 23:59:59') + number, repeat('y', number), 'e', "
        "[1], ['b'] FROM numbers(20)",
    )


@pytest.mark.parametrize("route", ["parts", "native"])
def test_the_target_gets_the_whole_definition_and_the_stored_values(scenario, route):
    create_rich(scenario)
    scenario.configure({"name": "$db.rich", "route": route})
    scenario.run()
    scenario.assert_same(DEFINITION.format("rich"))
    scenario.assert_same("SELECT *, size, stamp, twice FROM $db.rich")
    scenario.assert_same(
        "SELECT name, count() FROM $db.rich GROUP BY name SETTINGS force_optimize_projection = 1"
    )
    scenario.verify()


def test_columns_can_be_chosen_and_renamed_throughout_the_definition(scenario):
    create_rich(scenario)
    entry = {"name": "$db.rich", "to": "$db.slim", "rename": {"id": "key", "at": "id"}}
    scenario.configure({**entry, "exclude_columns": ["name", "n"]})
    assert "uses name in its ttl" in scenario.run(expect=2).err

    scenario.configure({**entry, "exclude_columns": ["name", "n"], "ttl": "none"})
    assert any("by_name" in note for note in scenario.plan().json["tables"][0]["notes"])
    scenario.run()
    scenario.assert_same(
        "SELECT id, at, extra, size, twice FROM $db.rich", "SELECT *, size, twice FROM $db.slim"
    )
    assert "PARTITION BY toYear(id) PRIMARY KEY key" in scenario.target_value(
        DEFINITION.format("slim")
    )
    scenario.verify()


def test_engine_keys_ttl_and_settings_can_be_overridden(scenario):
    scenario.create_events()
    overrides = {
        "engine": "ReplacingMergeTree(amount)",
        "partition_by": "id % 4",
        "order_by": ["day", "id"],
        "ttl": "day + INTERVAL 70 YEAR",
        "storage_policy": "default",
        "table_settings": {"index_granularity": 512},
    }
    scenario.configure({"name": "$db.events", **overrides})
    scenario.run()
    assert (
        "ENGINE = ReplacingMergeTree(amount) PARTITION BY id % 4 ORDER BY (day, id) "
        "TTL day + toIntervalYear(70) SETTINGS index_granularity = 512"
    ) in scenario.target_value(DEFINITION.format("events"))
    scenario.assert_same(EVENTS)
    assert scenario.run().total("moved") == 0
    scenario.verify()


def test_a_filter_and_chosen_partitions_limit_what_moves(scenario):
    scenario.create_events()
    where = "note IS NULL OR note = '4' -- a remark"
    scenario.configure({"name": "$db.events", "where": where, "partitions": [202401, 202403]})
    scenario.run()
    scenario.assert_same(
        f"{EVENTS} WHERE (note IS NULL OR note = '4') AND toMonth(day) != 2", EVENTS
    )
    scenario.verify()

    scenario.configure({"name": "$db.events", "where": "id < 2"})
    scenario.run()
    scenario.assert_same(f"{EVENTS} WHERE id < 2", EVENTS)
    assert scenario.run().total("moved") == 0
    scenario.verify()


def test_patterns_span_databases_and_honour_excludes(scenario):
    scenario.on_source("CREATE DATABASE $db_b")
    for name in ("$db.a", "$db.a_tmp", "$db_b.b", "$db_b.skip"):
        scenario.on_source(f"CREATE TABLE {name} ENGINE = MergeTree ORDER BY n AS SELECT 1 AS n")
    scenario.configure(
        {"name": "$db*.*", "exclude": "*_tmp", "to": "$db.*"},
        {"name": "$db.a", "to": "$db.first"},
        exclude=["$db_b.skip"],
    )
    scenario.run()
    assert scenario.target_rows("SHOW TABLES FROM $db") == [("b",), ("first",)]
    scenario.on_source("DROP DATABASE $db_b")


def test_an_existing_table_may_have_wider_types_and_more_columns(scenario):
    scenario.create_events()
    scenario.on_target(
        "CREATE TABLE $db.events (origin String DEFAULT 'old', amount Nullable(Int128), "
        "note LowCardinality(Nullable(String)), day Date32, id UInt32) ENGINE = MergeTree ORDER "
        "BY day"
    )
    assert "day: Date becomes Date32" in scenario.plan().json["tables"][0]["conversions"]
    scenario.run()
    scenario.assert_same(
        "SELECT *, 'old' FROM $db.events", "SELECT id, day, note, amount, origin FROM $db.events"
    )
    scenario.verify()


def test_null_never_becomes_a_default(scenario):
    scenario.create_events()
    scenario.on_target(
        "CREATE TABLE $db.events (id UInt64, day Date, note String DEFAULT 'x', amount Int64) "
        "ENGINE = MergeTree ORDER BY id"
    )
    message = scenario.run(expect=1).json["failures"][0]["message"]
    assert "note" in message
    assert "NULL" in message
    assert scenario.target_value("SELECT count() FROM $db.events") == 0

    scenario.configure({"name": "$db.events", "exclude_columns": "note"})
    assert scenario.run().total("rows") == 300


@pytest.mark.parametrize("route", ["parts", "jsoneachrow"])
def test_generated_columns_pin_the_time_zone_of_the_source(make_scenario, tokyo, route):
    scenario = make_scenario(source=tokyo)
    scenario.on_source(
        "CREATE TABLE $db.t (at DateTime, fine Array(DateTime64(3)), fixed "
        "DateTime('Europe/Berlin')) "
        "ENGINE = MergeTree PARTITION BY toDate(at) ORDER BY at",
        "INSERT INTO $db.t SELECT 1761400000 + number * 7200 AS at, [at], at FROM numbers(30)",
    )
    scenario.configure({"name": "$db.t", "route": route})
    assert (
        "at: DateTime becomes DateTime('Asia/Tokyo')"
        in scenario.plan().json["tables"][0]["conversions"]
    )
    scenario.run()
    scenario.assert_same("SELECT _partition_id, toUnixTimestamp(at), toDate(at), * FROM $db.t")
    scenario.verify()


@pytest.mark.parametrize(
    ("column", "key", "exists"),
    [("DateTime", "toDate(at)", True), ("UInt32", "toDate(toDateTime(at))", False)],
)
def test_partitions_that_the_time_zone_shifts_are_regrouped(
    make_scenario, tokyo, column, key, exists
):
    scenario = make_scenario(source=tokyo)
    create = f"CREATE TABLE $db.t (at {column}) ENGINE = MergeTree PARTITION BY {key} ORDER BY at"
    scenario.on_source(
        create, "INSERT INTO $db.t SELECT 1761400000 + number * 7200 FROM numbers(50)"
    )
    if exists:
        scenario.on_target(create)
    scenario.run()
    scenario.on_source("INSERT INTO $db.t VALUES (1761500001)")
    assert scenario.run().total("moved") == 1
    scenario.assert_same("SELECT toUInt32(at) FROM $db.t")
    verified = scenario.verify(expect=int(exists))
    assert verified.total("different") == 0
    assert ("'UTC' on the target and 'Asia/Tokyo' on the source" in verified.text) == exists


def test_a_rule_can_convert_a_type_for_good_or_only_for_the_journey(scenario):
    scenario.on_source(
        "CREATE TABLE $db.t ENGINE = MergeTree ORDER BY tuple() AS "
        "SELECT groupBitmapState(toUInt32(number)) AS users, toIPv4('1.2.3.4') AS ip FROM "
        "numbers(3)"
    )
    rules = [
        {
            "type": "AggregateFunction(groupBitmap, UInt32)",
            "encode": "bitmapToArray($value)",
            "to": "Array(UInt32)",
        },
        {
            "type": "IPv4",
            "encode": "hex($value)",
            "to": "String",
            "decode": "reinterpretAsUInt32(reverse(unhex($value)))",
        },
    ]
    scenario.configure({"name": "$db.t", "route": "parquet"}, conversions=rules)
    scenario.run()
    assert scenario.target_rows("SELECT users, toString(ip) FROM $db.t") == [([0, 1, 2], "1.2.3.4")]
    scenario.verify()

    rules[1]["decode"] = "reinterpretAsUInt32(unhex($value))"
    scenario.configure({"name": "$db.t", "to": "$db.wrong", "route": "parquet"}, conversions=rules)
    scenario.run(expect=1)
    assert scenario.target_value("SELECT count() FROM $db.wrong") == 0
