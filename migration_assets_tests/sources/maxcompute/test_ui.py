"""The real UI and daemon, through the requests that the browser sends."""

import signal
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import requests

from migration_assets.sandbox.server import LOOPBACK, free_port
from migration_assets_tests.sources.maxcompute.test_dagster import DAILY, DAYS
from migration_assets_tests.waiting import wait_for

BACKFILL = """mutation($params: LaunchBackfillParams!) {
    launchPartitionBackfill(backfillParams: $params) { ... on LaunchBackfillSuccess { backfillId } }
}"""
STATUS = """query($id: String!) {
    partitionBackfillOrError(backfillId: $id) { ... on PartitionBackfill { status } }
}"""
RUNS = """{
    runsOrError(filter: {tags: [{key: "dagster/schedule_name", value: "load_on_schedule"}]}) {
        ... on Runs { results { status } }
    }
}"""


@pytest.mark.soak
def test_under_up_a_schedule_and_a_backfill_of_thirty_days_both_load(scenario, tmp_path):
    # Where midnight is hours away, so that yesterday stays the same day.
    zone = next(
        z for z in ("Asia/Shanghai", "America/Denver") if 0 < datetime.now(ZoneInfo(z)).hour < 23
    )
    yesterday = f"{datetime.now(ZoneInfo(zone)) - timedelta(1):%Y%m%d}"
    scenario.create_orders(*DAYS, yesterday)
    scenario.configure(DAILY, schedule={"cron": "* * * * *", "time_zone": zone})
    port, log = free_port(), tmp_path / "up.log"

    def ask(query, **variables):
        body = {"query": query, "variables": variables}
        [answer] = (
            requests.post(f"http://{LOOPBACK}:{port}/graphql", json=body).json()["data"].values()
        )
        return answer

    with log.open("w") as output, scenario.spawn("up", "--port", str(port), stdout=output) as up:
        try:
            wait_for(lambda: "The UI is at" in log.read_text())
            assets = [{"path": [stage, scenario.db, "orders"]} for stage in ("export", "import")]
            backfill = ask(BACKFILL, params={"assetSelection": assets, "partitionNames": DAYS[:30]})
            wait_for(
                lambda: ask(STATUS, id=backfill["backfillId"])["status"] == "COMPLETED_SUCCESS"
            )
            wait_for(lambda: {"status": "SUCCESS"} in ask(RUNS)["results"])
        finally:
            up.send_signal(signal.SIGINT)
    assert scenario.loaded() == dict.fromkeys([*DAYS[:30], yesterday], 3)
    assert scenario.checks("orders") == dict.fromkeys([*DAYS[:30], yesterday], "SUCCEEDED")
