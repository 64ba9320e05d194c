import itertools

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from migration_assets.clickhouse.row_hashes.native import row_hash
from migration_assets.clickhouse.types import (
    conversion_error,
    convert,
    outside_old_calendar,
    type_change,
)
from migration_assets.model.errors import MigrationError
from migration_assets_tests.clickhouse.types.catalogue import SCALAR_CASES, case
from migration_assets_tests.clickhouse.types.queries import column, new_table, run, table_of

AB, BAC = "Enum8('a' = 1, 'b' = 2)", "Enum16('b' = 1, 'a' = 2, 'c' = 300)"

# Source type, target type, values that fit, values that do not. Each literal is read as both types.
CHANGES = [
    ("Int32", "Int64", ["-2147483648"], []),
    ("UInt32", "Int64", ["4294967295"], []),
    ("Int64", "Int32", ["-2147483648"], ["4294967297", "-2147483649"]),
    ("Int8", "UInt8", ["127"], ["-1"]),
    ("UInt8", "Int8", ["127"], ["255"]),
    ("UInt256", "Int128", [f"'{2**127 - 1}'"], [f"'{2**127}'"]),
    ("Bool", "UInt8", ["1"], []),
    ("UInt8", "Bool", ["0", "1"], ["2"]),
    ("Int32", "Decimal(12, 2)", ["-2147483648"], []),
    ("Decimal(9, 2)", "Decimal(38, 10)", ["'-9999999.99'"], []),
    ("Decimal(18, 4)", "Decimal(5, 2)", ["'-999.99'"], ["'1000'", "'0.001'", "'-0.0001'"]),
    ("Decimal(9, 2)", "UInt8", ["255"], ["'1.5'", "-1", "256"]),
    ("Float32", "Float64", ["1.5", "-0.", "nan", "inf"], []),
    ("Float64", "Float32", ["1.5", "-0.", "nan", "inf"], ["0.1", "1e300", "1e-300"]),
    ("Int32", "Float64", ["-2147483648"], []),
    ("Int64", "Float64", [str(2**53), str(-(2**63))], [str(2**53 + 1), str(2**63 - 1)]),
    ("Float64", "Int64", ["-3"], ["0.5", "nan", "inf", "-0.", "9223372036854775808"]),
    ("Date", "Date32", ["'2149-06-06'"], []),
    ("Date32", "Date", ["'2149-06-06'"], ["'1969-12-31'", "'2149-06-07'"]),
    ("DateTime", "DateTime64(9, 'Asia/Tokyo')", ["toDateTime(4294967295)"], []),
    ("DateTime64(3)", "DateTime64(6)", ["'9999-12-31 23:59:59.999'"], []),
    ("DateTime64(3)", "DateTime64(9)", ["'1960-01-01 00:00:00.5'"], ["'2263-01-01'"]),
    ("DateTime64(3)", "DateTime", ["'2024-02-29 12:00:00'"], ["1.5", "'1969-01-01'"]),
    ("Time", "Time64(3)", ["'-999:59:59'"], []),
    (AB, BAC, ["'a'", "'b'"], []),
    (BAC, AB, ["'a'", "'b'"], ["'c'"]),
    (AB, "LowCardinality(String)", ["'a'"], []),
    ("String", AB, ["'b'"], ["'c'", "'1'", "''"]),
    ("FixedString(2)", "String", [r"'a\0'"], []),
    ("FixedString(2)", "FixedString(3)", ["'ab'", "'a'"], []),
    ("FixedString(3)", "FixedString(2)", ["'ab'"], ["'abc'", r"'a\0c'"]),
    ("String", "FixedString(2)", ["'ab'", r"'a\0'"], ["'abc'", "'a'"]),
    ("String", "Int8", ["'-1'"], ["'01'", "'300'", "'x'", "''"]),
    ("UUID", "String", ["'10000000-0000-0000-0000-000000000005'"], []),
    ("String", "Nullable(String)", ["''"], []),
    ("String", "LowCardinality(Nullable(String))", ["''"], []),
    ("LowCardinality(String)", "String", ["'a'"], []),
    ("Nullable(Int8)", "Int8", ["0"], ["NULL"]),
    ("LowCardinality(Nullable(String))", "String", ["''"], ["NULL"]),
    ("Nullable(Int64)", "Nullable(UInt8)", ["NULL", "1"], ["-1"]),
    (f"Nullable({AB})", "Nullable(String)", ["NULL", "'a'"], []),
    ("UInt64", "SimpleAggregateFunction(sum, UInt64)", ["1"], []),
    ("Array(Array(Int8))", "Array(Array(Nullable(Int16)))", ["[[], [-1]]"], []),
    ("Array(Nullable(Int16))", "Array(Int8)", ["[]", "[1]"], ["[1, NULL]", "[1, 300]"]),
    ("Map(Int16, Int16)", "Map(Int8, Int8)", ["map(1, 2, 1, 3)"], ["map(300, 1)", "map(1, 300)"]),
    ("Tuple(a Int16, b String)", "Tuple(Int8, Nullable(String))", ["(1, '')"], ["(300, '')"]),
    ("Nested(x Int8)", "Array(Tuple(x Int64))", ["[tuple(-1)]"], []),
]


@pytest.mark.parametrize(("old", "new", "fitting", "conversion_errors"), CHANGES, ids=str)
def test_values_that_fit_arrive_and_the_others_stop_the_load(
    source, old, new, fitting, conversion_errors
):
    assert type_change(old, new) == ("narrows" if conversion_errors else "widens")
    table = table_of(source, case(old, *fitting, *conversion_errors))
    verdicts = column(
        source, f"SELECT toUInt8({conversion_error('value', old, new)}) FROM {table} ORDER BY id"
    )
    assert verdicts == ["0"] * len(fitting) + ["1"] * len(conversion_errors)

    def look(expression, rows):
        return run(source, f"SELECT {expression} FROM {rows} ORDER BY id")

    loaded = new_table(source, f"id UInt32, value {new}")
    load = f"INSERT INTO {loaded} SELECT id, {convert('value', old, new)} FROM {table} WHERE id "
    run(source, f"{load} < {len(fitting)}")
    assert look("value", loaded) == look("value", table_of(source, case(new, *fitting)))
    digests = look(row_hash([("value", old)]), f"{table} WHERE id < {len(fitting)}")
    assert look(row_hash([("value", old, new)]), loaded) == digests
    for position in range(len(conversion_errors)):
        with pytest.raises(DatabaseError, match="does not fit"):
            run(source, f"{load} = {len(fitting) + position}")


@pytest.mark.parametrize("old", SCALAR_CASES, ids=str)
def test_a_conversion_error_is_exactly_a_value_whose_hash_would_change(source, old):
    """Over every pair of types, since a conversion that loses nothing can be undone."""
    others = [new.type for new in SCALAR_CASES if type_change(old.type, new.type) != "incompatible"]
    checks = []
    for new in others:
        fits = f"NOT {conversion_error('value', old.type, new)}"
        digest = row_hash([(convert("value", old.type, new), old.type, new)])
        equal = f"{digest} = {row_hash([('value', old.type)])}"
        checks.append(f"SELECT {others.index(new)}, id FROM rows WHERE if({fits}, NOT {equal}, 0)")
    rows = f"WITH rows AS (SELECT * FROM {table_of(source, old)})"
    wrong = run(source, f"{rows} {' UNION ALL '.join(checks)}")
    assert [(others[int(new)], old.values[int(row)]) for new, row in wrong] == []


@pytest.mark.parametrize(
    ("old", "value", "new", "foreign"),
    [
        ("Int32", "1", "Int64", str(2**32 + 1)),
        ("UInt8", "255", "Int16", "-1"),
        ("Int32", "0", "Nullable(Int32)", "NULL"),
        ("Int32", "0", "Float64", "nan"),
        ("Float32", "1", "Float64", "1.0000000001"),
        ("DateTime", "1", "DateTime64(3)", "1.5"),
        ("Date", "0", "Date32", "'2149-06-07'"),
        (AB, "'a'", BAC, "'c'"),
        ("FixedString(1)", "'a'", "String", "'ab'"),
        ("Array(Int8)", "[0]", "Array(Nullable(Int8))", "[NULL]"),
    ],
)
def test_a_stored_value_that_the_source_cannot_hold_changes_the_hash(
    source, old, value, new, foreign
):
    expected = row_hash([(case(old, value).values[0], old)])
    stored = table_of(source, case(new, value, foreign))
    sql = f"SELECT {row_hash([('value', old, new)])} = {expected} FROM {stored} ORDER BY id"
    assert column(source, sql) == ["1", "0"]


@pytest.mark.parametrize(
    "pair",
    [
        ("Date", "DateTime"),
        ("Decimal(9, 2)", "Float64"),
        ("Int8", AB),
        ("Array(Int8)", "Int8"),
        ("Array(Date)", "Array(UUID)"),
        ("Tuple(a Int8, b Int8)", "Tuple(b Int8, a Int8)"),
        ("Tuple(Int8)", "Tuple(Int8, Int8)"),
        ("AggregateFunction(sum, UInt8)", "AggregateFunction(sum, UInt64)"),
        ("Variant(Int8, String)", "Nullable(Variant(Int8))"),
    ],
)
def test_types_that_hold_different_things_are_incompatible(pair):
    for old, new in itertools.permutations(pair):
        assert type_change(old, new) == "incompatible"
        with pytest.raises(MigrationError, match="no exact conversion"):
            convert("value", old, new)


def test_another_time_zone_is_no_change():
    old, new = "Array(DateTime)", "Array(DateTime('Asia/Tokyo'))"
    assert type_change(old, new) == "same"
    assert convert("value", old, new) == "value"


def test_dates_that_an_old_server_would_clamp_are_found_at_any_depth(source):
    data_type = "Map(Date32, Tuple(Int8, Array(Nullable(DateTime64(3, 'UTC')))))"
    entries = [
        "'1900-01-01', (1, [NULL, '2299-12-31 23:59:59.999'])",
        "'1899-12-31', (1, [])",
        "'2000-01-01', (1, [NULL, '2300-01-01 00:00:00'])",
    ]
    table = table_of(source, case(data_type, *(f"map({entry})" for entry in entries)))
    sql = f"SELECT {outside_old_calendar('value', data_type)} FROM {table} ORDER BY id"
    assert column(source, sql) == ["0", "1", "1"]
    assert outside_old_calendar("value", "Array(Tuple(Date, DateTime))") is None
