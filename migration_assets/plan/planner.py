"""Decides, for the source tables that feed one target, what the target is and how rows reach it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from migration_assets.clickhouse.definition import ttl_rules
from migration_assets.clickhouse.staged_files import FileLayout, backup_obstacle
from migration_assets.config.row_sync import Ddl
from migration_assets.config.tables import TableSettings
from migration_assets.migration import Migration
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.manifest import Field, FileShape, Route
from migration_assets.model.plan import Conversion, CopiedColumn, Design, Mode, TablePlan
from migration_assets.model.table import Column, Table, TableName
from migration_assets.model.transforms import Transforms
from migration_assets.plan import cdc as cdc_plan
from migration_assets.plan import transforms as transform_plan
from migration_assets.plan.compatibility import SchemaCompatibility
from migration_assets.plan.definition_differences import with_differences
from migration_assets.plan.definitions import DefinitionPlanner, Wanted, for_new_table
from migration_assets.plan.dependencies import with_target_names
from migration_assets.plan.projection import Projection, copied_columns
from migration_assets.plan.schema_evolution import column_changes
from migration_assets.staging.commit_records import CommitRecords
from migration_assets.targets.base import ColumnChanges

VIEW_STORAGE_SUFFIX = "__data"

_SHAPING = (
    "engine",
    "partition_by",
    "order_by",
    "primary_key",
    "ttl",
    "storage_policy",
    "shard_by",
)


def target_name(migration: Migration, source: Table) -> TableName:
    database, table = migration.settings.target_of(source.name)
    return TableName(database, table + VIEW_STORAGE_SUFFIX if source.is_view_storage else table)


class Planner:
    def __init__(self, migration: Migration) -> None:
        self._migration = migration

    def plan(self, sources: Sequence[Table], existing: Table | None) -> list[TablePlan]:
        entries = [self._entry(source) for source in sources]
        columns = [self._columns(s, e, existing) for s, e in zip(sources, entries, strict=True)]
        entries = [
            cdc_plan.with_hash(*source_partition, self._scheme)
            for source_partition in zip(entries, sources, columns, strict=True)
        ]
        source_partitions = list(zip(sources, entries, columns, strict=True))
        all_transforms = [
            transform_plan.transforms_of(self._migration, *source_partition)
            for source_partition in source_partitions
        ]
        _check_alike(sources, entries, list(map(_fields, columns, all_transforms)))
        projections = [
            self._projection(*f, s) for f, s in zip(source_partitions, all_transforms, strict=True)
        ]
        definitions = None
        if existing is None:
            design = self._new_table(sources[0], entries[0], projections[0])
        else:
            fields = _fields(columns[0], all_transforms[0])
            changes = self._column_changes(sources[0], entries[0], fields, projections[0], existing)
            wanted = list(map(self._wanted, entries, projections))
            definitions = DefinitionPlanner(self._migration, wanted, existing, changes)
            design = _altered_table(sources[0], entries[0], definitions, changes)
        plans = [
            self._plan(*source_partition, transforms, design, shared=len(sources) > 1)
            for source_partition, transforms in zip(source_partitions, all_transforms, strict=True)
        ]
        if definitions:
            plans = [with_differences(plan, definitions, n) for n, plan in enumerate(plans)]
        transform_plan.refuse_unsound(plans, entries)
        return cdc_plan.finished(self._migration, plans, entries)

    def _rules(self, source: Table) -> tuple[Conversion, ...]:
        own = (conversion.rule for conversion in self._migration.settings.conversions)
        return (*own, *self._migration.target.conversions(source))

    def _columns(
        self, source: Table, entry: TableSettings, existing: Table | None
    ) -> tuple[CopiedColumn, ...]:
        omitted = self._migration.target.omits(source, entry, existing)
        omitted |= cdc_plan.unwanted_columns(self._migration, source, entry, existing)
        copied = copied_columns(source, entry, self._rules(source))
        return tuple(column for column in copied if column.source_name not in omitted)

    def _entry(self, source: Table) -> TableSettings:
        entry = self._migration.settings.entry_for(source.name)
        if entry is None:
            raise UsageError(f"{source.name} is no longer in the configuration.")
        return entry

    def _projection(
        self,
        source: Table,
        entry: TableSettings,
        columns: Sequence[CopiedColumn],
        transforms: Transforms | None,
    ) -> Projection:
        renamed = with_target_names(self._migration.settings, source)
        added = [Column(*field) for field in _fields(columns, transforms)[len(columns) :]]
        written = transform_plan.as_written(columns, transforms)
        return Projection(renamed, entry, written, self._migration.target_facts.time_zone, added)

    def _wanted(self, entry: TableSettings, projection: Projection) -> Wanted:
        return Wanted(
            projection.definition(),
            entry,
            projection.configured_ttl(),
            projection.computed_columns(),
            is_from_files=self._migration.settings.source.type == "staged",
        )

    def _new_table(self, source: Table, entry: TableSettings, projection: Projection) -> Design:
        migration = self._migration
        table = cdc_plan.versioned(projection.table(target_name(migration, source)), entry)
        design = migration.target.design(transform_plan.sharded_by_key(table, entry), entry)
        notes = (*projection.notes, *design.notes)
        return replace(design, notes=notes, definition=for_new_table(design.table))

    def _column_changes(
        self,
        source: Table,
        entry: TableSettings,
        wanted: Sequence[Field],
        projection: Projection,
        existing: Table,
    ) -> ColumnChanges:
        migration = self._migration
        same_server = set(migration.source_facts.names) & set(migration.target_facts.names)
        if same_server and existing.stored_in == source.stored_in:
            raise UsageError(f"{source.name} is its own target. Set another target host, or `to`.")

        def written() -> dict[str, str] | None:
            if migration.settings.source.type == "staged":
                return None  # Its columns are the target's own.
            record = CommitRecords(migration.bucket, existing).written_columns()
            return dict(record.fields) if record else None

        def may_stay(column: str) -> bool:
            """Whether the file merely stopped copying a column in which the target has no value."""
            is_on_source = source.column(column) is not None
            return is_on_source and not migration.target.shard_partitions([existing])[existing.name]

        def renames() -> list[tuple[str, str]]:
            history = (
                migration.source.renamed_columns(source) if Ddl.RENAME_COLUMN in entry.ddl else []
            )
            return [(old, entry.rename.get(new, new)) for old, new in history]

        changes = column_changes(
            existing,
            wanted,
            projection.columns(),
            written,
            renames,
            may_stay,
            partial(cdc_plan.may_drop, source, entry),
        )
        cdc_plan.follow_ddl(changes, entry, existing, projection.columns(), source.comment)
        return changes

    def _plan(
        self,
        source: Table,
        entry: TableSettings,
        columns: tuple[CopiedColumn, ...],
        transforms: Transforms | None,
        design: Design,
        *,
        shared: bool,
    ) -> TablePlan:
        target = design.table
        compatibility = SchemaCompatibility(
            source, target, transform_plan.as_written(columns, transforms)
        )
        shape = self._shape(entry)
        as_stored = not shape and not entry.where and entry.mode is not Mode.APPEND
        keeps_unmerged = (
            source.engine.keeps_tombstones
            and as_stored
            and not transforms
            and compatibility.aligned
            and compatibility.merges_alike
            and compatibility.keeps_keys_together
        )
        obstacle = self._parts_obstacle(source, entry, compatibility, shared=shared)
        if entry.route is Route.PARTS and obstacle:
            raise UsageError(f"{source.name} cannot take `route: parts`: {obstacle}.")
        differences = self._migration.target.differences(source, target)
        return TablePlan(
            source=source,
            target=target,
            columns=columns,
            mode=entry.mode,
            scheme=self._scheme(),
            where=entry.where,
            query_settings=entry.query_settings,
            conversions=self._rules(source),
            aligned=compatibility.aligned and not (entry.is_whole and source.partition_by),
            shared=shared,
            keeps_unmerged=keeps_unmerged,
            forced_route=entry.route,
            row_route=self._row_route(source, entry, _fields(columns)),
            parts_obstacle=obstacle,
            shape=shape,
            transforms=transforms,
            batch=entry.batch,
            statements=design.statements,
            origins=design.origins,
            definition=design.definition,
            has_configured_ttl=bool(
                entry.ttl and target.ttl and "" not in design.definition.foreign_ttls
            ),
            notes=(*source.notes, *design.notes, *_warnings(source, target), *differences),
        )

    def _shape(self, entry: TableSettings) -> FileShape | None:
        is_plain = self._migration.settings.staging.layout == "vendor"
        if not (is_plain or entry.is_whole or entry.split_count > 1):
            return None
        return FileShape(
            is_plain=is_plain,
            route=entry.route or "",
            compression=entry.compression,
            split_count=entry.split_count,
            split_columns=entry.split_columns,
            is_whole=entry.is_whole,
            partitions=entry.partitions or () if entry.is_whole else (),
            limit=entry.limit,
        )

    def _scheme(self) -> str:
        known = self._migration.target_facts.schemes
        return next(scheme for scheme in self._migration.source_facts.schemes if scheme in known)

    def _row_route(self, source: Table, entry: TableSettings, fields: Sequence[Field]) -> Route:
        """The first route that both sides have and that carries every column exactly."""
        migration, problem = self._migration, "the two sides share no such file format"
        forced = entry.route not in (None, Route.PARTS)
        for route in migration.source_facts.routes:
            wanted = route is entry.route if forced else route is not Route.PARTS
            if route is Route.NATIVE and migration.settings.hands_over:
                continue
            if wanted and route in migration.target_facts.routes:
                try:
                    FileLayout(route, fields, self._rules(source))
                except MigrationError as error:
                    problem = str(error)
                else:
                    return route
        raise MigrationError(f"{source.name} has no exact route. {problem}")

    def _parts_obstacle(
        self,
        source: Table,
        entry: TableSettings,
        compatibility: SchemaCompatibility,
        *,
        shared: bool,
    ) -> str:
        ours, theirs = self._migration.source_facts, self._migration.target_facts
        obstacles = {
            "only ClickHouse exchanges parts": Route.PARTS not in {*ours.routes} & {*theirs.routes},
            "`where` filters the rows": entry.where,
            "write controls act on rows": entry.transforms_rows or any(entry.batch),
            "the settings shape the files": self._shape(entry),
            "`mode: append` compares rows between exports": entry.mode is Mode.APPEND,
            f"the target ({theirs.release}) is older than the source ({ours.release})": (
                theirs.version[:2] < ours.version[:2]
            ),
            "rows from several places may combine": (
                source.engine.combines_rows and (shared or source.shards > 1)
            ),
        }
        reason = next((text for text, applies in obstacles.items() if applies), "")
        return (
            reason
            or compatibility.difference_in_parts
            or backup_obstacle(self._migration.settings)
            or self._migration.source.parts_obstacle(source)
        )


def _altered_table(
    source: Table, entry: TableSettings, definitions: DefinitionPlanner, changes: ColumnChanges
) -> Design:
    design, existing = definitions.design(), definitions.existing
    if cdc_plan.with_new_keys(design, source, existing, changes).origins:
        # The rest of the definition follows once the table has been made anew.
        design = cdc_plan.with_new_keys(
            definitions.design(follows=False), source, existing, changes
        )
    if given := [key for key in _SHAPING if getattr(entry, key) is not None]:
        note = f"The table exists, so it keeps its own {', '.join(given)}."
        return replace(design, notes=(note, *design.notes))
    return design


def _fields(
    columns: Sequence[CopiedColumn], transforms: Transforms | None = None
) -> Sequence[Field]:
    """As they are exported, or as the shaping writes them."""
    copied = [Field(column.target_name, column.type) for column in columns]
    return transforms.written(copied) if transforms else copied


def _check_alike(
    sources: Sequence[Table],
    entries: Sequence[TableSettings],
    columns: Sequence[Sequence[Field]],
) -> None:
    for source, entry, copied in zip(sources, entries, columns, strict=True):
        pair = f"{sources[0].name} and {source.name} feed one table"
        if odd := set(copied) ^ set(columns[0]):
            raise MigrationError(
                f"{pair}, but differ in column {min(odd).name}. "
                "Make them alike with columns, exclude_columns or rename."
            )
        if entry.mode is not entries[0].mode:
            raise UsageError(f"{pair}, so they need the same mode.")


def _warnings(source: Table, target: Table) -> list[str]:
    notes = []
    if source.engine.merges_rows and source.engine.name != target.engine.name:
        notes.append(f"The target is {target.engine.name}: it gets the rows that FINAL shows.")
    expires = [any(rule.removes_rows for rule in ttl_rules(t.ttl)) for t in (source, target)]
    if expires == [False, True]:
        notes.append(f"The target expires rows that the source keeps: TTL {target.ttl}")
    return notes
