"""Checks the conditions for sealing, other than equal rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from graphlib import TopologicalSorter

from migration_assets.clickhouse.object_mentions import mentions
from migration_assets.cutover.clean import COMMIT_KEY, read_lineages
from migration_assets.cutover.readiness import Inspection, difference_obstacle, failure_obstacle
from migration_assets.load.refresh import leftovers
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.cutover import Check, Finding, Obstacle
from migration_assets.model.errors import AccessError, MigrationError, TransientError
from migration_assets.model.outcome import Failed, Notice
from migration_assets.model.plan import Mode
from migration_assets.model.table import Table, TableName
from migration_assets.plan.dependencies import expected_name, needs_of
from migration_assets.plan.objects import extra_views
from migration_assets.plan.planner import VIEW_STORAGE_SUFFIX, target_name
from migration_assets.plan.scope import Scope, choose_tables
from migration_assets.plan.seals import Seals
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.commit_records import CommitRecords
from migration_assets.staging.keys import folder
from migration_assets.verify.runner import without_spent_partitions


def stale_dictionaries(
    migration: Migration, catalogue: Catalogue, scope: Scope, *, reloads: bool
) -> Iterator[Obstacle]:
    """Reports each that cannot be reloaded. Without `reloads`, it only tries the grant."""
    host = migration.target.objects()
    names = [expected_name(migration.settings, n) for n in _in_dependency_order(catalogue, scope)]
    loaded = host.loaded_dictionaries(names) if host and names else set()
    for name in filter(loaded.__contains__, names):
        try:
            if host:
                host.reload_dictionary(name, dry_run=not reloads)
        except TransientError:
            raise
        except MigrationError as error:
            remedy = (
                "Grant that, or reload it by hand during the write freeze and accept this obstacle."
                if isinstance(error, AccessError)
                else "Mend its source on the target, so that SYSTEM RELOAD DICTIONARY works."
            )
            message = f"This dictionary may hold old rows, and cannot be reloaded. {error}"
            yield Check.STALE_DICTIONARY.obstacle(name, message, remedy)


def _in_dependency_order(catalogue: Catalogue, scope: Scope) -> list[TableName]:
    """Lists the objects in scope and those that use a table in scope, each after what it reads."""
    reads = {
        name: {used for used, _ in mentions(found.body, name.database)} - {name}
        for name, found in catalogue.objects.items()
        # Only these are read through. What a materialized view writes is a table like any other.
        if found.engine in ("Dictionary", "View", "Merge")
    }
    tables = [table for name, table in catalogue.tables.items() if name in scope.tables]
    used = {name for table in tables for name in needs_of(table)}
    affected = {*scope.tables, *(table.stored_in for table in tables)}
    ordered = []
    for name in TopologicalSorter({**dict.fromkeys(used, ()), **reads}).static_order():
        if name in affected or not affected.isdisjoint(reads.get(name, ())):
            affected.add(name)
        if (name in affected and name in reads) or name in used:
            ordered.append(name)
    return ordered


def vanished_tables(patterns: Sequence[str], inspection: Inspection) -> Iterator[Obstacle]:
    """Goes by the receipts, so that it also works after Dagster's state was lost."""
    migration, bucket = inspection.migration, inspection.migration.bucket
    settings, present = migration.settings, set(inspection.catalogue.names)
    roots = set(bucket.folders("receipts/")) - _roots_in_use(inspection)
    roots |= {
        CommitRecords(bucket, p.target).root for p in inspection.plans if p.mode is Mode.APPEND
    }
    gone = {
        (name, root)
        for root in roots
        for name in _loaded_into(bucket, root) - present
        if settings.entry_for(name)
    }
    if not gone:
        return
    chosen = choose_tables(settings, [*present, *(name for name, _ in gone)], patterns)
    # A table may be dropped on the source once it has been cut over.
    chosen -= {t.source for seal in Seals(migration).all if seal.is_confirmed for t in seal.tables}
    for name, root in sorted(gone):
        target = settings.target_of(name)
        of_view = TableName(target.database, target.table + VIEW_STORAGE_SUFFIX)
        found = migration.target.describe([target, of_view]).values()
        kept = [t for t in found if isinstance(t, Table) and CommitRecords(bucket, t).root == root]
        if kept and name in chosen:
            yield Check.VANISHED_TABLE.obstacle(
                name,
                f"It was loaded into {kept[0].name}, and the source no longer shows it, so it "
                "cannot be compared. It may be detached, dropped, renamed or hidden from our user.",
                "Bring it back on the source. If it is meant to be gone, drop it on the target or "
                "list it in `exclude`.",
            )


def _roots_in_use(inspection: Inspection) -> set[str]:
    """Returns the receipts' folders of the tables that the source still feeds."""
    migration = inspection.migration
    tables = [state.plan.target for state in inspection.found.targets]
    others = {target_name(migration, table) for table in inspection.catalogue.tables.values()}
    others -= {table.name for table in tables}
    tables += [t for t in migration.target.describe(others).values() if isinstance(t, Table)]
    by_name = {folder("receipts", str(table.stored_in)) for table in tables}
    return by_name | {CommitRecords(migration.bucket, table).root for table in tables}


def _loaded_into(bucket: Bucket, root: str) -> set[TableName]:
    """Reads one receipt, and one record of each table that was appended."""
    samples = {}
    for file in bucket.files(root):
        if (match := COMMIT_KEY.fullmatch(file.key)) and match["kind"] in (
            "published",
            "appended",
        ):
            samples[tuple(file.key.removeprefix(root).split("/")[:-1][:3])] = match
    return {lineage.table for match in samples.values() for lineage in read_lineages(bucket, match)}


def before_comparing(
    migration: Migration, catalogue: Catalogue, scope: Scope, *, reloads: bool
) -> list[Finding]:
    """Looks for writes that are still on their way, and for dictionaries that hold old rows.

    This must precede the comparison: rows that left a queue in between would escape both.
    """
    return migration.retrying(
        lambda: [
            *migration.source.preflight(catalogue, scope.tables),
            *stale_dictionaries(migration, catalogue, scope, reloads=reloads),
        ]
    )


def after_comparing(inspection: Inspection, patterns: Sequence[str]) -> list[Finding]:
    """Checks both sides' metadata as the last look found it. `patterns` are those of --table."""
    checks: list[Callable[[Inspection], Iterable[Finding]]] = [
        _table_problems,
        partial(vanished_tables, patterns),
        _definitions,
        _extra_rows,
        _extra_views,
        _target_replicas,
    ]
    return inspection.migration.retrying(
        lambda: [found for check in checks for found in check(inspection)]
    )


def _table_problems(inspection: Inspection) -> Iterator[Obstacle]:
    for name, error in inspection.found.problems.items():
        yield Check.TABLE_PROBLEM.obstacle(name, str(error), "")
    yield from (
        failure_obstacle(m)
        for m in inspection.scope.missing(inspection.found)
        if isinstance(m, Failed)
    )


def _definitions(inspection: Inspection) -> Iterator[Obstacle]:
    for plan in inspection.plans:
        if plan.statements and plan.target.uuid:
            message = f"{plan.target.name} lags the source's definition."
            yield Check.DEFINITION.obstacle(plan.name, message, "`run` alters it.")
        elif plan.statements:
            message = f"{plan.target.name} does not exist yet."
            yield Check.NOT_LOADED.obstacle(plan.name, message, "`run` creates it.")
        for found in plan.definition_differences:
            yield Check.DEFINITION.obstacle(plan.name, found.message, found.remedy, item=found.item)


def _extra_rows(inspection: Inspection) -> Iterator[Obstacle]:
    for state in () if inspection.scope.partitions else inspection.found.targets:
        plan = state.plan
        for table in sorted({table for table, _ in inspection.former_lineages(state)}):
            yield Check.EXTRA_ROWS.obstacle(
                plan.name,
                f"{plan.target.name} keeps rows of {table} that the source or the file no longer "
                "has.",
                "`prune` drops those that have left the source.",
                item=str(table),
            )
        if state.aligned:
            extra = leftovers(
                without_spent_partitions(inspection.migration, state), inspection.records
            )
            yield from map(difference_obstacle, extra)
        elif (
            state.shard_partitions
            and not any(state.partitions.values())
            and plan.mode is not Mode.APPEND
        ):
            yield difference_obstacle(
                Notice(plan.name, "The source is empty, and the target is not.")
            )


def _extra_views(inspection: Inspection) -> Iterator[Obstacle]:
    host = inspection.migration.target.objects()
    views = (
        extra_views(inspection.migration, host, inspection.catalogue, inspection.plans)
        if host
        else {}
    )
    for view, table in views.items():
        yield Check.EXTRA_VIEW.obstacle(
            view,
            f"This materialized view writes to {table} on the target, and the source has no such "
            "view, so inserts would have another effect there.",
            "Drop it on the target.",
        )


def _target_replicas(inspection: Inspection) -> list[Finding]:
    return inspection.migration.target.preflight(
        [p.target for p in inspection.plans if p.target.uuid]
    )
