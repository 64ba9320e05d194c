"""Every type arrives exactly, by either way of reading and in every file format."""

from datetime import date
from decimal import Decimal

import pytest

from migration_assets_tests.sources.maxcompute.scenario import MaxComputeScenario

YEAR_1, YEAR_9999 = -62_135_596_800, 253_402_300_799
NOON = 1_704_110_400  # 2024-01-01 12:00:00 UTC
BIG_JSON = '{"n": 123456789012345678901234567890.10, "a": 1, "a": 2, "é": null}'
WIDEST = "9" * 36 + "." + "9" * 18

# MaxCompute's type: ClickHouse's, and values with the text that ClickHouse should show.
SCALARS = {
    "tinyint": ("Int8", {-128: "-128", 127: "127"}),
    "smallint": ("Int16", {-32768: "-32768"}),
    "int": ("Int32", {2**31 - 1: "2147483647"}),
    "bigint": ("Int64", {-(2**63): "-9223372036854775808", 2**63 - 1: "9223372036854775807"}),
    "float": ("Float32", {16777215.0: "16777215", float("nan"): "nan"}),
    "double": ("Float64", {5e-324: "5e-324", -0.0: "-0", float("-inf"): "-inf"}),
    "boolean": ("Bool", {True: "true", False: "false"}),
    "string": ("String", {"": "", "中文\t'\\N": "中文\t'\\N", b"\xff\x00": b"\xff\x00"}),
    "varchar(5)": ("String", {"ab ": "ab "}),
    "char(3)": ("String", {"a  ": "a  "}),
    "binary": ("String", {b"\x80": b"\x80"}),
    "json": ("String", {BIG_JSON: BIG_JSON, "null": "null"}),
    "date": ("Date32", {date(1, 1, 1): "0001-01-01", date(9999, 12, 31): "9999-12-31"}),
    "datetime": (
        "DateTime64(3, 'UTC')",
        {
            YEAR_1 * 1000: "0001-01-01 00:00:00.000",
            YEAR_9999 * 1000 + 999: "9999-12-31 23:59:59.999",
        },
    ),
    "timestamp": (
        "DateTime64(9, 'UTC')",
        {NOON * 10**9 + 1: "2024-01-01 12:00:00.000000001", -1: "1969-12-31 23:59:59.999999999"},
    ),
    "timestamp_ntz": ("DateTime64(9, 'UTC')", {NOON * 10**9: "2024-01-01 12:00:00.000000000"}),
    "decimal(38,0)": ("Decimal(38, 0)", {123: "123", 1 - 10**38: "-" + "9" * 38}),
    "decimal(5,2)": ("Decimal(5, 2)", {Decimal("-999.99"): "-999.99"}),
    "decimal(18,18)": ("Decimal(18, 18)", {Decimal("1e-18"): "0.000000000000000001"}),
    "decimal": ("Decimal(54, 18)", {Decimal(WIDEST): WIDEST, Decimal("-1.5"): "-1.5"}),
}
NESTED = {
    "array<decimal(10,0)>": ([123, None], "[123,NULL]"),
    "array<array<datetime>>": ([[], [NOON * 1000]], "[[],['2024-01-01 12:00:00.000']]"),
    "map<string,array<int>>": ([("b", [1]), ("a", [])], "{'b':[1],'a':[]}"),
    "map<bigint,timestamp>": ([(1, None), (2, 1)], "{1:NULL,2:'1970-01-01 00:00:00.000000001'}"),
    "struct<a:date,b:struct<c:decimal(3,0)>>": ((date(9999, 1, 1), (7,)), "('9999-01-01',(7))"),
    "array<struct<j:json,d:decimal,t:datetime>>": (
        [("[1.0]", Decimal("2.5"), NOON * 1000), (None, None, None)],
        "[('[1.0]',2.5,'2024-01-01 12:00:00.000'),(NULL,NULL,NULL)]",
    ),
    "map<string,decimal>": ([("k", Decimal(3))], "{'k':3}"),
}


def as_hex(text):
    return (text if isinstance(text, bytes) else text.encode()).hex().upper()


@pytest.mark.parametrize(
    "options", [{}, {"route": "parquet", "read_by_sql": True, "compare_by_sql": True}], ids=str
)
def test_every_type_is_exact(scenario, host_in_new_york, options):
    kinds = {f"c{n}": kind for n, kind in enumerate([*SCALARS, *NESTED])}
    cases = [[*values.items(), *[(None, None)] * 4][:4] for _, values in SCALARS.values()]
    cases += [[case] * 4 for case in NESTED.values()]
    rows = [(n, *(column[n][0] for column in cases)) for n in range(4)]
    scenario.create("t", {"id": "int", **kinds}, rows=rows, not_null=("id",))
    scenario.configure({"name": "$db.t", **options})
    scenario.run()

    types = [kind for _, kind, *_ in scenario.target_rows("DESCRIBE $db.t")]
    assert types[: len(SCALARS) + 1] == ["Int32", *(f"Nullable({t})" for t, _ in SCALARS.values())]
    shown = ", ".join(f"hex(toString({name}))" for name in kinds)
    found = zip(*scenario.target_rows(f"SELECT {shown} FROM $db.t ORDER BY id"), strict=True)
    for kind, column, texts in zip(kinds.values(), cases, found, strict=True):
        assert list(texts) == [text and as_hex(text) for _, text in column], kind


def test_a_null_collection_stops_unless_it_is_flagged_or_emptied(scenario):
    columns = {
        "id": "int",
        "a": "array<int>",
        "m": "map<int,int>",
        "s": "struct<x:int,y:array<int>>",
    }
    scenario.create("t", columns, rows=[(1, None, None, None), (2, [], [(1, 2)], (3, [4]))])
    scenario.create("deep", {"a": "map<int,array<int>>"}, rows=[([(1, None), (2, [5])],)])
    scenario.configure("$db.t")
    assert "t holds a NULL array, map or struct" in scenario.complaint()

    scenario.configure({"name": "$db.*", "to": "$db.*_flagged", "null_collections": "flag"})
    assert "deep holds a NULL" in scenario.run(expect=1).text
    assert scenario.target_rows(
        "SELECT toString((a, m, s)), a_is_null, m_is_null, s_is_null FROM $db.t_flagged ORDER BY id"
    ) == [("([],{},(NULL,[]))", True, True, True), ("([],{1:2},(3,[4]))", False, False, False)]

    scenario.configure({"name": "$db.deep", "null_collections": "empty"})
    assert "1 NULL collections in a became empty" in scenario.run().text
    assert scenario.target_value("SELECT toString(a) FROM $db.deep") == "{1:[],2:[5]}"


def test_a_timestamp_beyond_nanoseconds_is_named_and_then_kept_in_microseconds(scenario):
    table = scenario.create("t", {"at": "timestamp"}, rows=[(YEAR_9999 * 10**9 + 1000,), (None,)])
    for by_sql in (False, True):
        scenario.configure({"name": "$db.t", "read_by_sql": by_sql})
        assert "holds 9999-12-31 23:59:59.000001000 UTC" in scenario.complaint()

    scenario.configure({"name": "$db.t", "to": "$db.wide", "wide_timestamps": True})
    scenario.run()
    found = scenario.target_rows("SELECT toString(at) FROM $db.wide ORDER BY at")
    assert found == [("9999-12-31 23:59:59.000001",), (None,)]
    table.write([(1,)])
    assert "needs nanoseconds" in scenario.complaint()


def test_a_type_that_cannot_be_read_stops_its_table_until_it_is_left_out(scenario):
    scenario.create("t", {"id": "int", "span": "interval_year_month"}, rows=[(1, None)])
    assert "Column span is INTERVAL_YEAR_MONTH" in scenario.plan(expect=1).text
    scenario.configure({"name": "$db.t", "exclude_columns": "span"})
    scenario.run()
    assert scenario.target_rows("SELECT * FROM $db.t") == [(1,)]


def test_a_bytehouse_table_is_generated_and_loaded(make_scenario, tenant, only_loopback):
    scenario = make_scenario(MaxComputeScenario, target=tenant)
    columns = {"n": "decimal(10,0)", "at": "datetime", "tags": "array<string>", "j": "json"}
    table = scenario.create("t", columns, {"ds": "string", "h": "int"})
    table.write([(123, NOON * 1000, ["a", None], "{}")], "20240101", "7")
    scenario.run()
    assert scenario.target_value("SELECT toString(tuple(*)) FROM $db.t") == (
        "(123,'2024-01-01 12:00:00.000',['a',NULL],'{}','20240101',7)"
    )
