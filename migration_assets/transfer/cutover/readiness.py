"""Which partitions a passed check still vouches for, and what a scan says of the others."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial

from migration_assets.model.catalogue import Catalogue
from migration_assets.model.outcome import Failed, Notice, Outcome, Verified
from migration_assets.model.partition import Partition
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.model.receipt import Receipt
from migration_assets.model.report import Obstacle, State
from migration_assets.model.table import TableName
from migration_assets.staging.receipts import Receipts
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.moving.refresh import Records
from migration_assets.transfer.planning.survey import (
    Record,
    TargetState,
    slots_by_partition,
    survey,
    target_version,
)
from migration_assets.transfer.scope import Memory, Scope

# A source table and one of its partition keys.
Name = tuple[TableName, str]

_PARALLEL_TABLES = 6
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
        self._receipts: dict[TableName, dict[str, Receipt]] = {}

    # These two are read on demand: a cutover's first look needs neither, and writes are frozen.
    @cached_property
    def records(self) -> dict[TableName, dict[str, Record]]:
        return self.memory.records(list(self.found.partitions))

    @cached_property
    def standings(self) -> dict[Name, Standing]:
        standings = partial(self._standings, self.records)
        with ThreadPoolExecutor(_PARALLEL_TABLES) as pool:
            found = pool.map(lambda state: [*standings(state)], self.found.targets)
            return {(s.plan.name, s.partition.key): s for own in found for s in own}

    def former_feeds(self, state: TargetState) -> set[tuple[TableName, str]]:
        """Source partitions whose rows the target keeps among those of the present ones."""
        plan = state.plan
        if plan.mode is Mode.APPEND or not (keys := _with_room(state)):
            return set()
        # There a partition may rightly be unlisted, as long as its table is not.
        may_go = state.is_partial or any(own.has_ttl for own in state.plans)
        receipts, fed = self._published(state), _feeders(state)
        return {
            feed.name
            for key in keys & receipts.keys()
            for feed in receipts[key].feeds
            if feed.written.rows and feed.name not in fed
            if not (may_go and feed.table in state.partitions)
        }

    def _published(self, state: TargetState) -> dict[str, Receipt]:
        table = state.plan.target
        if table.name not in self._receipts:
            receipts = Receipts(self.migration.bucket, table)
            self._receipts[table.name] = self.migration.retrying(lambda: receipts.read_for(None))
        return self._receipts[table.name]

    def _standings(self, records: Records, state: TargetState) -> Iterator[Standing]:
        # Appended rows lie among others, where no version shows what became of them.
        is_watched = (
            state.plan.mode is not Mode.APPEND
            and state.plan.target.engine.has_parts
            and (state.aligned or self.migration.retrying(lambda: self._is_as_published(state)))
        )
        whole = "" if state.aligned else target_version(state.plan, state.slots)
        doubtful = self._doubtful(state) if is_watched and state.aligned else set()
        for plan in state.plans:
            stale = doubtful | {partition.id for partition in state.stale(plan, records)}
            for partition in self.scope.choose(plan.name, state.partitions[plan.name].values()):
                slots = state.watched(partition.id)
                record = records[plan.name].get(partition.key, Record())
                yield Standing(
                    plan,
                    partition,
                    (plan.recipe, partition.version, whole or target_version(plan, slots)),
                    holds=is_watched and partition.is_versioned and partition.id not in stale,
                    is_loaded=not plan.statements and bool(slots or record.partition),
                )

    def _doubtful(self, state: TargetState) -> set[str]:
        """Rows stay when their table or partition leaves, and neither version moves."""
        if not (keys := _with_room(state)):
            return set()
        receipts, fed = self._published(state), _feeders(state)
        return {
            key
            for key in keys
            if key not in receipts or not fed.issuperset(f.name for f in receipts[key].feeds)
        }

    def _is_as_published(self, state: TargetState) -> bool:
        """Where partitions do not line up, only receipts tell that no other rows are there."""
        if not state.plan.target.uuid:
            return False
        receipts, fed = self._published(state), _feeders(state)
        live = slots_by_partition(self.migration.target.open(state.plan).slots())
        return all(
            key in receipts
            and receipts[key].describes(slots)
            and fed.issuperset(feed.name for feed in receipts[key].feeds)
            for key, slots in live.items()
        )


def _feeders(state: TargetState) -> set[tuple[TableName, str]]:
    return {(table, key) for table, listed in state.partitions.items() for key in listed}


def _with_room(state: TargetState) -> set[str]:
    """The fed partitions of the target, but for those whose counts leave no room for other rows."""
    held = {slot.partition for slot in state.slots}
    if not state.aligned:
        return held
    return {key for _, key in _feeders(state) if key in held and not _is_accounted_for(state, key)}


def _is_accounted_for(state: TargetState, key: str) -> bool:
    """Whether every row is copied, and the target has just as many as its feeders."""
    for plan in state.plans:
        merges = plan.source.engine.merges_rows or plan.target.engine.merges_rows
        if merges or plan.where or plan.has_ttl or plan.shaping or plan.shape:
            return False
    feeders = [listed[key] for listed in state.partitions.values() if key in listed]
    held = sum(slot.rows for slot in state.watched(key).values())
    return all(own.has_exact_rows for own in feeders) and held == sum(own.rows for own in feeders)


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
