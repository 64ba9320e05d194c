"""The stored list of tables that definitions are built from, so that they load with no source."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError
from migration_assets.model.hashing import short_hash
from migration_assets.model.table import TableName
from migration_assets.orchestration.project import Project
from migration_assets.transfer.discovery import discover
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.planner import target_name


@dataclass(frozen=True)
class ColumnEntry:
    name: str
    type: str
    comment: str
    target_name: str


@dataclass(frozen=True)
class TableEntry:
    name: TableName
    target: TableName
    engine: str
    partition_by: str
    comment: str
    columns: tuple[ColumnEntry, ...]


@dataclass(frozen=True, kw_only=True)
class CatalogueSnapshot:
    format: Literal[1] = 1
    # Of the settings that decided what is listed.
    selection: str = ""
    tables: tuple[TableEntry, ...] = ()
    # Views and the like, and tables that cannot move.
    others: tuple[TableName, ...] = ()

    @property
    def names(self) -> list[TableName]:
        return [*(table.name for table in self.tables), *self.others]


_ADAPTER = TypeAdapter(CatalogueSnapshot)


def read_snapshot(project: Project) -> CatalogueSnapshot:
    """It can always be made again, so one that is lost or damaged counts as empty."""
    try:
        return _ADAPTER.validate_json(project.snapshot_file.read_bytes())
    except (OSError, ValidationError):
        return CatalogueSnapshot()


def current_snapshot(project: Project) -> CatalogueSnapshot:
    """Asks the source only if the configuration has changed, and does without it if it is down."""
    if read_snapshot(project).selection != _selection(project):
        with suppress(MigrationError):
            rediscover(project, Migration(project.settings), strict=False)
    return read_snapshot(project)


def rediscover(project: Project, migration: Migration, *, strict: bool) -> Catalogue:
    catalogue = discover(project.settings, migration.source, strict=strict)
    tables = []
    for table in catalogue.tables.values():
        if entry := project.settings.entry_for(table.name):
            columns = tuple(
                ColumnEntry(c.name, c.type, c.comment, entry.rename.get(c.name, c.name))
                for c in table.stored_columns
                if entry.copies(c.name)
            )
            target = target_name(migration, table)
            tables.append(
                TableEntry(
                    table.name,
                    target,
                    str(table.engine),
                    table.partition_by,
                    table.comment,
                    columns,
                )
            )
    others = sorted({*catalogue.objects, *catalogue.problems} - catalogue.tables.keys())
    snapshot = CatalogueSnapshot(
        selection=_selection(project), tables=tuple(tables), others=tuple(others)
    )
    if snapshot != read_snapshot(project):
        project.make_home()
        draft = project.snapshot_file.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        draft.write_bytes(_ADAPTER.dump_json(snapshot))
        draft.replace(project.snapshot_file)
    return catalogue


def describe_known(
    project: Project, migration: Migration, tables: frozenset[TableName]
) -> Catalogue:
    """These tables and those that share their targets, without listing the source again."""
    known = read_snapshot(project)
    if known.selection != _selection(project) or not tables <= set(known.names):
        return rediscover(project, migration, strict=False)
    target_of = project.settings.target_of
    targets = {target_of(table) for table in tables}
    return migration.source.describe([name for name in known.names if target_of(name) in targets])


def _selection(project: Project) -> str:
    return short_hash(project.settings.model_dump_json(include={"tables", "exclude", "source"}))
