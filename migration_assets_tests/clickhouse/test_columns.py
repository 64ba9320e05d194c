"""Finding, renaming and substituting columns touches nothing that only looks like a column."""

import random
import re

import pytest

from migration_assets.clickhouse.sql.quoting import identifier
from migration_assets.clickhouse.sql.text import columns_in, rename_columns, substitute, tokens

# Each use of a column is between « and ». Every other word is also offered as a column's name.
MARKED = [
    "«day» + INTERVAL 1 day",
    "«d» - interval «day» + 1 day + INTERVAL -«n» month + INTERVAL («n») year",
    "INTERVAL '1' day + INTERVAL '1-2' year TO month + «year»",
    "«interval» + 1 > «day» AND «interval» < «d» + INTERVAL «interval» day",
    "EXTRACT(year FROM «year») + extract(«day», 'x')",
    "dateDiff(day, «day», «d») + timestamp_add(hour, «hour», «d») + dateDiff(«unit», «a», «b»)",
    "CAST(«Date» AS Date), «a»::Nullable(Date), CAST(«t» AS Tuple(day Date, `a` UInt8))",
    "DATE '2024-01-31' < «DATE» AND «x» = x'41'",
    "CASE WHEN «end» THEN «case» ELSE NULL end + CASE «a» WHEN 1 THEN true END",
    "«a» IS NOT NULL AND «b» NOT BETWEEN «a» AND «like» OR NOT «a» GLOBAL NOT IN («b», 1)",
    "«a» IS NOT DISTINCT FROM «b» OR «div» div «mod» mod 2 OR «a» SIMILAR TO «b»",
    "trim(BOTH «a» FROM «both») || substring(«a» FROM «b» FOR «c»)",
    "arrayMap(x -> x.a + «y», «x»), «x»",
    "arrayMap((x, y) -> arraySum(z -> x + y + z + «a», «z»), «x», «y»)",
    "arrayMap(x, y -> x + y, «x», «y»), arrayMap(lambda(tuple(x), x + «y»), «x»)",
    "«t».1 + f(«a»).b + «j».a.:Int64 + «j».^a + («a» ? «b» : «c»)",
    "dictGet(db.names, 'a', «names») + length($x$ a $x$) + ${exported_at} + «a»",
    "«id» IN (SELECT id FROM db.ids WHERE a) AND «a»",
    "«desc» DESC, «a» ASC",
    "«d» + toIntervalDay(1) TO VOLUME 'a', «d» RECOMPRESS CODEC(LZ4), «d» DELETE WHERE «delete»",
    "«d» GROUP BY «group», «b» SET «set» = max(«set»)",
    "INDEX minmax «minmax» TYPE minmax GRANULARITY 1",
    "INDEX a («a», «type») TYPE set(100) GRANULARITY 1",
    "«s» TYPE text(tokenizer = splitByNonAlpha, preprocessor = lower(«s»)) GRANULARITY 1",
    "PROJECTION a (SELECT «a», count(DISTINCT «b») AS b GROUP BY «a»)",
    "(SELECT * ORDER BY «order»)",
    "CONSTRAINT a CHECK «a» > 0",
    "CHECK «END» IS NULL",
    "CHECK «TYPE» NOT IN (1, 2)",
    "(«all» DESC, «select»)",
    "«CHECK» > 0 AND «INDEX»",
    "«INDEX» IN (1, 2)",
    "INDEX i «TYPE» TYPE set(0)",
    "«interval» > 0 AND NOT «d»",
    "DEFAULT -«a»",
    "Tuple(a Date) ALIAS tuple(«Date»)",
]


@pytest.mark.parametrize("marked", MARKED)
def test_only_columns_are_found_and_renamed(marked):
    sql = re.sub("[«»]", "", marked)
    names = {token.name: f"new {token.name}" for token in tokens(sql) if token.name}
    assert columns_in(sql, names) == set(re.findall("«(.*?)»", marked))
    assert rename_columns(sql, names) == re.sub("«(.*?)»", r"`new \1`", marked)


def test_a_lambda_does_not_capture_what_is_put_into_it():
    assert substitute("arrayMap(x -> x + y, x)", {"y": "abs(x)"}) == (
        "arrayMap(`_x` -> `_x` + abs(x), x)"
    )


@pytest.mark.parametrize("sql", ["", "(", "a)", "a.", "->", "a::", "INTERVAL", "lambda(", "a AS"])
def test_broken_sql_is_left_for_the_server_to_refuse(sql):
    assert rename_columns(sql, {"b": "c"}) == sql


NAMES = ["day", "month", "year", "d", "Date", "UInt8", "end", "abs", "x", "y", "desc", "type"]
# Each takes numbers and gives one. `{p}` is a lambda's parameter.
FORMS = [
    "({} + {})",
    "abs({})",
    "toDayOfYear(toDate({}) + INTERVAL {} % 9 day)",
    "EXTRACT(month FROM toDate(400) + interval {} % 9 month)",
    "dateDiff(day, toDate({}), DATE '1970-03-01')",
    "toYear(dateAdd(year, {} % 9, CAST({} AS Date)))",
    "({})::UInt8",
    "CASE WHEN {} > 5 THEN {} ELSE {} end",
    "({} NOT BETWEEN {} AND {})",
    "({} IS NOT NULL)",
    "arraySum({p} -> {p} * 2 + {}, [toInt64({}), 3])",
]


def expression(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice([str, str, identifier])(rng.choice(NAMES))
    operands = [expression(rng, depth - 1) for _ in range(3)]
    return rng.choice(FORMS).format(*operands, p=rng.choice(NAMES))


@pytest.mark.parametrize("seed", range(3))
def test_the_server_computes_the_same_from_renamed_columns(target, seed):
    rng = random.Random(seed)
    expressions = [expression(rng, 3) for _ in range(40)]
    renamed = dict(zip(NAMES, rng.sample(NAMES, len(NAMES)), strict=True))

    def evaluate(texts, columns):
        row = ", ".join(f"materialize({n + 2}) AS `{name}`" for n, name in enumerate(columns))
        values = ", ".join(f"{text} AS _{n}" for n, text in enumerate(texts))
        return target.rows(f"SELECT {values} FROM (SELECT {row})")

    rewritten = [rename_columns(text, renamed) for text in expressions]
    assert evaluate(rewritten, renamed.values()) == evaluate(expressions, NAMES)
