"""Every type over every route, through the whole command."""

import random

import pytest

from migration_assets.clickhouse.types import TYPE_SETTINGS
from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets_tests.clickhouse.types.catalogue import TYPE_CASES, random_schema

ROUTES = ["parts", "native", "parquet", "jsoneachrow"]
ALLOW = "SETTINGS " + ", ".join(
    f"{name} = 1" for name in TYPE_SETTINGS if name.startswith("allow_")
)


@pytest.fixture(scope="module")
def far_away(tmp_path_factory):
    with ClickHouseServer(tmp_path_factory.mktemp("far"), timezone="America/St_Johns") as server:
        yield server


def create(scenario, table, cases):
    """One column for each case, whose values repeat to fill the rows."""
    columns = ", ".join(f"c{n} {case.type}" for n, case in enumerate(cases))
    scenario.on_source(
        f"CREATE TABLE $db.{table} (id UInt32, {columns}) ENGINE = MergeTree ORDER BY id {ALLOW}, "
        "flatten_nested = 0"
    )
    rows = " UNION ALL ".join(
        f"SELECT {row}, {', '.join(case.values[row % len(case.values)] for case in cases)}"
        for row in range(max(len(case.values) for case in cases))
    )
    scenario.on_source(f"INSERT INTO $db.{table} {ALLOW}, max_query_size = 10000000 {rows}")


def assert_same_values(scenario, table, cases):
    """The bytes of a hash set depend on its history, so states compare by their results."""
    values = [
        f"finalizeAggregation(c{n})" if case.type.startswith("AggregateFunction") else f"c{n}"
        for n, case in enumerate(cases)
    ]
    sql = scenario.expand(
        f"SELECT {', '.join(values)} FROM $db.{table} ORDER BY id FORMAT RowBinary"
    )
    assert scenario.target.dump(sql) == scenario.source.dump(sql) != b""


@pytest.mark.parametrize("route", ROUTES)
def test_every_type_is_exact_or_refused_by_plan(make_scenario, far_away, route):
    scenario = make_scenario(target=far_away)
    cases = [case for case in TYPE_CASES if route in ROUTES[:2] or not case.native_only]
    groups = {f"t{n}": cases[n::5] for n in range(5)}
    for table, group in groups.items():
        create(scenario, table, group)
    scenario.configure({"name": "$db.*", "route": route})
    assert scenario.run().json["notices"] == []
    for table, group in groups.items():
        assert_same_values(scenario, table, group)
    scenario.verify()

    refused = [case for case in TYPE_CASES if case not in cases]
    for n, case in enumerate(refused):
        create(scenario, f"refused{n}", [case])
    problems = scenario.plan(expect=int(bool(refused))).json["problems"]
    assert len(problems) == len(refused)
    assert all("Column c0" in problem for problem in problems.values())


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.soak) for n in range(2, 30))]
)
def test_random_schemas_and_values_round_trip(scenario, seed):
    rng = random.Random(seed)
    schemas = {route: random_schema(rng, columns=10) for route in ROUTES}
    for route, cases in schemas.items():
        create(scenario, route, cases)
    scenario.configure(*({"name": f"$db.{route}", "route": route} for route in ROUTES))
    assert scenario.run().json["notices"] == []
    for route, cases in schemas.items():
        assert_same_values(scenario, route, cases)
