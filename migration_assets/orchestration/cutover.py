"""The last verification and the cutover, as runs of the `refresh` and `verify` jobs."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import dagster as dg

from migration_assets.config.patterns import exact_pattern
from migration_assets.model.errors import MigrationError, SealedError, UsageError
from migration_assets.model.outcome import Failed, Outcome
from migration_assets.model.report import Obstacle, Report
from migration_assets.model.seal import Seal
from migration_assets.orchestration.jobs import Selection, locate_selection
from migration_assets.orchestration.local import run_job
from migration_assets.orchestration.project import Listener, Project
from migration_assets.orchestration.record.history import add_history, credit_verifications
from migration_assets.staging.seals import remove_seal
from migration_assets.transfer.cutover import sealing
from migration_assets.transfer.cutover.readiness import Evidence, Look
from migration_assets.transfer.cutover.reporting import build_report
from migration_assets.transfer.cutover.sealed import Seals
from migration_assets.transfer.migration import Migration

# A merge can move a version during a scan. A writer would move it every time.
_MOST_SCANS = 3


class _Collector(Listener):
    def __init__(self, onward: Listener) -> None:
        self._onward = onward
        self.outcomes: list[Outcome] = []
        self.error: MigrationError | None = None

    def on_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        self.outcomes += outcomes
        self._onward.on_outcomes(outcomes)

    def on_stop(self, error: MigrationError) -> None:
        self.error = error


@dataclass
class SignOff:
    project: Project
    instance: dg.DagsterInstance
    selection: Selection
    # Rely on no earlier check.
    is_full: bool = False

    def __post_init__(self) -> None:
        if not self.project.settings.imports:
            raise UsageError("This migration only exports, so it has no target to cut over to.")

    def report(self) -> Report:
        return self._with_history(*self._assess(Evidence(self.is_full)))

    def cut_over(self, settle_seconds: float, announce: Callable[[str], None]) -> Report | Seal:
        """The report, or the seal of a cutover that has already happened."""
        is_whole = not self.selection.tables
        if sealed := self._leave_out_sealed():
            return sealed
        announce("Catching up.")
        started, evidence = time.monotonic(), Evidence(self.is_full)
        outcomes = self._run("refresh", self.selection)
        if failures := [outcome for outcome in outcomes if isinstance(outcome, Failed)]:
            evidence.obstacles += [Obstacle(f.subject, f.message) for f in failures]
            return self._with_history(*self._assess(evidence))
        announce("Verifying.")
        first = self._look()
        seal, is_confirmed = sealing.draft_seal(first, is_whole=is_whole), False
        try:
            sealing.hold(first, seal)
            # A writer that is still at work gets the time to show itself.
            time.sleep(max(started + settle_seconds - time.monotonic(), 0))
            look, report = self._assess(evidence)
            if report.ok:
                at, is_confirmed = sealing.confirm(look, seal).at, True
                # The report's history takes a while to read, and the freeze need not wait for it.
                announce(f"Sealed at {at}: the write freeze can end.")
                report.tables = [replace(table, sealed_at=at) for table in report.tables]
                report.verdict = "ready" if is_whole else report.verdict
        finally:
            if not is_confirmed:
                # If this fails too, the seal says how to lift it.
                with suppress(MigrationError):
                    remove_seal(first.migration.bucket, seal)
        return self._with_history(look, report)

    def _leave_out_sealed(self) -> Seal | None:
        """Returns a seal if that leaves nothing."""
        migration = Migration(self.project.settings)
        sealing.withdraw_unconfirmed(migration)
        seals = Seals(migration)
        if seals.whole:
            return seals.whole
        catalogue, scope = locate_selection(self.project, self.selection, migration)
        sealing.refuse_splitting(migration, catalogue.names, scope.tables)
        sealed = seals.on_sources(scope.tables)
        for name, seal in sealed.items():
            if not seal.is_confirmed or name not in {t.source for t in seals.tables_of(seal)}:
                raise SealedError(f"For another migration, the target of {name} is {seal.reason}.")
        if sealed:
            if not (others := sorted(scope.tables - sealed.keys())):
                return max(sealed.values(), key=lambda seal: seal.at)
            tables = [exact_pattern(name) for name in others]
            self.selection = Selection(tables=tables, bizdate=self.selection.bizdate)
        return None

    def _assess(self, evidence: Evidence) -> tuple[Look, Report]:
        """A scan counts only if the look after it finds the versions of the look before it."""
        look = self._credited_look()
        for _ in range(_MOST_SCANS):
            if not (due := evidence.due(look)):
                break
            chosen = {exact_pattern(table): keys for table, keys in due.items()}
            scan = Selection(due=chosen, bizdate=self.selection.bizdate)
            evidence.add(look, self._run("verify", scan))
            look = self._credited_look()
            if not evidence.is_clear:
                break
        return look, build_report(look, evidence)

    def _look(self) -> Look:
        migration = Migration(self.project.settings)
        located = locate_selection(self.project, self.selection, migration)
        return Look(migration, *located, self.project.memory(self.instance))

    def _credited_look(self) -> Look:
        look = self._look()
        credit_verifications(self.instance, self.project.keys, look)
        return look

    def _run(self, job: str, selection: Selection) -> list[Outcome]:
        collector = _Collector(self.project.listener)
        run_job(replace(self.project, listener=collector), job, selection)
        if collector.error:
            raise collector.error
        return collector.outcomes

    def _with_history(self, look: Look, report: Report) -> Report:
        add_history(
            self.instance,
            self.project.keys,
            report,
            {str(name): name for name in look.scope.tables},
        )
        return report
