"""The conditions for sealing, other than equal rows. Each check is a small function."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from migration_assets.model.catalogue import Catalogue
from migration_assets.model.outcome import Failed, Notice
from migration_assets.model.plan import Mode
from migration_assets.model.preflight import Check, Finding, Obstacle
from migration_assets.transfer.cutover.dictionaries import stale_dictionaries
from migration_assets.transfer.cutover.readiness import Look, difference_obstacle, failure_obstacle
from migration_assets.transfer.cutover.vanished import vanished_tables
from migration_assets.transfer.looking.dwindling import without_spent_partitions
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.moving.refresh import leftovers
from migration_assets.transfer.objects.stale_views import extra_views
from migration_assets.transfer.scope import Scope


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


def after_comparing(look: Look, patterns: Sequence[str]) -> list[Finding]:
    """Checks both sides' metadata as the last look found it. `patterns` are those of --table."""
    checks: list[Callable[[Look], Iterable[Finding]]] = [
        _table_problems,
        partial(vanished_tables, patterns),
        _definitions,
        _extra_rows,
        _extra_views,
        _target_replicas,
    ]
    return look.migration.retrying(lambda: [found for check in checks for found in check(look)])


def _table_problems(look: Look) -> Iterator[Obstacle]:
    for name, error in look.found.problems.items():
        yield Check.TABLE_PROBLEM.obstacle(name, str(error), "")
    yield from (
        failure_obstacle(m) for m in look.scope.missing(look.found) if isinstance(m, Failed)
    )


def _definitions(look: Look) -> Iterator[Obstacle]:
    for plan in look.plans:
        if plan.statements and plan.target.uuid:
            message = f"{plan.target.name} lags the source's definition."
            yield Check.DEFINITION.obstacle(plan.name, message, "`run` alters it.")
        elif plan.statements:
            message = f"{plan.target.name} does not exist yet."
            yield Check.NOT_LOADED.obstacle(plan.name, message, "`run` creates it.")
        for found in plan.definition_differences:
            yield Check.DEFINITION.obstacle(plan.name, found.message, found.remedy, item=found.item)


def _extra_rows(look: Look) -> Iterator[Obstacle]:
    for state in () if look.scope.partitions else look.found.targets:
        plan = state.plan
        for table in sorted({table for table, _ in look.former_feeds(state)}):
            yield Check.EXTRA_ROWS.obstacle(
                plan.name,
                f"{plan.target.name} keeps rows of {table} that the source or the file no longer "
                "has.",
                "`prune` drops those that have left the source.",
                item=str(table),
            )
        if state.aligned:
            extra = leftovers(without_spent_partitions(look.migration, state), look.records)
            yield from map(difference_obstacle, extra)
        elif state.slots and not any(state.partitions.values()) and plan.mode is not Mode.APPEND:
            yield difference_obstacle(
                Notice(plan.name, "The source is empty, and the target is not.")
            )


def _extra_views(look: Look) -> Iterator[Obstacle]:
    host = look.migration.target.objects()
    views = extra_views(look.migration, host, look.catalogue, look.plans) if host else {}
    for view, table in views.items():
        yield Check.EXTRA_VIEW.obstacle(
            view,
            f"This materialized view writes to {table} on the target, and the source has no such "
            "view, so inserts would have another effect there.",
            "Drop it on the target.",
        )


def _target_replicas(look: Look) -> list[Finding]:
    return look.migration.target.preflight([p.target for p in look.plans if p.target.uuid])
