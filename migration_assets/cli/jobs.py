"""The commands that run a Dagster job: run, verify, prune and restore."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from migration_assets.cli.output import console, count, duration, print_json, print_table, size
from migration_assets.cli.progress import Display
from migration_assets.cli.tally import Tally
from migration_assets.model.errors import MigrationError
from migration_assets.model.outcome import Outcome
from migration_assets.orchestration.project import Listener, Project


class _Reporter(Listener):
    def __init__(self, display: Display) -> None:
        self._display = display
        self.tally = Tally()
        self.error: MigrationError | None = None

    def on_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        self.tally.add(outcomes)
        self._display.show(outcomes)

    def on_stop(self, error: MigrationError) -> None:
        self.error = error


def run_and_report(
    job: str,
    *,
    files: Sequence[Path],
    tables: Sequence[str] = (),
    partitions: Sequence[str] = (),
    bizdate: str = "",
    as_json: bool = False,
) -> int:
    started, display = time.monotonic(), Display(console(stderr=as_json))
    reporter = _Reporter(display)
    project = replace(Project.load(*files).dated(bizdate), listener=reporter)
    if job == "refresh" and project.settings.dry_run:
        from migration_assets.cli.plan import show_plan

        console(stderr=True).print("A dry run: nothing is moved.", style="yellow")
        return show_plan(files=files, tables=tables, partitions=partitions, as_json=as_json)

    from migration_assets.orchestration.jobs import Selection
    from migration_assets.orchestration.local import run_job

    try:
        ok = run_job(
            project,
            job,
            Selection(tables=list(tables), partitions=list(partitions), bizdate=bizdate),
        )
    finally:
        display.close()
    if reporter.error:
        raise reporter.error
    tally, seconds = reporter.tally, time.monotonic() - started
    rows = sorted(tally.tables.values(), key=lambda table: table.table)
    if as_json:
        print_json(
            {
                "ok": ok,
                "seconds": round(seconds, 2),
                "tables": rows,
                "failures": tally.failures,
                "notices": tally.notices,
            }
        )
        return int(not ok)
    if rows and job == "verify":
        cells = [(t.table, t.equal, t.different, t.failed, t.rows) for t in rows]
        print_table(("table", "equal", "different", "failed", "rows"), cells)
    elif rows and job == "refresh":
        print_table(
            ("table", "moved", "equal already", "failed", "rows", "staged"),
            [(t.table, t.moved, t.equal, t.failed, t.rows, size(t.bytes)) for t in rows],
        )
    console().print(_verdict(job, tally, ok, duration(seconds)), style="green" if ok else "red")
    return int(not ok)


def _verdict(job: str, tally: Tally, ok: bool, took: str) -> str:
    rows, moved = count(tally.total("rows"), "row"), count(tally.total("moved"), "partition")
    if job == "verify":
        if ok:
            return (
                f"Equal: {rows} in {count(tally.total('equal'), 'partition')}, compared in {took}."
            )
        return "Not equal: see above. `run` repairs the partitions that differ."
    if not ok:
        return (
            f"Not finished: {tally.total('failed'):,} failed, as told above. The next run takes "
            "only what is left."
        )
    if job == "prune":
        return f"Pruned {count(tally.total('pruned'), 'partition')}."
    if job == "restore":
        return "Restored."
    if not tally.total("moved"):
        return "Up to date: nothing to move."
    return f"Done: {rows} in {moved} moved and checked in {took}."
