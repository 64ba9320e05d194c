"""The vendor's table of engines, through the whole command."""

from typing import NamedTuple

COLUMNS = "k UInt64, day Date, v Int64"
KEYS = "PARTITION BY toYYYYMM(day) ORDER BY k"


class Case(NamedTuple):
    engine: str
    more_columns: str
    inserts: list[str]
    # On the tenant: k and v of every row, the engine's argument, and whether k is a unique key.
    rows: list[tuple[int, int]]
    version: str = ""
    is_unique: bool = True


TABLES = {
    "plain": Case("MergeTree", "", ["(1, 0, 1), (1, 0, 1)"], [(1, 1), (1, 1)], is_unique=False),
    "summing": Case(
        "SummingMergeTree",
        "",
        ["(1, 0, 1), (2, 0, 5)", "(1, 0, 2), (2, 0, -5)"],
        [(1, 3)],
        is_unique=False,
    ),
    "replacing": Case(
        "ReplacingMergeTree", "", ["(1, 0, 1), (1, 40, 7)", "(1, 0, 2)"], [(1, 2), (1, 7)]
    ),
    "deleting": Case(
        "ReplacingMergeTree(ver, gone)",
        ", ver UInt32, gone UInt8",
        ["(1, 0, 1, 5, 0), (2, 0, 1, 1, 0)", "(1, 0, 2, 4, 0), (2, 0, 1, 2, 1)"],
        [(1, 1)],
        "ver",
    ),
    "collapsing": Case(
        "CollapsingMergeTree(sign)",
        ", sign Int8",
        ["(1, 0, 1, 1), (2, 0, 1, 1)", "(1, 0, 1, -1), (1, 0, 2, 1), (2, 0, 1, -1)"],
        [(1, 2)],
    ),
    "versioned": Case(
        "VersionedCollapsingMergeTree(sign, ver)",
        ", sign Int8, ver UInt8",
        [
            "(1, 0, 2, 1, 2), (2, 0, 1, 1, 1)",
            "(1, 0, 1, -1, 1), (2, 0, 1, -1, 1)",
            "(1, 0, 1, 1, 1)",
        ],
        [(1, 2)],
        "ver",
    ),
}


def create(scenario, name):
    case = TABLES[name]
    scenario.on_source(
        f"CREATE TABLE $db.{name} ({COLUMNS}{case.more_columns}) ENGINE = {case.engine} {KEYS}",
        f"SYSTEM STOP MERGES $db.{name}",
        *(f"INSERT INTO $db.{name} VALUES {values}" for values in case.inserts),
    )


def rows_of(scenario, name):
    return scenario.target_rows(f"SELECT k, v FROM $db.{name} ORDER BY k, v")


def test_every_engine_arrives_as_the_rows_that_it_stands_for(scenario, tenant):
    for name in TABLES:
        create(scenario, name)
    notes = {t["table"].split(".")[1]: " ".join(t["notes"]) for t in scenario.plan().json["tables"]}
    assert "sum() and GROUP BY" in notes["summing"]
    assert "_delete_flag_ = 1, not sign = -1" in notes["collapsing"]
    assert "_delete_flag_ = 1, not gone = 1" in notes["deleting"]

    scenario.run()
    for name, case in TABLES.items():
        definition = tenant.definition(scenario.db, name)
        assert f"ENGINE = CnchMergeTree({case.version}) " in definition
        assert ("UNIQUE KEY k" in definition) == case.is_unique
        assert "`sign`" not in definition
        assert "`gone`" not in definition
        assert rows_of(scenario, name) == case.rows, name

    scenario.on_source("INSERT INTO $db.collapsing VALUES (1, 0, 2, -1), (3, 0, 3, 1)")
    scenario.on_target("INSERT INTO $db.deleting (k, day, ver, _delete_flag_) VALUES (1, 0, 9, 1)")
    assert scenario.run().total("moved") == 2
    assert rows_of(scenario, "collapsing") == [(3, 3)]
    assert rows_of(scenario, "deleting") == TABLES["deleting"].rows


def test_tables_made_by_the_vendors_guide_load_or_say_why_not(scenario):
    for name in ("collapsing", "plain", "replacing"):
        create(scenario, name)
    unique = f"({COLUMNS}) ENGINE = CnchMergeTree {KEYS} UNIQUE KEY k"
    scenario.on_target(
        f"CREATE TABLE $db.collapsing {unique}",
        f"CREATE TABLE $db.plain {unique}",
        f"CREATE TABLE $db.replacing {unique} SETTINGS partition_level_unique_keys = 0",
    )
    failures = {
        failure["table"].split(".")[1]: failure["message"]
        for failure in scenario.run(expect=1).json["failures"]
    }
    assert failures.keys() == {"plain", "replacing"}
    assert "would merge away" in failures["plain"]
    assert "unique across partitions" in failures["replacing"]
    assert rows_of(scenario, "plain") == []
    assert rows_of(scenario, "collapsing") == TABLES["collapsing"].rows


def test_bitmaps_become_bitmap64_in_both_formats_with_no_configuration(scenario, tenant):
    routes = ("parquet", "json")
    for route in routes:
        scenario.on_source(
            f"CREATE TABLE $db.{route} (k UInt8, small AggregateFunction(groupBitmap, UInt16), "
            "large AggregateFunction(groupBitmap, UInt64), n SimpleAggregateFunction(sum, UInt64)) "
            "ENGINE = AggregatingMergeTree ORDER BY k",
            *(
                f"INSERT INTO $db.{route} SELECT 1, bitmapBuild(CAST({members}, 'Array(UInt16)')), "
                "groupBitmapState(number * 4294967297), 2 FROM numbers(100)"
                for members in ([9, 3], [5, 3])
            ),
        )
    scenario.configure(*({"name": f"$db.{route}", "route": route} for route in routes))
    scenario.run()
    for route in routes:
        definition = tenant.definition(scenario.db, route)
        assert "`small` BitMap64, `large` BitMap64, `n` UInt64" in definition
        members = "arraySort(bitmapToArray(small)), arraySort(bitmapToArray(large))"
        rows = f"SELECT {members}, n FROM $db.{route}"
        scenario.assert_same(f"{rows} FINAL", rows)
        assert scenario.target_rows(rows)[0][0] == [3, 5, 9]


def test_a_rule_that_leaves_a_bitmap_unsorted_is_refused(scenario):
    state = "AggregateFunction(groupBitmap, UInt8)"
    scenario.on_source(f"CREATE TABLE $db.t (b {state}) ENGINE = MergeTree ORDER BY ()")
    rule = {"type": state, "encode": "bitmapToArray($value)", "to": "Array(UInt8)"}
    scenario.configure(conversions=[rule])
    assert "arraySort" in scenario.plan(expect=2).text


def test_partitions_expire_whole_and_never_before_their_rows(scenario, tenant):
    scenario.on_source(
        "CREATE TABLE $db.t (at DateTime) ENGINE = MergeTree PARTITION BY toDate(at) ORDER BY at "
        "TTL at + INTERVAL 30 DAY",
        "SYSTEM STOP MERGES $db.t",
        "INSERT INTO $db.t SELECT now() - 86400 * arrayJoin([1, 29, 40])",
    )
    scenario.run()
    definition = tenant.definition(scenario.db, "t")
    assert "`at` DateTime('UTC')" in definition
    assert "TTL toDate(at) + toIntervalDay(1) + toIntervalDay(30)" in definition
    scenario.assert_same(
        "SELECT at FROM $db.t WHERE at > now() - 86400 * 30", "SELECT at FROM $db.t"
    )
    scenario.verify()


def test_a_refresh_adds_columns_and_loads_only_a_tail(scenario, tenant):
    scenario.on_source(
        "CREATE TABLE $db.t (k UInt32) ENGINE = MergeTree ORDER BY k",
        "INSERT INTO $db.t SELECT number FROM numbers(20000)",
    )
    scenario.run()
    scenario.on_source("INSERT INTO $db.t VALUES (7)")
    scenario.run()
    assert any(manifest["base"] for manifest in scenario.manifests())
    scenario.assert_same("SELECT * FROM $db.t")
    scenario.on_source(
        "ALTER TABLE $db.t ADD COLUMN m Map(String, UInt32) DEFAULT map('k', k), "
        "ADD COLUMN b AggregateFunction(groupBitmap, UInt32)"
    )
    scenario.run()
    assert " KV, `b` BitMap64" in tenant.definition(scenario.db, "t")
    scenario.assert_same("SELECT k, m FROM $db.t")
