"""Ways in which pyodps loses or changes data without a word. Each test first springs its trap."""

from datetime import datetime
from decimal import Decimal

import pytest
from odps import ODPS, options
from odps.tunnel import InstanceTunnel, TableTunnel
from odps.tunnel.retry import RetryPolicy

from migration_assets_tests.sources.maxcompute.stand_in.service import ACCESS_KEY, SECRET_KEY

NOON = 1_704_110_400  # 2024-01-01 12:00:00 UTC
HOUR = 3600


@pytest.fixture
def bare(scenario):
    """pyodps as it comes."""
    config = scenario.source.config()
    hosts = dict.fromkeys(("endpoint", "logview_host", "catalog_endpoint"), config["endpoint"])
    return ODPS(ACCESS_KEY, SECRET_KEY, scenario.db, overwrite_global=False, **hosts)


@pytest.fixture
def pyodps_in_utc():
    options.local_timezone = "UTC"
    yield
    options.local_timezone = None


def bare_download(bare):
    session = TableTunnel(bare).create_download_session("t")
    return session.open_arrow_reader(0, session.count).read()


def numbers(count):
    return [(n,) for n in range(count)]


def test_a_decimal_of_scale_zero_keeps_its_scale(scenario, bare):
    scenario.create("t", {"n": "decimal(20,0)", "a": "array<decimal(20,0)>"}, rows=[(123, [7])])
    assert bare_download(bare)["n"][0].as_py() == Decimal("1.23e-16")
    scenario.run()
    assert scenario.target_rows("SELECT n, a FROM $db.t") == [(123, [7])]


def test_times_do_not_move_to_the_zone_of_the_host(scenario, bare, host_in_new_york):
    scenario.create("t", {"d": "datetime", "t": "timestamp"}, rows=[(NOON * 1000, NOON * 10**9)])
    assert bare_download(bare)["d"][0].as_py() == datetime(2024, 1, 1, 7)
    scenario.run()
    instants = "SELECT toUnixTimestamp(d), toUnixTimestamp(t) FROM $db.t"
    assert scenario.target_rows(instants) == [(NOON, NOON)]
    assert options.local_timezone is None


def test_a_filter_keeps_its_time_zone_whatever_pyodps_is_set_to(scenario, bare, pyodps_in_utc):
    rows = [(hour, (NOON + (hour - 12) * HOUR) * 1000) for hour in range(24)]
    scenario.create("t", {"utc_hour": "int", "at": "datetime"}, rows=rows)
    where = "at = '2024-01-01 12:00:00'"
    bare.execute_sql(f"SELECT `utc_hour` FROM {scenario.db}.t WHERE {where}")
    assert scenario.service.jobs[0].result.parts[()].rows[0].to_pylist() == [12]

    for zone, expected in ((None, (4, 4)), ("Asia/Tokyo", (3, 12))):  # the project is in Shanghai
        table = f"$db.t{expected[0]}"
        scenario.configure(
            {"name": "$db.t", "to": table, "where": where}, source={"time_zone": zone}
        )
        scenario.run()
        assert scenario.target_rows(f"SELECT utc_hour, toHour(at) FROM {table}") == [expected]


def test_the_rest_of_a_short_reply_is_asked_for(scenario, bare):
    scenario.create("t", {"n": "int"}, rows=numbers(100))
    scenario.tunnel.faults += ["short", "short", "empty", "short"]
    assert len(bare_download(bare)) == 50
    scenario.run()
    assert scenario.target_rows("SELECT n FROM $db.t ORDER BY n") == numbers(100)
    ranges = [request.query["rowrange"] for request in scenario.requests("data")]
    assert ranges[1:] == ["(0,100)", "(50,50)", "(50,50)", "(75,25)"]


def test_a_filter_brings_more_than_ten_thousand_rows(scenario, bare):
    scenario.create("t", {"n": "int"}, rows=numbers(12_000))
    job = bare.execute_sql(f"SELECT `n` FROM {scenario.db}.t")
    assert InstanceTunnel(bare).create_download_session(job, limit=True).count == 10_000
    scenario.configure({"name": "$db.t", "where": "n >= 500"})
    scenario.run()
    assert scenario.target_rows("SELECT uniqExact(n), min(n) FROM $db.t") == [(11_500, 500)]


def test_throttling_ends_at_the_deadline(scenario, bare, monkeypatch):
    scenario.create("t", {"n": "int"}, rows=numbers(1))
    monkeypatch.setattr(RetryPolicy, "wait_for_next_retry", lambda *_: None)
    scenario.tunnel.faults += ["throttling"] * 50
    assert len(bare_download(bare)) == 1  # having outwaited what would be 47 minutes

    scenario.tunnel.faults += ["throttling"] * 50
    scenario.configure(source={"retry_deadline": "200ms"})
    [failure] = scenario.run(expect=1).json["failures"]
    assert "Gave up after 0.2 s" in failure["message"]
    assert "FlowExceeded" in failure["message"]


def test_a_null_timestamp_of_a_sql_result_stays_null(scenario, bare):
    scenario.create("t", {"t": "timestamp"}, rows=[(None,)])
    job = bare.execute_sql(f"SELECT `t` FROM {scenario.db}.t")
    session = InstanceTunnel(bare).create_download_session(job)
    assert session.open_arrow_reader(0, 1).read()["t"].null_count == 0
    scenario.configure({"name": "$db.t", "read_by_sql": True})
    scenario.run()
    assert scenario.target_rows("SELECT t FROM $db.t") == [(None,)]
