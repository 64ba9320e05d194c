import pytest

from migration_assets.clickhouse.row_hashes.native import row_hash
from migration_assets_tests.clickhouse.types.catalogue import TYPE_CASES, case
from migration_assets_tests.clickhouse.types.queries import column, new_table, run, table_of


def checksum(server, types, *rows):
    names = [f"c{i}" for i in range(len(types))]
    table = new_table(server, ", ".join(map(" ".join, zip(names, types, strict=True))))
    run(server, f"INSERT INTO {table} {' UNION ALL '.join(f'SELECT {row}' for row in rows)}")
    return run(server, f"SELECT sum({row_hash(list(zip(names, types, strict=True)))}) FROM {table}")


@pytest.mark.parametrize("case", TYPE_CASES, ids=str)
def test_different_values_have_different_hashes(source, case):
    digest = row_hash([("value", case.type)])
    rows = run(source, f"SELECT {digest} AS d, toTypeName(d) FROM {table_of(source, case)}")
    assert len({digest for digest, _ in rows}) == len(case.values)
    assert {data_type for _, data_type in rows} == {"UInt64"}


@pytest.mark.parametrize(
    ("types", "rows", "faulty_rows"),
    [
        pytest.param(["Nullable(Int8)", "Int8"], ["NULL, 1"], ["NULL, 2"], id="after a NULL"),
        pytest.param(["Nullable(Int8)"] * 2, ["NULL, 1"], ["1, NULL"], id="NULL moved"),
        pytest.param(["Int8", "Int8"], ["1, 2"], ["2, 1"], id="columns swapped"),
        pytest.param(["Int8", "Int8"], ["1, 2", "3, 4"], ["1, 4", "3, 2"], id="rows swapped"),
        pytest.param(["String", "String"], ["'ab', 'c'"], ["'a', 'bc'"], id="boundary moved"),
        pytest.param(["Array(Int8)"] * 2, ["[1], []"], ["[], [1]"], id="element moved"),
        pytest.param(["Int8"], ["1", "1"], ["2", "2"], id="both duplicates changed"),
        pytest.param(["Int8"], ["1", "4"], ["2", "3"], id="same sum"),
        pytest.param(["Date32"], ["'1000-01-01'"], ["'1900-01-01'"], id="date clamped"),
        pytest.param(
            ["DateTime"],
            ["toDateTime('2024-01-01 00:00:00', 'UTC')"],
            ["toDateTime('2024-01-01 00:00:00', 'Asia/Tokyo')"],
            id="zone shifted",
        ),
    ],
)
def test_a_planted_fault_changes_the_checksum(source, types, rows, faulty_rows):
    expected = checksum(source, types, *rows)
    assert checksum(source, types, *reversed(rows)) == expected
    assert checksum(source, types, *faulty_rows) != expected


def test_what_lies_under_a_null_does_not_count(source):
    digest = row_hash([("nullIf(number, number)", "Nullable(UInt64)")])
    assert column(source, f"SELECT uniqExact({digest}) FROM numbers(5)") == ["1"]


def test_the_layout_of_a_part_does_not_count(source):
    types = {"n": "UInt64", "s": "String", "t": "Tuple(Int8, String)", "j": "JSON"}
    values = (
        "if(number = 5, 7, 0) AS x, repeat('a', x), (x, ''), concat('{\"k', number % 9, '\":1}')"
    )
    digest, checksums = row_hash(list(types.items())), []
    for sparse_above, rows_a_part in ((1, 100), (0.1, 100), (0.1, 7)):
        settings = f"ratio_of_defaults_for_sparse_serialization = {sparse_above}"
        columns = ", ".join(map(" ".join, types.items()))
        table = new_table(source, columns, f"MergeTree ORDER BY () SETTINGS {settings}")
        blocks = f"max_block_size = {rows_a_part}, min_insert_block_size_rows = {rows_a_part}"
        run(source, f"INSERT INTO {table} SELECT {values} FROM numbers(100) SETTINGS {blocks}")
        checksums += column(source, f"SELECT sum({digest}) FROM {table}")
    assert checksums == checksums[:1] * 3


def test_constants_and_dictionaries_hash_as_plain_columns(source):
    forms = ("'a'", "materialize('a')", "toLowCardinality(materialize('a'))")
    digests = (row_hash([(form, "String"), (f"[{form}]", "Array(String)")]) for form in forms)
    [row] = run(source, f"SELECT {', '.join(digests)}")
    assert len(set(row)) == 1


@pytest.mark.parametrize(
    ("function", "parameters", "arguments"),
    [
        *(
            (function, "", argument)
            for function in ("uniq", "uniqExact", "uniqCombined", "uniqHLL12", "groupUniqArray")
            for argument in ("n", "toString(n)", "toUInt16(n)", "toNullable(n)")
        ),
        *((function, "", "n") for function in ("avg", "groupArray", "groupBitmap", "sumDistinct")),
        ("uniqUpTo", "(50)", "n"),
        ("quantilesExact", "(0.5)", "n"),
        ("uniqExactArrayIf", "", "[n], n > 1"),
        ("sumMap", "", "[n % 50], [n]"),
    ],
)
def test_the_order_of_merges_does_not_count(source, function, parameters, arguments):
    def merged(order, rows):
        inputs = f"SELECT number * 7919 % 100003 AS n, number % 3 AS part FROM numbers({rows})"
        parts = f"SELECT part, {function}State{parameters}({arguments}) AS s FROM ({inputs})"
        ordered = f"{parts} GROUP BY part ORDER BY part {order}"
        return f"(SELECT {function}MergeState{parameters}(s) AS state FROM ({ordered}))"

    [data_type] = column(source, f"SELECT toTypeName(state) FROM {merged('ASC', 1)}")
    digest = row_hash([("state", data_type)])
    for rows in (12, 3000):
        a, b = (run(source, f"SELECT {digest} FROM {merged(o, rows)}") for o in ("ASC", "DESC"))
        assert a == b


def test_each_of_a_thousand_columns_counts(source):
    names = [f"c{i}" for i in range(1000)]
    values = ", ".join(f"toNullable(number = {i}) AS {name}" for i, name in enumerate(names))
    digest = row_hash([(name, "Nullable(UInt8)") for name in names])
    sql = f"SELECT uniqExact({digest}) FROM (SELECT {values} FROM numbers(1001))"
    assert column(source, sql) == ["1001"]


def test_ordinary_columns_cost_one_plain_hash():
    types = ["Int64", "Decimal(15, 2)", "Date", "LowCardinality(String)", "FixedString(1)"]
    digest = row_hash(list(zip("abcde", types, strict=True)))
    assert digest == "CAST(cityHash64(a, b, c, d, e), 'UInt64')"


# Manifests hold sums of these, and 23.10, 24.8 and 26.12 all give them.
PINNED = {
    8884847075476667805: {
        "Int8": "-1",
        "Decimal(15, 2)": "'1.5'",
        "Date": "19782",
        "String": "'a'",
    },
    3905456407446278788: {
        "Nullable(String)": "NULL",
        "Float64": "-0.",
        "DateTime64(3, 'UTC')": "1",
    },
    4150136029462652240: {
        "UUID": "'10000000-0000-0000-0000-000000000005'",
        "IPv6": "'::1'",
        "Int256": "-2",
    },
    15819736402663224356: {
        "Map(String, Array(Nullable(Int8)))": "map('a', [1, NULL])",
        "Ring": "[(1., 2.)]",
    },
    14198264980145918603: {
        "AggregateFunction(uniq, UInt64)": "(SELECT uniqState(number) FROM numbers(9))"
    },
}


@pytest.mark.parametrize(("expected", "row"), PINNED.items())
def test_row_hashes_never_change(source, expected, row):
    digest = row_hash(
        [(case(data_type, value).values[0], data_type) for data_type, value in row.items()]
    )
    assert column(source, f"SELECT {digest}") == [str(expected)]
