"""Turns a look and its evidence into a report."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from migration_assets.model.outcome import Failed
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.model.report import Obstacle, PartitionReport, Report, State, TableReport
from migration_assets.model.table import TableName
from migration_assets.transfer.cutover.readiness import Evidence, Look, Standing
from migration_assets.transfer.cutover.sealed import Seals
from migration_assets.transfer.looking.dwindling import without_spent_partitions
from migration_assets.transfer.looking.preview import conversions_of, described_server
from migration_assets.transfer.looking.status import count_partitions
from migration_assets.transfer.moving.refresh import leftovers
from migration_assets.transfer.objects.creation import preview_objects
from migration_assets.transfer.planning.shaping_plan import describe

_MOST_PARTITIONS_NAMED = 5
_MEANINGS = {
    State.BEHIND: "behind a change to the source or to the settings",
    State.NOT_LOADED: "not loaded",
    State.DIFFERENT: "different on the target; `diff` shows the rows",
    State.UNCHECKED: "not checked",
}


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def build_report(look: Look, evidence: Evidence) -> Report:
    """Without the figures that only the orchestrator's history has."""
    migration, scope, found = look.migration, look.scope, look.found
    standings: dict[TableName, list[Standing]] = {}
    for (name, _), standing in look.standings.items():
        standings.setdefault(name, []).append(standing)
    plans = [plan for state in found.targets for plan in state.plans if plan.name in scope.tables]
    tables = [_table(look, evidence, plan, standings.get(plan.name, [])) for plan in plans]
    seals = Seals(migration).on_sources([plan.name for plan in plans])
    for plan, table in zip(plans, tables, strict=True):
        if (seal := seals.get(plan.name)) and seal.is_confirmed:
            table.sealed_at = seal.at
    objects = preview_objects(migration, look.catalogue, scope, look.memory, found)
    obstacles = [
        *(Obstacle(str(name), str(error)) for name, error in found.problems.items()),
        *(Obstacle(name, why) for name, why in objects.problems.items()),
        *(Obstacle(o.name, "It is not on the target.") for o in objects.objects if not o.exists),
        *(Obstacle(str(m.table), m.message) for m in scope.missing(found) if isinstance(m, Failed)),
        *_of_tables(look),
        *(obstacle for table in tables for obstacle in _of_partitions(table)),
        *evidence.obstacles,
    ]
    skipped = {str(n): why for n, why in look.catalogue.skipped.items() if n in scope.tables}
    is_whole = all(map(scope.is_whole, look.catalogue.names))
    settings = migration.settings
    return Report(
        ok=not obstacles,
        verdict="not ready" if obstacles else "ready" if is_whole else "partial",
        at=moment(look.at),
        source=described_server(settings.source.type, migration.source_facts),
        target=described_server(settings.target.type, migration.target_facts),
        obstacles=list(dict.fromkeys(obstacles)),
        tables=sorted(tables, key=lambda table: table.table),
        objects=[item.name for item in objects.objects if item.exists],
        not_migrated=skipped | objects.not_migrated,
    )


def _table(
    look: Look, evidence: Evidence, plan: TablePlan, standings: Sequence[Standing]
) -> TableReport:
    partitions, lagging = [], set()
    for standing in sorted(standings, key=lambda own: _in_natural_order(own.partition.key)):
        finding = evidence.finding(standing)
        lagging |= set() if finding.state is State.VERIFIED else {standing.partition.id}
        partitions.append(
            PartitionReport(
                partition=standing.partition.key,
                state=finding.state,
                detail=finding.detail,
                scanned=finding.versions is not None,
                source_version=standing.partition.version,
            )
        )
    chosen = [standing.partition for standing in standings]
    return TableReport(
        table=str(plan.name),
        target=str(plan.target.name),
        mode=plan.mode,
        where=plan.where,
        source_position=look.migration.source.position(plan.name),
        lag_seconds=count_partitions(
            plan.name, chosen, lagging, look.records[plan.name]
        ).lag_seconds,
        partitions=partitions,
        conversions=[*conversions_of(plan), *describe(plan)],
        left_out=list(_left_out(look, plan)),
        notes=list(plan.notes),
    )


def _in_natural_order(key: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), key)


def _left_out(look: Look, plan: TablePlan) -> Iterator[str]:
    copied = {column.source_name for column in plan.columns}
    yield from (f"column {c.name}" for c in plan.source.stored_columns if c.name not in copied)
    if plan.where:
        yield f"rows that fail the filter {plan.where}"
    if entry := look.migration.settings.entry_for(plan.name):
        if entry.partitions:
            yield f"partitions other than {', '.join(entry.partitions)}"
        if entry.limit is not None:
            yield f"rows past the first {entry.limit:,}"


def _of_tables(look: Look) -> Iterator[Obstacle]:
    for state in look.found.targets:
        plan = state.plan
        if plan.statements:
            lack = "lags the source's columns" if plan.target.uuid else "does not exist yet"
            yield Obstacle(str(plan.name), f"{plan.target.name} {lack}.")
        if look.scope.partitions:
            continue
        for table in sorted({table for table, _ in look.former_feeds(state)}):
            yield Obstacle(
                str(plan.name),
                f"{plan.target.name} keeps rows of {table} that the source or the file no longer "
                "has. `prune` drops those that have left the source.",
            )
        if state.aligned:
            extra = leftovers(without_spent_partitions(look.migration, state), look.records)
            yield from (Obstacle(str(notice.table), notice.message) for notice in extra)
        elif state.slots and not any(state.partitions.values()) and plan.mode is not Mode.APPEND:
            yield Obstacle(str(plan.name), "The source is empty, and the target is not.")


def _of_partitions(table: TableReport) -> Iterator[Obstacle]:
    counts = Counter(partition.state for partition in table.partitions)
    for state, meaning in _MEANINGS.items():
        if counts[state]:
            keys = [p.partition for p in table.partitions if p.state is state]
            named = ", ".join(keys[:_MOST_PARTITIONS_NAMED])
            rest = len(keys) - _MOST_PARTITIONS_NAMED
            more = f" and {rest:,} more" if rest > 0 else ""
            yield Obstacle(table.table, f"Partition {named}{more}: {meaning}.")
