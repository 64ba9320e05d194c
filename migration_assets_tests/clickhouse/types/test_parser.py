import random

import pytest

from migration_assets.clickhouse.sql.quoting import identifier, literal
from migration_assets.clickhouse.types import parse_type, pin_time_zone, same_type
from migration_assets.model.errors import MigrationError
from migration_assets_tests.clickhouse.types.catalogue import TYPE_CASES, random_schema
from migration_assets_tests.clickhouse.types.queries import column, new_table
from migration_assets_tests.clickhouse.types.test_quoting import awkward_texts


def as_the_server_prints(server, types):
    table = new_table(server, ", ".join(f"c{i} {data_type}" for i, data_type in enumerate(types)))
    sql = f"SELECT hex(type) FROM system.columns WHERE database || '.' || table = '{table}'"
    return [bytes.fromhex(text).decode() for text in column(server, f"{sql} ORDER BY position")]


def test_every_type_that_the_server_prints_is_printed_back(source):
    cases = [*TYPE_CASES, *random_schema(random.Random(1), columns=200, rows=0)]
    printed = as_the_server_prints(source, [case.type for case in cases])
    assert [str(parse_type(data_type)) for data_type in printed] == printed


def test_labels_and_field_names_stay_data(source):
    types = [
        f"Tuple({identifier('f' + text)} Enum8({literal(text)} = 1), DateTime DateTime)"
        for text in awkward_texts(seed=2)
    ]
    for printed in as_the_server_prints(source, types):
        tree = parse_type(printed)
        assert str(tree) == printed
        assert [child.name for child in tree.children] == ["Enum8", "DateTime"]
        assert pin_time_zone(printed, "UTC") == printed.removesuffix(")") + "('UTC'))"


@pytest.mark.parametrize(
    ("text", "parameters", "children"),
    [
        (
            "AggregateFunction(1, sumMapFiltered([1, 2]), Array(UInt8), Array(Int8))",
            ("1", "sumMapFiltered([1, 2])"),
            ["Array(UInt8)", "Array(Int8)"],
        ),
        ("AggregateFunction(count)", ("count",), []),
        (
            "JSON(max_dynamic_paths=1, a.b Date, SKIP c, SKIP REGEXP ',(')",
            ("max_dynamic_paths=1", "SKIP c", "SKIP REGEXP ',('"),
            ["Date"],
        ),
        ("Tuple(Enum8('a b' = 1), Decimal(9, 2))", (), ["Enum8('a b' = 1)", "Decimal(9, 2)"]),
        ("Tuple(\n    a Int8,\n    b String)", (), ["Int8", "String"]),
    ],
)
def test_parameters_are_told_from_types(text, parameters, children):
    tree = parse_type(text)
    assert (tree.parameters, list(map(str, tree.children))) == (parameters, children)


@pytest.mark.parametrize(
    "text", ["", "Array", "Array(Int8", "Array(Int8))", "Map(Int8)", "Enum8('a = 1)", "Int8; x"]
)
def test_malformed_types_are_refused(text):
    with pytest.raises(MigrationError, match="Cannot read the ClickHouse type"):
        parse_type(text)


ZONED = [
    "DateTime{zone}",
    "Map(DateTime{zone}, Array(Nullable(DateTime64(6{more}))))",
    "Nested(a DateTime{zone}, b DateTime('UTC'), c DateTime64(3, 'UTC'))",
    "SimpleAggregateFunction(max, DateTime{zone})",
    "AggregateFunction(argMax, DateTime{zone}, DateTime64(3{more}))",
    "Tuple(DateTime{zone}, Variant(DateTime, String), JSON(t DateTime))",
]


@pytest.mark.parametrize("template", ZONED)
def test_a_zone_is_pinned_wherever_it_is_missing_and_safe(source, template):
    bare = template.format(zone="", more="")
    pinned = template.format(zone="('Asia/Tokyo')", more=", 'Asia/Tokyo'")
    assert pin_time_zone(bare, "Asia/Tokyo") == pinned
    assert same_type(bare, pinned)
    assert as_the_server_prints(source, [pinned]) == [pinned]


def test_the_state_version_that_a_server_adds_is_the_same_type(source):
    declared = "AggregateFunction(uniq, UInt64)"
    [printed] = as_the_server_prints(source, [declared])
    assert printed != declared
    assert same_type(printed, declared)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("DateTime64(3)", "DateTime64(6)"),
        ("Int8", "UInt8"),
        ("String", "LowCardinality(String)"),
        ("Tuple(a Int8)", "Tuple(b Int8)"),
        ("Variant(DateTime)", "Variant(DateTime('UTC'))"),
    ],
)
def test_any_other_difference_is_another_type(a, b):
    assert not same_type(a, b)
