import random
import re

import pytest

from migration_assets.clickhouse.definition import parse_engine, parse_table, ttl_rules
from migration_assets.clickhouse.sql import text as sql_text
from migration_assets.clickhouse.sql.quoting import identifier, literal
from migration_assets.model.partition import Partition
from migration_assets.model.table import Column, TableName
from migration_assets.staging.keys import segment

AWKWARD = "ab'`\"\\,()[];-/* #\n\0é.$~%{"


def texts(seed, count=500):
    rng = random.Random(seed)
    return ["".join(rng.choices(AWKWARD, k=rng.randint(1, 8))) for _ in range(count)]


def test_quoted_text_is_one_token_and_reads_back():
    for text in texts(1):
        for quoted in (literal(text), identifier(text)):
            assert sql_text.unquote(quoted) == text
            assert sql_text.split_list(f"f({quoted}, 1), {quoted}") == [f"f({quoted}, 1)", quoted]
            assert sql_text.is_self_contained(quoted)


def test_renaming_touches_columns_and_nothing_else():
    for text in texts(2):
        sql = f"f({identifier(text)}, {literal(text)})"
        assert sql_text.rename_columns(sql, {text: "x"}) == f"f(`x`, {literal(text)})"
    swapped = sql_text.rename_columns("a(a) + b.a + n.x", {"a": "b", "b": "a", "n.x": "y"})
    assert swapped == "a(`b`) + `a`.a + `y`"


@pytest.mark.parametrize("sql", ["1) OR (1", "(1", "1; DROP TABLE t", "'open", "1)", "1 /* open"])
def test_text_that_would_leave_its_brackets_is_noticed(sql):
    assert not sql_text.is_self_contained(sql)


def test_object_key_segments_and_partition_keys_are_safe_and_distinct():
    names = {*texts(3), "x" * 300, "x" * 301}
    segments = {segment(name) for name in names}
    keys = {Partition(f"{n:032x}", name, 1, 1, "").key for n, name in enumerate(names)}
    assert len(segments) == len(keys) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_~-]+", text) for text in segments | keys)


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("ReplicatedMergeTree('/clickhouse/{shard}/t', '{replica}')", "MergeTree"),
        ("ReplicatedReplacingMergeTree('/a,b', 'r', ver, gone)", "ReplacingMergeTree(ver, gone)"),
        ("SharedSummingMergeTree('/a', 'r', (x, y))", "SummingMergeTree((x, y))"),
        ("ReplicatedGraphiteMergeTree('/a', 'r', 'rollup')", "GraphiteMergeTree('rollup')"),
        ("ReplicatedCollapsingMergeTree(sign)", "CollapsingMergeTree(sign)"),
    ],
)
def test_replication_is_taken_out_of_an_engine(text, plain):
    engine = parse_engine(text)
    assert (str(engine), engine.replicated) == (plain, True)


def test_the_old_engine_syntax_reads_as_the_new():
    known = {
        "comment": "",
        "uuid": "u",
        "time_zone": "UTC",
        "partition_key": "toYYYYMM(d)",
        "sorting_key": "d, k",
    }
    engine = "CollapsingMergeTree(d, (d, k), 8192, sign)"
    table = parse_table(
        TableName("a", "t"), "CREATE TABLE a.t (`d` Date)", engine, [Column("d", "Date")], **known
    )
    assert (str(table.engine), table.partition_by, table.order_by) == (
        "CollapsingMergeTree(sign)",
        "toYYYYMM(d)",
        "(d, k)",
    )


def test_ttl_rules_are_told_apart():
    rules = ttl_rules(
        "d + toIntervalDay(1) TO VOLUME 'cold', d + toIntervalDay(2) GROUP BY a, b SET x = "
        "max(x), y = min(y), "
        "d + toIntervalDay(3) RECOMPRESS CODEC(ZSTD(9)), d + toIntervalDay(4) WHERE k IN (1, 2)"
    )
    assert [(rule.removes_rows, rule.condition) for rule in rules] == [
        (False, ""),
        (True, ""),
        (False, ""),
        (True, "k IN (1, 2)"),
    ]
