"""Adds up what a job reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
    table: str
    partitions: list[str]
    message: str


@dataclass
class Tally:
    tables: dict[TableName, TableTally] = field(default_factory=dict)
    failures: list[Finding] = field(default_factory=list)
    notices: list[Finding] = field(default_factory=list)

    def add(self, outcomes: Sequence[Outcome]) -> None:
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
                    table.rows += manifest.fingerprint.rows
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
