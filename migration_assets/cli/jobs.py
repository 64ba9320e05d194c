"""The commands that run a Dagster job: run, verify, prune and restore."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rich.console import Console

from migration_assets.cli.call import Call
from migration_assets.cli.output import (
    console,
    count,
    duration,
    print_json,
    print_table,
    rows_and_deletes,
    size,
)
from migration_assets.cli.progress import Display
from migration_assets.model.errors import MigrationError
from migration_assets.model.outcome import (
    Exported,
    Failed,
    Imported,
    Notice,
    Outcome,
    Pruned,
    Started,
    Verified,
)
from migration_assets.model.table import TableName


@dataclass
class TableTally:
    """What a job did with one table."""

    table: str
    # Partitions, by what became of them.
    moved: int = 0
    equal: int = 0
    different: int = 0
    failed: int = 0
    pruned: int = 0
    # Of the partitions moved; for `verify`, of those compared.
    rows: int = 0
    bytes: int = 0
    # Rows that batches of changes removed.
    deleted: int = 0


@dataclass(frozen=True)
class Finding:
    """A failure or a notice, as the JSON output lists it."""

    table: str
    partitions: list[str]
    message: str


@dataclass
class Tally:
    """What a job did with all its tables."""

    tables: dict[TableName, TableTally] = field(default_factory=dict)
    failures: list[Finding] = field(default_factory=list)
    notices: list[Finding] = field(default_factory=list)

    def add(self, outcomes: Sequence[Outcome]) -> None:
        """Counts these outcomes."""
        for outcome in outcomes:
            match outcome:
                case Started(plan=plan):
                    self._of(plan.name)
                case Imported(plan=plan, manifest=None):
                    self._of(plan.name).equal += 1
                case (
                    Imported(plan=plan, manifest=manifest) | Exported(plan=plan, manifest=manifest)
                ) if manifest and outcome.target_version:
                    table = self._of(plan.name)
                    table.moved += 1
                    table.rows += manifest.checksum.rows
                    table.bytes += manifest.bytes
                    if isinstance(outcome, Imported) and outcome.patch:
                        table.deleted += outcome.patch.deleted_rows
                case Verified():
                    self._add_verified(outcome)
                case Failed():
                    self._of(outcome.table).failed += max(1, len(outcome.partitions))
                    keys = [partition.key for partition in outcome.partitions]
                    self.failures.append(Finding(str(outcome.table), keys, outcome.message))
                case Pruned():
                    self._of(outcome.table).pruned += 1
                case Notice():
                    self.notices.append(Finding(str(outcome.table), [], outcome.message))

    def total(self, figure: str) -> int:
        """Sums one of the tables' figures."""
        return sum(getattr(table, figure) for table in self.tables.values())

    def _add_verified(self, verified: Verified) -> None:
        table = self._of(verified.plan.name)
        table.rows += verified.comparison.expected.rows
        if verified.verdict == "equal":
            table.equal += 1
        else:
            table.different += 1
            message = f"{verified.verdict}: {verified.comparison}"
            self.failures.append(Finding(table.table, [verified.partition.key], message))

    def _of(self, name: TableName) -> TableTally:
        return self.tables.setdefault(name, TableTally(str(name)))


class _Reporter(Display):
    def __init__(self, out: Console) -> None:
        super().__init__(out)
        self.tally = Tally()
        self.error: MigrationError | None = None

    def on_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        self.tally.add(outcomes)
        super().on_outcomes(outcomes)

    def on_stop(self, error: MigrationError) -> None:
        self.error = error


def run_and_report(call: Call, job: str) -> int:
    """Runs a job with a progress display, and prints what it did."""
    started, reporter = time.monotonic(), _Reporter(console(stderr=call.as_json))
    if job == "refresh" and call.project.settings.dry_run:
        from migration_assets.cli.plan import show_plan

        console(stderr=True).print("A dry run: nothing is moved.", style="yellow")
        return show_plan(call)

    project = replace(call.project, listener=reporter)

    from migration_assets.orchestration.local import run_job

    try:
        ok = run_job(project, job, call.selection)
    finally:
        reporter.close()
    if reporter.error:
        raise reporter.error
    tally, seconds = reporter.tally, time.monotonic() - started
    rows = sorted(tally.tables.values(), key=lambda table: table.table)
    if call.as_json:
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
    rows = rows_and_deletes(tally.total("rows"), tally.total("deleted"))
    moved = count(tally.total("moved"), "partition")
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
