"""The UI under `up`, in Chromium."""

import re
import shutil
import signal
from contextlib import contextmanager
from unittest.mock import patch

import dagster as dg
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from migration_assets.sandbox.server import LOOPBACK, free_port
from migration_assets_tests.waiting import wait_for

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
PATIENCE_MS = 120_000


@contextmanager
def browser_at(url):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Install Chromium; `make servers` does."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE)
        page = browser.new_page(base_url=url, viewport={"width": 1600, "height": 900})
        page.route(re.compile(rf"^https?://(?!{re.escape(LOOPBACK)}:)"), lambda to: to.abort())
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        yield page


@pytest.fixture
def served(scenario, tmp_path):
    """`up` on the scenario's folder. An interrupt must end all of it."""
    scenario.create_events()
    # The sensor looks once, and so repairs nothing until the test lets it.
    scenario.configure(refresh={"every": "1h", "min_interval": "1h"})
    (scenario.home / "dagster.yaml").unlink()
    port, log = free_port(), tmp_path / "up.log"
    with log.open("w") as output, patch.object(scenario, "file", tmp_path):
        process = scenario.spawn("up", "--port", str(port), stdout=output)
    try:
        with browser_at(f"http://{LOOPBACK}:{port}") as page:
            wait_for(lambda: "The UI is at" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield page
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.send_signal(signal.SIGINT)
        status = process.wait(60)
    assert status == 0
    assert not re.search("DEBUG|INFO|Stack Trace|Traceback", log.read_text())
    assert [p for p in psutil.wait_procs(family, 10)[1] if p.status() != psutil.STATUS_ZOMBIE] == []


def test_a_backfill_loads_a_corruption_turns_a_check_red_and_the_sensor_repairs_it(
    scenario, served
):
    page = served

    def finished(count):
        ended = dg.RunsFilter(statuses=[dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE])
        wait_for(lambda: instance.get_runs_count(ended) >= count)

    def expect_checks(checksum):
        page.goto(f"/assets/import/{scenario.db}/events?view=checks&checkDetail=checksum")
        shown = f"checksum{checksum}(row_count)+Succeeded(schema)+Succeeded"
        expect(page.locator("body")).to_contain_text(re.compile(shown))

    with scenario.instance() as instance:
        page.goto("/asset-groups")
        page.get_by_role("button", name="Materialize all").click()
        dialog = page.get_by_role("dialog")
        dialog.get_by_role("button", name="All", exact=True).click()
        expect(dialog).to_contain_text("3 partitions")
        dialog.get_by_role("button", name=re.compile("^Launch (1 run|backfill)")).click()
        finished(1)
        scenario.assert_same("SELECT * FROM $db.events")
        expect_checks("Succeeded")

        scenario.on_target(
            "ALTER TABLE $db.events UPDATE note = '<b>planted</b>' IN PARTITION 202401 "
            "WHERE id = 7 SETTINGS mutations_sync = 1"
        )
        page.get_by_role("button", name="Execute all").click()
        finished(2)
        expect_checks("Failed")
        page.get_by_role("tab", name="Partitions").nth(1).click()
        expect(page.get_by_text("Failed (1)", exact=True)).to_be_visible()
        page.get_by_title("202401", exact=True).last.click()
        expect(page.get_by_role("cell", name="note='<b>planted</b>'", exact=True)).to_be_visible()
        page.goto("about:blank")

        scenario.create_events("later", rows=1)
        scenario.configure(refresh={"every": "1s", "min_interval": 0})
        finished(3)
        scenario.assert_same("SELECT * FROM $db.events")
        expect_checks("Succeeded")
        query = {"query": "{ assetNodes { assetKey { path } } }"}
        wait_for(lambda: "later" in page.request.post("/graphql", data=query).text())
