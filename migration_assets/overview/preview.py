"""Works out what a run would do, for `plan` and `init`, without changing any table."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from migration_assets.clickhouse.staged_files import FileLayout
from migration_assets.load.checksum_upgrade import upgrade_notes
from migration_assets.load.objects import ObjectPreview, preview_objects
from migration_assets.load.refresh import check_disk, check_plans, leftovers
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.outcome import Failed
from migration_assets.model.partition import Partition
from migration_assets.model.plan import Mode, ServerFacts, TablePlan
from migration_assets.model.secrets import redact
from migration_assets.model.table import TableName
from migration_assets.plan.discovery import discover, matching_names
from migration_assets.plan.routes import choose_route
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.seals import Seals
from migration_assets.plan.survey import Record, survey
from migration_assets.plan.transforms import describe


@dataclass(frozen=True)
class PartitionPreview:
    partition: str
    rows: int
    bytes: int
    route: str
    reason: str
    due: bool


@dataclass(frozen=True)
class TablePreview:
    table: str
    target: str
    mode: str
    exists: bool
    rows: int
    bytes: int
    partitions: list[PartitionPreview]
    ddl: list[str]
    conversions: list[str]
    expired_rows: int
    notes: list[str]

    @property
    def routes(self) -> Counter[tuple[str, str]]:
        return Counter((partition.route, partition.reason) for partition in self.partitions)


@dataclass
class Preview:
    source: str
    target: str
    staging: str
    target_free_bytes: int | None
    # Whether the source can only guess its rows.
    is_estimate: bool = False
    tables: list[TablePreview] = field(default_factory=list)
    objects: list[ObjectPreview] = field(default_factory=list)
    not_migrated: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


def preview(
    migration: Migration, catalogue: Catalogue, scope: Scope, state_store: StateStore
) -> Preview:
    found = survey(migration, catalogue, scope.tables)
    scope.narrow(found, state_store)
    check_plans(migration, found, found.targets)
    if mistakes := [error for error in found.problems.values() if isinstance(error, UsageError)]:
        raise mistakes[0]
    records = state_store.records(list(found.partitions))
    source, target = migration.source_facts, migration.target_facts
    result = Preview(
        source=described_server(migration.settings.source.type, source),
        target=described_server(migration.settings.target.type, target),
        staging=migration.bucket.location.url(),
        target_free_bytes=migration.target.free_bytes(),
        is_estimate=migration.settings.source.type == "mysql",
        not_migrated={str(n): why for n, why in catalogue.skipped.items() if n in scope.tables},
        problems={str(name): str(error) for name, error in found.problems.items()},
    )
    result.problems |= {
        str(m.table): m.message for m in scope.missing(found) if isinstance(m, Failed)
    }
    objects = preview_objects(migration, catalogue, scope, state_store, found)
    result.objects = objects.objects
    result.not_migrated |= objects.not_migrated
    result.problems |= objects.problems
    sealed = Seals(migration).on_sources(scope.tables)
    arriving: list[tuple[TablePlan, Partition]] = []
    for state in found.targets:
        notes = [notice.message for notice in leftovers(state, records)]
        notes += [w.message for w in objects.warnings if w.table in state.partitions]
        for plan in state.plans:
            if plan.name in scope.tables and plan.name not in found.problems:
                chosen = scope.choose(plan.name, state.partitions[plan.name].values())
                seal = sealed.get(plan.name)
                due = set() if seal else {p.id for p in state.stale(plan, records)}
                arriving += [(plan, p) for p in chosen if p.id in due and not state.watched(p.id)]
                is_unknown = (
                    migration.settings.imports
                    and state.shard_partitions
                    and not any(r.partition for r in records[plan.name].values())
                )
                own_notes = [*notes, _has_rows(plan)] if is_unknown else notes
                own_notes = [*own_notes, *upgrade_notes(state, plan, records)]
                own_notes = [f"It is {seal.reason}."] if seal else own_notes
                result.tables.append(_table(migration, plan, chosen, due, own_notes))
    try:
        check_disk(migration, arriving)
    except MigrationError as error:
        result.problems["target"] = str(error)
    return result


def described_server(kind: str, facts: ServerFacts) -> str:
    # MySQL's first name is its identity, and its last is the address that the user gave.
    place = facts.names[-1 if kind == "mysql" else 0].removeprefix(f"{kind}/")
    what = "files" if kind in ("staged", "none") else kind
    return f"{what} {facts.release} at {place}" if facts.version else f"{what} at {place}"


def _has_rows(plan: TablePlan) -> str:
    return (
        "The target has rows already. "
        + {
            Mode.MIRROR: "A partition with rows that this migration did not write will stop.",
            Mode.OVERWRITE: "Those in the partitions that the source feeds will be replaced.",
            Mode.APPEND: "The source's rows will be added beside them.",
        }[plan.mode]
    )


def _table(
    migration: Migration, plan: TablePlan, chosen: list[Partition], due: set[str], notes: list[str]
) -> TablePreview:
    ids = [partition.id for partition in chosen]
    shown = [p for p in chosen if p.id in due and migration.settings.dry_run]
    statements = [f"{sql};" for p in shown for sql in migration.source.statements(plan, p)]
    if (plan.shared or not plan.aligned) and plan.mode is not Mode.APPEND:
        notes = [*notes, "Source partitions that feed one target partition are published together."]
    differences = map(str, plan.definition_differences)
    return TablePreview(
        table=str(plan.name),
        target=str(plan.target.name),
        mode=plan.mode if migration.settings.imports else "",
        exists=bool(plan.target.uuid),
        rows=sum(partition.rows for partition in chosen),
        bytes=sum(partition.bytes for partition in chosen),
        partitions=[
            PartitionPreview(p.key, p.rows, p.bytes, *choose_route(plan, p), p.id in due)
            for p in chosen
        ],
        ddl=[redact(statement) for statement in plan.statements],
        conversions=conversions_of(plan),
        expired_rows=migration.source.expired_rows(plan, ids, int(time.time()))
        if plan.has_ttl and not plan.transforms
        else 0,
        notes=[*plan.notes, *differences, *describe(plan), *notes, *statements],
    )


def conversions_of(plan: TablePlan) -> list[str]:
    found = []
    staged_types = FileLayout(plan.row_route, plan.fields, plan.conversions).wire_types
    for copied, staged in zip(plan.columns, staged_types, strict=True):
        source, target = (
            plan.source.column(copied.source_name),
            plan.target.column(copied.target_name),
        )
        if source and target:
            kind, held = source.native_type or source.type, target.declared_type or target.type
            found += [f"{source.name}: {kind} becomes {held}"] if kind != held else []
        if staged != copied.type and not (plan.shape and plan.shape.is_plain):
            found.append(f"{copied.source_name}: {copied.type} is staged as {staged}")
    return found


@dataclass(frozen=True)
class SourceOverview:
    names: list[TableName]
    # The plan, or what is wrong beyond the source.
    plan: Preview | MigrationError


class _NothingYet:
    def records(self, tables: Collection[TableName]) -> dict[TableName, dict[str, Record]]:
        return {table: {} for table in tables}

    def exports(self, table: TableName) -> dict[str, str]:
        return {}

    def register(self, table: TableName, partitions: Iterable[Partition]) -> None:
        pass


def look_around(migration: Migration, *, strict: bool) -> SourceOverview:
    """Raises only if the source cannot be listed."""
    names = matching_names(migration.settings, migration.source, strict=strict)
    if not names:
        raise MigrationError("The source shows its user no table. Check the user's SELECT grant.")
    try:
        migration.precheck()
        catalogue = discover(migration.settings, migration.source)
        scope = Scope(frozenset(catalogue.names))
        return SourceOverview(names, preview(migration, catalogue, scope, _NothingYet()))
    except MigrationError as error:
        return SourceOverview(names, error)
