"""Completes a report's row counts where no comparison of the whole partition gave them."""

from collections.abc import Mapping
from contextlib import suppress

from migration_assets.model.errors import MigrationError
from migration_assets.model.fingerprint import EMPTY
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.model.report import Basis, PartitionReport, Report, State
from migration_assets.transfer.cutover.readiness import Evidence, Look


def complete_row_counts(look: Look, evidence: Evidence, report: Report) -> None:
    """May read the source's rows, so it comes after the seal, when nobody is waiting."""
    plans = {str(plan.name): plan for plan in look.plans}
    for table in report.tables:
        plan = plans[table.table]
        by_id = {look.standings[plan.name, p.partition].partition.id: p for p in table.partitions}
        for key, partition in by_id.items():
            verified = evidence.result(look.standings[plan.name, partition.partition]).verified
            if whole := verified and (verified.whole or verified.comparison):
                partition.show(whole.expected, whole.found)
            elif partition.basis is Basis.LOG and plan.row_key:
                # Its last check covered only a batch of changes.
                receipt = look.published(plan).get(key)
                partition.show(*[receipt.fingerprint if receipt else EMPTY] * 2)
            if partition.state is State.VERIFIED and partition.source_rows is not None:
                # A check counts the rows that are meant to arrive.
                lost = 0 if plan.mode is Mode.APPEND else partition.conflicting_rows
                partition.source_rows += partition.rejected_rows + lost
        # The verdict stands without these counts.
        with suppress(MigrationError):
            _count_on_source(look, plan, by_id)


def _count_on_source(look: Look, plan: TablePlan, by_id: Mapping[str, PartitionReport]) -> None:
    """Counts the partitions whose checks, if they have any, did not read the source."""
    uncounted = {}
    for key, partition in by_id.items():
        listed = look.standings[plan.name, partition.partition].partition
        if partition.state is State.NOT_LOADED and not partition.scanned:
            partition.target_rows = None if plan.statements and plan.target.uuid else 0
            partition.source_checksum = partition.target_checksum = ""
        elif not plan.source.skipped_changes:
            continue
        if listed.has_exact_rows and not (plan.where or plan.source.merges_change_rows):
            partition.source_rows = listed.rows
        else:
            partition.source_rows, uncounted[key] = None, partition
    found = look.migration.source.fingerprints(plan, list(uncounted)) if uncounted else {}
    for key, partition in uncounted.items():
        partition.source_rows = found.get(key, EMPTY).rows
