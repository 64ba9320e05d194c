import json
import random
import uuid

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from migration_assets.clickhouse.row_hashes.native import row_hash
from migration_assets.clickhouse.types import format_settings, pin_time_zone, wire_column
from migration_assets.model.errors import MigrationError
from migration_assets_tests.clickhouse.types.catalogue import TYPE_CASES, case, random_schema
from migration_assets_tests.clickhouse.types.queries import carry, run, staged_file, table_of

FORMATS = ("Native", "Parquet", "JSONEachRow")


def contents(server, table, case):
    """The digest and, as a witness that owes nothing to it, the bytes where they are canonical."""
    has_canonical_bytes = not any(name in case.type for name in ("Aggregate", "JSON", "Dynamic"))
    witness = "hex(MD5(formatRow('RowBinary', value)))" if has_canonical_bytes else "0"
    digest = row_hash([("value", case.type)])
    return run(server, f"SELECT id, {digest}, {witness} FROM {table} ORDER BY id")


def assert_exact(source, s3, abroad, case, formats):
    expected = contents(source, table_of(source, case), case)
    assert len(expected) == len(case.values)
    for file_format in formats:
        assert contents(abroad, carry(source, s3, abroad, case, file_format), case) == expected, (
            file_format
        )


@pytest.mark.parametrize("case", TYPE_CASES, ids=str)
def test_every_type_arrives_exactly_in_another_time_zone(source, s3, abroad, case):
    assert_exact(source, s3, abroad, case, ["Native"] if case.native_only else FORMATS)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 100))]
)
def test_random_nested_types_arrive_exactly(source, s3, abroad, seed):
    for column in random_schema(random.Random(seed)):
        assert_exact(source, s3, abroad, column, FORMATS)


@pytest.mark.parametrize("file_format", FORMATS[1:])
@pytest.mark.parametrize("case", [each for each in TYPE_CASES if each.native_only], ids=str)
def test_a_type_that_a_format_cannot_carry_is_refused_with_the_remedy(case, file_format):
    with pytest.raises(MigrationError, match=f"{file_format} cannot carry .* Use the native route"):
        wire_column(case.type, file_format)


def test_an_unknown_format_is_refused():
    with pytest.raises(MigrationError, match="Unknown format 'CSV'"):
        wire_column("Int8", "CSV")


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize(
    "data_type", ["Int64", "Nullable(String)", "Decimal(18, 2)", "Array(UInt8)"]
)
def test_ordinary_columns_are_not_converted(data_type, file_format):
    wire = wire_column(data_type, file_format)
    assert (wire.wire_type, wire.encode, wire.decode) == (data_type, "$value", "$value")


@pytest.mark.parametrize("file_format", FORMATS)
def test_merged_states_still_count_each_member_once(source, s3, abroad, file_format):
    states = case(
        "AggregateFunction(uniqExact, UInt64)",
        *(f"(SELECT uniqExactState(number) FROM numbers({first}, 3))" for first in (0, 1)),
    )
    table = carry(source, s3, abroad, states, file_format)
    assert run(abroad, f"SELECT uniqExactMerge(value) FROM {table}") == [["4"]]


@pytest.mark.parametrize(
    ("data_type", "value", "expected"),
    [
        ("DateTime('Europe/Berlin')", "1761442200", "2025-10-26T01:30:00Z"),
        ("DateTime64(3, 'Asia/Tokyo')", "'1960-01-01 09:00:00.5'", "1960-01-01T00:00:00.500Z"),
        ("Date32", "'1900-01-01'", "1900-01-01"),
        ("Int256", "-2", "-2"),
        ("Map(Int8, Enum8('a' = 1))", "map(1, 'a')", [{"key": 1, "value": "a"}]),
    ],
)
def test_json_files_make_sense_to_other_readers(source, data_type, value, expected):
    encoded = wire_column(data_type, "JSONEachRow").encode.replace(
        "$value", case(data_type, value).values[0]
    )
    sql = f"SELECT {encoded} AS c0 FORMAT JSONEachRow"
    [[line]] = run(source, sql, format_settings("JSONEachRow"))
    assert json.loads(line) == {"c0": expected}


@pytest.mark.parametrize(
    ("file_format", "written", "value", "error"),
    [
        # No setting makes Native refuse a missing column; only the checksum finds it.
        *((file_format, "other Int32", "1", "c0") for file_format in FORMATS[1:]),
        *(
            (file_format, "c0 Nullable(Int32)", "NULL", "NULL|null|TYPE_MISMATCH")
            for file_format in FORMATS
        ),
        *(
            (file_format, "c0 String", "'x'", "CANNOT_PARSE|TYPE_MISMATCH")
            for file_format in FORMATS
        ),
    ],
)
def test_a_file_with_a_wrong_column_is_an_error(source, s3, file_format, written, value, error):
    key, settings = f"types/{uuid.uuid4()}", format_settings(file_format)
    file = staged_file(s3, key, file_format, f"id UInt8, {written}")
    run(source, f"INSERT INTO FUNCTION {file} SELECT 1, {value}", settings)
    with pytest.raises(DatabaseError, match=error):
        run(
            source,
            f"SELECT * FROM {staged_file(s3, key, file_format, 'id UInt8, c0 Int32')}",
            settings,
        )


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_column_loads_into_its_type_with_the_zone_pinned(source, s3, abroad, file_format):
    for original in TYPE_CASES:
        pinned = pin_time_zone(original.type, "Asia/Tokyo")
        if pinned != original.type:
            table = carry(source, s3, abroad, original, file_format, into=pinned)
            expected = contents(source, table_of(source, original), original)
            assert contents(abroad, table, case(pinned)) == expected, pinned
