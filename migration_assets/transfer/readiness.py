"""Which partitions a passed check still vouches for, and what a scan says of the others."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from migration_assets.model.catalogue import Catalogue
from migration_assets.model.outcome import Failed, Notice, Outcome, Verified
from migration_assets.model.partition import Partition
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.model.report import Obstacle, State
from migration_assets.model.table import TableName
from migration_assets.staging.receipts import Receipts
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.scope import Memory, Scope
from migration_assets.transfer.survey import (
    Record,
    TargetState,
    slots_by_partition,
    survey,
    target_version,
)

# A source table and one of its partition keys.
Name = tuple[TableName, str]

_VERDICTS = {
    "equal": State.VERIFIED,
    "source moved on": State.BEHIND,
    "in flight": State.BEHIND,
    "settings changed": State.BEHIND,
    "copy is wrong": State.DIFFERENT,
    "not loaded": State.NOT_LOADED,
}


@dataclass(frozen=True)
class Standing:
    plan: TablePlan
    partition: Partition
    # The source's and the target's.
    versions: tuple[str, str, str]
    # Whether its last check passed, and neither side can have changed since.
    holds: bool
    is_loaded: bool


class Look:
    """Both sides' metadata at one moment."""

    def __init__(
        self, migration: Migration, catalogue: Catalogue, scope: Scope, memory: Memory
    ) -> None:
        self.migration, self.catalogue, self.scope = migration, catalogue, scope
        self.memory, self.at = memory, time.time()
        self.found = migration.retrying(lambda: survey(migration, catalogue, scope.tables))
        scope.narrow(self.found, memory)
        self.records = memory.records(list(self.found.partitions))
        self.standings: dict[Name, Standing] = {
            (standing.plan.name, standing.partition.key): standing
            for state in self.found.targets
            for standing in self._standings(state)
        }

    def _standings(self, state: TargetState) -> Iterator[Standing]:
        # Appended rows lie among others, where no version shows what became of them.
        is_watched = (
            state.plan.mode is not Mode.APPEND
            and state.plan.target.engine.has_parts
            and (state.aligned or self.migration.retrying(lambda: self._is_as_published(state)))
        )
        whole = "" if state.aligned else target_version(state.plan, state.slots)
        for plan in state.plans:
            stale = {partition.id for partition in state.stale(plan, self.records)}
            for partition in self.scope.choose(plan.name, state.partitions[plan.name].values()):
                slots = state.watched(partition.id)
                record = self.records[plan.name].get(partition.key, Record())
                yield Standing(
                    plan,
                    partition,
                    (plan.recipe, partition.version, whole or target_version(plan, slots)),
                    holds=is_watched and partition.is_versioned and partition.id not in stale,
                    is_loaded=not plan.statements and bool(slots or record.partition),
                )

    def _is_as_published(self, state: TargetState) -> bool:
        """Where partitions do not line up, only receipts tell that no other rows are there."""
        if not state.plan.target.uuid:
            return False
        receipts = Receipts(self.migration.bucket, state.plan.target).read_for(None)
        fed = {(table, key) for table, listed in state.partitions.items() for key in listed}
        live = slots_by_partition(self.migration.target.open(state.plan).slots())
        return all(
            key in receipts
            and receipts[key].describes(slots)
            and fed.issuperset(feed.name for feed in receipts[key].feeds)
            for key, slots in live.items()
        )


@dataclass(frozen=True)
class Finding:
    state: State
    detail: str = ""
    # As they were before its scan. None if it needed none.
    versions: tuple[str, str, str] | None = None


@dataclass
class Evidence:
    """What the scans of one report have found."""

    # Rely on no earlier check.
    is_full: bool = False
    findings: dict[Name, Finding] = field(default_factory=dict)
    obstacles: list[Obstacle] = field(default_factory=list)

    @property
    def is_clear(self) -> bool:
        states = {finding.state for finding in self.findings.values()}
        return not self.obstacles and states <= {State.VERIFIED}

    def due(self, look: Look) -> dict[TableName, list[str]]:
        """The partitions that only a scan can vouch for."""
        due: dict[TableName, list[str]] = {}
        for (table, key), standing in look.standings.items():
            if standing.is_loaded and self._settled(standing) is None:
                due.setdefault(table, []).append(key)
        return due

    def add(self, before: Look, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            match outcome:
                case Verified(plan=plan, partition=partition, verdict=verdict):
                    detail = "" if verdict == "equal" else f"{verdict}: {outcome.comparison}"
                    self._note(before, (plan.name, partition.key), _VERDICTS[verdict], detail)
                case Failed(table=table, message=message):
                    self.obstacles.append(Obstacle(str(table), message))
                    for partition in outcome.partitions:
                        self._note(before, (table, partition.key), State.UNCHECKED, message)
                case Notice(is_difference=True):
                    self.obstacles.append(Obstacle(str(outcome.table), outcome.message))

    def finding(self, standing: Standing) -> Finding:
        if not standing.is_loaded:
            return Finding(State.NOT_LOADED)
        return self._settled(standing) or Finding(State.BEHIND, "it changed during the check")

    def _settled(self, standing: Standing) -> Finding | None:
        found = self.findings.get((standing.plan.name, standing.partition.key))
        if found and (found.state is not State.VERIFIED or found.versions == standing.versions):
            return found
        return Finding(State.VERIFIED) if standing.holds and not self.is_full else None

    def _note(self, before: Look, name: Name, state: State, detail: str) -> None:
        if standing := before.standings.get(name):
            self.findings[name] = Finding(state, detail, standing.versions)
