"""Which partitions, rows and columns move."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from migration_assets.sources.maxcompute.catalogue import is_deterministic
from migration_assets.sources.maxcompute.choice import parse_expression
from migration_assets_tests.sources.maxcompute.scenario import ORDERS

DAYS = ("20240101", "20240102", "20240103")
DAILY = {"name": "$db.orders", "partitions": "ds=${bizdate}"}
SPECS = [(day, hour) for day in ("20240101", "20240102", "20240201") for hour in ("2", "10")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("*", SPECS),
        ("20240101", SPECS[:2]),
        ("DS = '20240101', h=02", SPECS[:1]),
        ("ds=202401*/h=1?", [SPECS[1], SPECS[3]]),
        ("h>2", SPECS[1::2]),
        ("ds!=2024010?", SPECS[4:]),
        ("/*query*/ ds>=20240102 AND ds<20240201", SPECS[2:4]),
        ("ds=2024.101", []),
        ("ds=$${bizdate}", []),
    ],
)
def test_an_expression_matches(text, expected):
    expression = parse_expression(text, {"ds": False, "h": True}).at(datetime.now(UTC))
    assert [s for s in SPECS if expression.matches({"ds": s[0], "h": s[1]})] == expected


@pytest.mark.parametrize("text", ["", "ds=", "day=1", "ds>2024*", "ds=1,2", "ds='1", "ds=${today}"])
def test_a_bad_expression_is_refused(text):
    with pytest.raises(ValueError, match=r"expected|not|wildcards"):
        parse_expression(text, {"ds": False})


def test_partitions_of_any_depth_keep_their_ids_and_are_chosen_by_expressions(scenario):
    table = scenario.create(
        "t", {"n": "int"}, {"ds": "string", "region": "varchar(9)", "h": "tinyint"}
    )
    for spec in [
        ("20240101", "eu-1", "7"),
        ("20240101", "美国 a_b", "-1"),
        ("20240102", "eu-2", "7"),
    ]:
        table.write([(1,)], *spec)
    table.write([], "20240101", "empty", "0")
    scenario.configure(
        {
            "name": "$db.t",
            "partitions": ["ds=20240101", "region=eu-*,h=8"],
            "missing_partitions": "ignore",
        }
    )
    assert "No partition matches region=eu-*,h=8" in scenario.run().text
    assert scenario.target_rows("SELECT * FROM $db.t ORDER BY h") == [
        (1, "20240101", "美国 a_b", -1),
        (1, "20240101", "eu-1", 7),
    ]
    partitions = {p.label: p for p in scenario.open()[2]}
    assert partitions["ds=20240101,region=eu-1,h=7"].key == "20240101_eu-1_7"
    assert set(scenario.loaded("_partition_id", "t")) < {p.id for p in partitions.values()}


def test_each_business_date_adds_its_partition_and_leaves_the_others(scenario):
    table = scenario.create_orders(*DAYS, "20240104")
    scenario.configure(DAILY)
    assert (
        scenario.plan("--bizdate", "20240102").json["tables"][0]["partitions"][0]["partition"]
        == DAYS[1]
    )
    scenario.run("--bizdate", "2024-01-01")
    assert scenario.run("--bizdate", "20240102..20240103").total("moved") == 2
    assert scenario.cli("prune", "--json", "--bizdate", "20240103").total("pruned") == 0
    assert scenario.verify().total("equal") == 3

    table.write([(1, "late")], DAYS[0])
    missed = scenario.run("--bizdate", "20240109", expect=1)
    assert "No partition matches ds=20240109" in missed.text
    assert scenario.loaded() == {DAYS[0]: 1, DAYS[1]: 3, DAYS[2]: 3}
    assert set(scenario.checks("orders").values()) == {"SUCCEEDED"}
    assert "is not a date" in scenario.run("--bizdate", "20240230", expect=2).text


def test_filters_and_constants_take_the_date_of_their_own_partition(scenario):
    scenario.create_orders(*DAYS)
    entry = {
        **DAILY,
        "where": "note <> '${bizdate}/0' -- not the first",
        "rename": {"note": "text", "ds": "day"},
        "constants": {
            "origin": "it's; `odps`",
            "eve": {"value": "${yyyy-mm-dd-1}", "type": "Date"},
        },
        "order_by": "id",
    }
    scenario.configure(entry)
    scenario.run("--bizdate", DAYS[0])
    assert scenario.run("--bizdate", DAYS[1]).total("moved") == 1
    assert scenario.target_rows(
        "SELECT day, toString(eve), origin, min(text), count() FROM $db.orders GROUP BY ALL ORDER "
        "BY 1"
    ) == [
        (DAYS[0], "2023-12-31", "it's; `odps`", "20240101/1", 2),
        (DAYS[1], "2024-01-01", "it's; `odps`", "20240102/1", 2),
    ]


def test_a_target_with_other_partitions_gains_each_day(scenario):
    scenario.create_orders(*DAYS)
    scenario.configure({**DAILY, "partition_by": "substring(ds, 1, 6)"})
    scenario.run("--bizdate", DAYS[0])
    scenario.run("--bizdate", DAYS[2])
    assert scenario.loaded() == {DAYS[0]: 3, DAYS[2]: 3}
    scenario.verify()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"where": "note = '${bizdate}'"}, "replace those of the day before"),
        ({**DAILY, "where": "note = '$[hh24]'"}, "count in whole days"),
        ({"where": "note = '${nope}'"}, "not a scheduling parameter"),
        ({"partitions": "day=1"}, "the partition columns are ds, not day"),
        ({"constants": {"n": {"value": "300", "type": "UInt8"}}}, "'300' is not a UInt8"),
    ],
)
def test_settings_that_cannot_work_are_refused(scenario, entry, message):
    scenario.create_orders(DAYS[0])
    scenario.configure({"name": "$db.orders", **entry})
    assert message in scenario.cli("plan", expect=2).text


def test_a_partition_with_an_odd_value_fails_alone(scenario):
    numbered = scenario.create("numbered", {"n": "int"}, {"h": "int"})
    for value in ("1", "01", "2", "__NULL__"):
        numbered.write([(1,)], value)
    scenario.create_orders("a,b=c' OR '1'='1", "plain")
    text = scenario.run(expect=1).text
    for complaint in ("h=1 and h=01 are the same number", "does not fit", "Tunnel cannot name"):
        assert complaint in text
    assert scenario.loaded("h", "numbered") == {2: 1}

    scenario.configure({"name": "$db.orders", "read_by_sql": True})
    scenario.run()
    assert scenario.loaded() == {"a,b=c' OR '1'='1": 3, "plain": 3}


def test_a_view_is_read_by_sql_only_if_it_is_named(scenario):
    scenario.create("v", {"n": "int"}, rows=[(1,)], kind="VIRTUAL_VIEW")
    assert "billed SQL job" in scenario.plan().text
    assert not scenario.service.jobs
    scenario.configure("$db.v")
    scenario.run()
    assert scenario.target_rows("SELECT n FROM $db.v") == [(1,)]
    assert not scenario.open()[2][0].is_versioned


def test_a_filter_that_reads_the_clock_leaves_only_the_values_to_tell(scenario):
    scenario.create_orders(DAYS[0])
    for where, is_versioned in (("id > 1", True), ("note < GETDATE()", False)):
        scenario.configure({"name": "$db.orders", "where": where})
        assert scenario.open()[2][0].is_versioned == is_versioned


def test_a_filter_is_stable_only_if_all_that_it_uses_is_known():
    stable = (
        "",
        "ID > 1.5e3 AND `note` NOT IN ('now()', \"it's\") -- rand()",
        "SUBSTR(note, 1, 8) = '${bizdate}' OR id = ${yyyymmdd-1}",
        "CAST(note.city AS DECIMAL(10, 2)) BETWEEN 1L AND 2BD",
    )
    unstable = (
        "is_allowed(id)",
        "shop:length(note) > 1",
        "shop.length(note) > 1",
        "id IN (SELECT id FROM orders)",
        "note < CURRENT_DATE",
        "note = GET_USER_ID ()",
        "SAMPLE(4, 1)",
        "id = @chosen",
    )
    assert [w for w in (*stable, *unstable) if is_deterministic(w, ORDERS)] == list(stable)


def test_rows_that_the_files_ttl_expires_are_no_difference(scenario):
    today = datetime.now(UTC).date()
    rows = [(1, today), (2, today - timedelta(days=800))]
    scenario.create("t", {"id": "int", "d": "date"}, rows=rows, not_null=("d",))
    scenario.configure({"name": "$db.t", "ttl": "d + INTERVAL 1 YEAR"})
    scenario.run()
    scenario.on_target("OPTIMIZE TABLE $db.t FINAL")
    assert scenario.target_rows("SELECT id FROM $db.t") == [(1,)]
    scenario.verify()
    assert "Verified and sealed" in scenario.cli("cutover").text


def test_a_second_write_within_the_same_second_is_not_missed(scenario):
    table = scenario.create("t", {"n": "int"}, rows=[(1,)])
    table.parts[()].modified = just_now = int(time.time()) + 3600  # however slow the run is
    first = scenario.open()[2][0].version
    table.write([(2,)])
    table.parts[()].modified = just_now
    assert scenario.open()[2][0].version != first
