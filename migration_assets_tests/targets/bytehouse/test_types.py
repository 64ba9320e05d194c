"""Every type either arrives exactly or is named by `plan`."""

import pytest

from migration_assets.clickhouse.row_hashes import portable
from migration_assets.clickhouse.types import TYPE_SETTINGS, outside_old_calendar
from migration_assets.clickhouse.types.parser import cast
from migration_assets.model.errors import MigrationError
from migration_assets.model.table import TableName
from migration_assets.targets.bytehouse import probes
from migration_assets.targets.bytehouse.column_types import conversion_for, refuse_types_not_held
from migration_assets_tests.clickhouse.types.catalogue import COMPOSITE_CASES, SCALAR_CASES, case

ALLOW = "SETTINGS " + ", ".join(f"{n} = 1" for n in TYPE_SETTINGS if n.startswith("allow_"))
NOT_HELD = (
    *("Int512", "UInt512", "Decimal(153", "Time", "Interval", "Nullable(Tuple", "Tuple()"),
    *("Geometry", "QBit", "Variant", "Dynamic", "Array(Dynamic", "JSON"),
)
CASES = [*SCALAR_CASES, *COMPOSITE_CASES]
HELD = [each for each in CASES if not each.type.startswith(NOT_HELD)]


def held_type(data_type):
    rule = conversion_for(data_type)
    return rule.wire_type if rule else data_type


def within_calendar(each, value):
    outside = outside_old_calendar(value, each.type)
    return f"if({outside}, {each.values[0]}, {value})" if outside else value


@pytest.mark.parametrize("route", ["parquet", "json"])
def test_every_type_that_bytehouse_holds_arrives_exactly(scenario, route):
    columns = ", ".join(f"c{n} {each.type}" for n, each in enumerate(HELD))
    scenario.on_source(
        f"CREATE TABLE $db.t (id UInt8, {columns}) ENGINE = MergeTree ORDER BY id {ALLOW}, "
        "flatten_nested = 0"
    )
    chosen = (
        f"[{', '.join(within_calendar(each, v) for v in each.values)}]"
        f"[1 + number % {len(each.values)}]"
        for each in HELD
    )
    scenario.on_source(
        f"INSERT INTO $db.t {ALLOW} SELECT number, {', '.join(chosen)} FROM numbers(12)"
    )
    scenario.configure({"name": "$db.t", "route": route})
    assert scenario.run().json["notices"] == []
    widened = (f"toFloat32(c{n})" if e.type == "BFloat16" else f"c{n}" for n, e in enumerate(HELD))
    sql = scenario.expand(f"SELECT {', '.join(widened)} FROM $db.t ORDER BY id FORMAT RowBinary")
    assert scenario.target.dump(sql) == scenario.source.dump(sql) != b""


@pytest.mark.parametrize("each", [each for each in CASES if each not in HELD], ids=str)
def test_a_type_that_bytehouse_lacks_is_refused(each):
    with pytest.raises(MigrationError, match=r"cannot hold these columns of db\.t: c "):
        refuse_types_not_held(TableName("db", "t"), [("c", held_type(each.type))])


def test_plan_names_every_column_that_cannot_be_held_and_its_remedy_works(scenario):
    scenario.on_source(
        "CREATE TABLE $db.t (k UInt8, j JSON, u AggregateFunction(uniq, UInt8)) "
        "ENGINE = MergeTree ORDER BY k",
        """INSERT INTO $db.t SELECT 1, '{"a":1}', uniqState(toUInt8(number)) FROM numbers(3)""",
    )
    [problem] = scenario.plan(expect=1).json["problems"].values()
    assert "j JSON (try `encode: toJSONString($value)`)" in problem
    assert "uniq, UInt8) (try `encode: finalizeAggregation($value)`)" in problem
    state = {"type": "AggregateFunction(uniq, UInt8)", "encode": "finalizeAggregation($value)"}
    text = {"type": "JSON", "encode": "toJSONString($value)", "to": "String"}
    scenario.configure(conversions=[{**state, "to": "UInt64"}, text])
    scenario.run()
    assert scenario.target_rows("SELECT * FROM $db.t") == [(1, '{"a":1}', 3)]


def test_a_date_beyond_bytehouses_calendar_stops_its_partition(scenario):
    scenario.on_source(
        "CREATE TABLE $db.t (born Date32) ENGINE = MergeTree ORDER BY ()",
        "INSERT INTO $db.t VALUES ('1815-12-10')",
    )
    [failure] = scenario.run(expect=1).json["failures"]
    assert "Column born" in failure["message"]
    assert "`where`" in failure["message"]


def digests(tenant, each):
    """Behind the stand-in, which refuses any function that is newer than ByteHouse."""
    kind = held_type(each.type)
    digest = tenant.dialect.translate(portable.row_hash([("v", kind, kind)]))
    rows = f"SELECT {cast('value', kind)} AS v FROM ({each.select()})"
    return [value for (value,) in tenant.rows(f"SELECT {digest} FROM ({rows}) {ALLOW}")]


def test_the_portable_digest_tells_all_values_apart(tenant):
    for each in HELD:
        # Two of this case's maps differ only in their order.
        expected = len(each.values) - (each.type == "Map(String, UInt8)")
        assert len(set(digests(tenant, each))) == expected, each.type


def test_the_portable_digest_ignores_the_order_of_a_map_but_not_its_pairing(tenant):
    maps = ("map('a', 1, 'b', 2)", "map('b', 2, 'a', 1)", "map('a', 2, 'b', 1)")
    first, reordered, crossed = (digests(tenant, case("Map(String, Int8)", m)) for m in maps)
    assert first == reordered != crossed


@pytest.mark.parametrize("file_format", ["Parquet", "JSONEachRow"])
def test_the_probes_expect_what_clickhouse_computes(source, file_format):
    for name, (*_, digest) in probes.SAMPLES.items():
        assert source.rows(probes.sample_sql(name, file_format)) == [(digest,)], name
