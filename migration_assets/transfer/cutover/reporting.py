"""Turns what the checks and scans found into a report with one verdict."""

import re
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime

from migration_assets.model.hashing import short_hash
from migration_assets.model.plan import TablePlan
from migration_assets.model.preflight import Check, CheckNotMade, Finding, Obstacle
from migration_assets.model.report import Basis, PartitionReport, Report, State, TableReport
from migration_assets.model.seal import Seal
from migration_assets.model.table import TableName
from migration_assets.transfer.cutover.readiness import Evidence, Look, Standing
from migration_assets.transfer.cutover.sealed import Seals
from migration_assets.transfer.looking.preview import conversions_of, described_server
from migration_assets.transfer.looking.status import count_partitions
from migration_assets.transfer.objects.creation import ObjectsPreview, preview_objects
from migration_assets.transfer.planning.shaping_plan import describe

_MOST_PARTITIONS_NAMED = 5
# For each state that is an obstacle: its check, what it means, and the remedy.
_MEANINGS = {
    State.BEHIND: (
        Check.BEHIND,
        "behind a change to the source or to the settings",
        "Stop all writes to the source. `run` and `cutover` then catch up.",
    ),
    State.NOT_LOADED: (Check.NOT_LOADED, "not loaded", "`run` and `cutover` load it."),
    State.DIFFERENT: (
        Check.DIFFERENT_ROWS,
        "different on the target",
        "`diff` shows the rows, and `run` repairs those that this migration wrote.",
    ),
    State.UNCHECKED: (Check.NOT_COMPARED, "not compared", "Mend what stopped the comparison."),
}


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def build_report(
    look: Look, evidence: Evidence, findings: Sequence[Finding], accepted: Collection[str]
) -> Report:
    """Gives the verdict. The figures that it does not need are added afterwards."""
    migration, scope = look.migration, look.scope
    standings: dict[TableName, list[Standing]] = {plan.name: [] for plan in look.plans}
    for (name, _), standing in look.standings.items():
        standings[name].append(standing)
    seals = {n: s for n, s in Seals(migration).on_sources(standings).items() if s.is_confirmed}
    tables = [_table(look, evidence, p, standings[p.name], seals.get(p.name)) for p in look.plans]
    objects = preview_objects(migration, look.catalogue, scope, look.memory, look.found)
    found = [
        *(finding for finding in findings if isinstance(finding, Obstacle)),
        *_of_objects(objects),
        *(o for name, own in standings.items() for o in _of_partitions(name, own, evidence)),
        *evidence.obstacles,
    ]
    # Two checks may tell of one thing, as of a table that failed to load and then to compare.
    by_id = {obstacle.id: obstacle for obstacle in found}
    accepted = {*accepted, *(known for seal in seals.values() for known in seal.accepted)}
    obstacles = [obstacle for obstacle in by_id.values() if obstacle.id not in accepted]
    skipped = {str(n): why for n, why in look.catalogue.skipped.items() if n in scope.tables}
    is_whole = all(map(scope.is_whole, look.catalogue.names))
    settings = migration.settings
    return Report(
        ok=not obstacles,
        verdict="not ready" if obstacles else "ready" if is_whole else "partial",
        at=moment(look.at),
        source=described_server(settings.source.type, migration.source_facts),
        target=described_server(settings.target.type, migration.target_facts),
        obstacles=obstacles,
        accepted=[obstacle for obstacle in by_id.values() if obstacle.id in accepted],
        checks_not_made=[f for f in dict.fromkeys(findings) if isinstance(f, CheckNotMade)],
        relies_on_log_since=min(filter(None, (t.relies_on_log_since for t in tables)), default=""),
        tables=sorted(tables, key=lambda table: table.table),
        objects=[item.name for item in objects.objects if item.exists],
        not_migrated=skipped | objects.not_migrated,
    )


def _table(
    look: Look,
    evidence: Evidence,
    plan: TablePlan,
    standings: Sequence[Standing],
    seal: Seal | None,
) -> TableReport:
    partitions, lagging = [], set()
    for standing in sorted(standings, key=lambda own: _in_natural_order(own.partition.key)):
        result = evidence.result(standing)
        lagging |= set() if result.state is State.VERIFIED else {standing.partition.id}
        partitions.append(
            PartitionReport(
                partition=standing.partition.key,
                state=result.state,
                detail=result.detail,
                basis=result.basis,
                scanned=result.basis is Basis.SCAN,
                source_version=standing.partition.version,
            )
        )
    chosen = [standing.partition for standing in standings]
    uses_log = any(partition.basis is Basis.LOG for partition in partitions)
    return TableReport(
        table=str(plan.name),
        target=str(plan.target.name),
        mode=plan.mode,
        where=plan.where,
        source_position=look.migration.source.position(plan.name),
        sealed_at=seal.at if seal else "",
        relies_on_log_since=moment(look.log_trusted_since[plan.name]) if uses_log else "",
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


def _of_objects(objects: ObjectsPreview) -> Iterator[Obstacle]:
    for name, why in objects.problems.items():
        yield Check.TABLE_PROBLEM.obstacle(name, why, "")
    for name in (item.name for item in objects.objects if not item.exists):
        yield Check.NOT_LOADED.obstacle(name, "It is not on the target.", "`run` creates it.")
    for name, why in objects.not_migrated.items():
        remedy = "If the application does not need it, list it in `exclude`."
        yield Check.NOT_MIGRATED.obstacle(name, f"It is not on the target: {why}.", remedy)


def _of_partitions(
    table: TableName, standings: Sequence[Standing], evidence: Evidence
) -> Iterator[Obstacle]:
    results = {standing.partition.key: evidence.result(standing) for standing in standings}
    versions = {standing.partition.key: standing.partition.version for standing in standings}
    for state, (check, meaning, remedy) in _MEANINGS.items():
        if keys := sorted(
            (k for k, r in results.items() if r.state is state), key=_in_natural_order
        ):
            named = ", ".join(keys[:_MOST_PARTITIONS_NAMED])
            rest = len(keys) - _MOST_PARTITIONS_NAMED
            more = f" and {rest:,} more" if rest > 0 else ""
            # Accepting a difference must not accept a greater one later.
            extent = [
                (key, found.comparison if (found := results[key].verified) else versions[key])
                for key in keys
            ]
            message = f"Partition {named}{more}: {meaning}."
            yield check.obstacle(table, message, remedy, item=short_hash(extent)[:6])
