"""Expressions count as the same only if the server parses them alike."""

import random

import pytest

from migration_assets.clickhouse.definition import expires_no_sooner
from migration_assets.clickhouse.sql.canonical import canonical, same_sql

OPERATORS = ["+", "-", "*", "/", "%", "=", "!=", "<", ">=", "AND", "OR"]
OPERANDS = ["a", "`a`", "A", "b", "1", "-1", "'a'", "'A'", "abs(a)", "(a, b)", "[a]"]


def expression(rng, depth=2):
    if not depth or rng.random() < 0.2:
        return rng.choice(OPERANDS)
    text = f"{expression(rng, depth - 1)} {rng.choice(OPERATORS)} {expression(rng, depth - 1)}"
    return rng.choice(["{}", "{}", "({})", "(NOT {})", "-({})"]).format(text)


def test_no_two_expressions_that_the_server_tells_apart_are_the_same(target):
    rng, trees = random.Random(1), {}
    for _ in range(150):
        text = expression(rng)
        spellings = {text, f"({text})"}
        if "NOT" not in text and "," not in text:
            spellings.add(text.replace("abs", "").replace("(", "").replace(")", ""))
        for spelling in (own for own in spellings if "--" not in own):
            tree = target.dump(f"EXPLAIN AST SELECT {spelling}")
            assert trees.setdefault(canonical(spelling), tree) == tree, spelling
    assert len(trees) > 100


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("(`d`) + interval 10 days", "d + toIntervalDay(10)"),
        ("a + b * c", "plus(a, multiply(b, c))"),
        ("a > 0 and not b", "(a > 0) AND (NOT b)"),
    ],
)
def test_spelling_makes_no_difference(left, right):
    assert same_sql(left, right)


@pytest.mark.parametrize(
    ("new", "old", "is_safe"),
    [
        ("", "d + toIntervalDay(1)", True),
        ("d + toIntervalDay(1)", "", False),
        ("d + toIntervalMonth(1)", "d + toIntervalDay(28)", True),
        ("d + toIntervalMonth(1)", "d + toIntervalDay(29)", False),
        ("e + toIntervalDay(9)", "d + toIntervalDay(1)", False),
        ("d + toIntervalDay(9)", "d + toIntervalDay(1) WHERE x", False),
        ("d + toIntervalDay(1) TO DISK 'cold'", "", True),
    ],
)
def test_a_ttl_is_longer_only_if_it_is_sure_to_be(new, old, is_safe):
    assert expires_no_sooner(new, old) == is_safe
