"""Where each table stands, from metadata and the record of progress."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from migration_assets.load.checksum_upgrade import upgrade_notes
from migration_assets.load.refresh import leftovers
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.cutover import Seal
from migration_assets.model.partition import Partition
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import TableName
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.seals import Seals
from migration_assets.plan.survey import Record, Survey, survey


@dataclass
class TableStatus:
    table: str
    partitions: int = 0
    done: int = 0
    stale: int = 0
    failed: int = 0
    not_loaded: int = 0
    # The age of the oldest change that the target lacks.
    lag_seconds: int = 0
    # The part of that by which the source, if it is a replica, trails its primary.
    replica_lag_seconds: int = 0
    failed_partitions: list[str] = field(default_factory=list)
    problem: str = ""
    notes: list[str] = field(default_factory=list)
    # Under `sync: rows`: schema, full or incremental; and the rates over the last minute.
    phase: str = ""
    rows_per_second: float = 0
    bytes_per_second: float = 0

    @property
    def is_done(self) -> bool:
        return self.done == self.partitions and not self.problem


def status(
    migration: Migration, catalogue: Catalogue, scope: Scope, state_store: StateStore
) -> list[TableStatus]:
    found = survey(migration, catalogue, scope.tables)
    scope.narrow(found, state_store)
    records = state_store.records(list(found.partitions))
    statuses = statuses_of(found, scope, records, Seals(migration).on_sources(scope.tables))
    add_replica_lag(migration, catalogue, statuses)
    return statuses


def add_replica_lag(
    migration: Migration, catalogue: Catalogue, statuses: Collection[TableStatus]
) -> None:
    """A target that equals a lagging replica is as far behind as that replica."""
    by_name = {own.table: own for own in statuses}
    tables = [table for name, table in catalogue.tables.items() if str(name) in by_name]
    for name, seconds in (migration.source.replica_lag(tables) if tables else {}).items():
        own = by_name[str(name)]
        own.replica_lag_seconds = seconds
        own.lag_seconds += seconds
        own.notes.append(f"The source is a replica, {seconds:,} s behind its primary.")


def statuses_of(
    found: Survey,
    scope: Scope,
    records: Mapping[TableName, Mapping[str, Record]],
    seals: Mapping[TableName, Seal],
) -> list[TableStatus]:
    statuses = []
    for table, error in found.problems.items():
        chosen = scope.choose(table, found.partitions.get(table, {}).values())
        statuses.append(
            count_partitions(table, chosen, {p.id for p in chosen}, records.get(table, {}))
        )
        statuses[-1].problem = str(error)
    for state in found.targets:
        notices = leftovers(state, records)
        for plan in state.plans:
            if plan.name in scope.tables:
                chosen = scope.choose(plan.name, state.partitions[plan.name].values())
                stale = {partition.id for partition in state.stale(plan, records)}
                statuses.append(count_partitions(plan.name, chosen, stale, records[plan.name]))
                statuses[-1].notes = [n.message for n in notices if n.table == plan.name]
                statuses[-1].notes += upgrade_notes(state, plan, records)
                if plan.source.syncs_rows:
                    statuses[-1].phase = _phase(plan, statuses[-1])
                if seal := seals.get(plan.name):
                    statuses[-1].notes.append(f"It is {seal.reason}.")
                if not plan.target.uuid and not chosen:
                    statuses[-1].problem = "It has yet to be created on the target."
    return sorted(statuses, key=lambda table: table.table)


def recorded_status(
    tables: Collection[TableName], state_store: StateStore, problem: str
) -> list[TableStatus]:
    """What the record alone says, for when a server does not answer."""
    statuses = []
    for table, records in sorted(state_store.records(tables).items()):
        failed = sorted(key for key, record in records.items() if record.failed)
        done = sum(record.passed for record in records.values())
        statuses.append(
            TableStatus(
                str(table),
                len(records),
                done,
                failed=len(failed),
                failed_partitions=failed,
                problem=problem,
            )
        )
    return statuses


def _phase(plan: TablePlan, table: TableStatus) -> str:
    return "schema" if plan.statements else "full" if table.not_loaded else "incremental"


def count_partitions(
    table: TableName, partitions: list[Partition], stale: set[str], records: Mapping[str, Record]
) -> TableStatus:
    result, now = TableStatus(str(table), len(partitions)), int(time.time())
    for partition in partitions:
        record = records.get(partition.key, Record())
        if partition.id not in stale:
            result.done += 1
            continue
        if record.failed:
            result.failed += 1
            result.failed_partitions.append(partition.key)
        elif record.partition:
            result.stale += 1
        else:
            result.not_loaded += 1
        later = [moment for moment in partition.written_at if moment >= record.loaded_at]
        result.lag_seconds = max(
            result.lag_seconds, now - min(later, default=record.loaded_at or now)
        )
    return result
