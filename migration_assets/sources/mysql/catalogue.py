"""MySQL's tables in ClickHouse's terms."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from migration_assets.clickhouse.definition import shard_key
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.sql_text import columns_in
from migration_assets.config.settings import MigrationSettings
from migration_assets.config.tables import TableSettings
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import CancelledError, MigrationError, TransientError, UsageError
from migration_assets.model.hashing import short_hash
from migration_assets.model.table import Engine, Table, TableName
from migration_assets.sources.mysql.cascades import Cascade, Cascades
from migration_assets.sources.mysql.choice import Choice, as_configured, choose, refuse_too_many
from migration_assets.sources.mysql.columns import DatePolicy, MySqlColumn
from migration_assets.sources.mysql.connection import UTC_ZONE, Server
from migration_assets.sources.mysql.defaults import with_defaults
from migration_assets.sources.mysql.determinism import is_stable, is_stable_column
from migration_assets.sources.mysql.listing import is_indexed, list_partitions
from migration_assets.sources.mysql.partitioning import Partitioning, Whole
from migration_assets.sources.mysql.rows.values import can_locate
from migration_assets.sources.mysql.schema import MySqlTable, read_tables
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.keys import folder

_TABLE_KINDS = ("BASE TABLE", "SYSTEM VERSIONED")


@dataclass(frozen=True)
class Layout:
    """All that the source knows of a table."""

    table: MySqlTable
    entry: TableSettings
    partitioning: Partitioning
    cascades: tuple[Cascade, ...]

    @property
    def name(self) -> TableName:
        return self.table.name

    @property
    def is_indexed(self) -> bool:
        return is_indexed(self.table, self.partitioning)

    @cached_property
    def copied(self) -> tuple[MySqlColumn, ...]:
        return tuple(column for column in self.table.columns if self.entry.copies(column.name))

    @cached_property
    def row_key(self) -> tuple[MySqlColumn, ...]:
        """Empty unless the table is under `sync: rows`, and has a key that is copied."""
        key = tuple(
            column for name in self.table.key for column in self.copied if column.name == name
        )
        return key if self.entry.syncs_rows and len(key) == len(self.table.key) else ()

    @cached_property
    def locator(self) -> tuple[MySqlColumn, ...]:
        """As much of the key as the log can give. A part of it only finds more rows."""
        # A TTL may remove a row's newest version before a merge has removed the older ones.
        return () if self.expires_rows else tuple(takewhile(can_locate, self.row_key))

    @property
    def expires_rows(self) -> bool:
        return (self.entry.ttl or "none").lower() != "none"

    @cached_property
    def unstable_part(self) -> str:
        """Names what may give other rows or values though the table has not changed, if any."""
        if not is_stable(self.table, self.entry.where):
            return "`where`"
        names = (c.name for c in self.copied if not is_stable_column(self.table, c))
        return next((f"virtual column {name}" for name in names), "")

    @property
    def described(self) -> Table:
        table = self.table
        columns = [column for column in table.columns if column.is_known]
        copied = {column.name for column in columns if self.entry.copies(column.name)}
        key = [c for name in table.key if copied >= set(table.key) and (c := table.column(name))]
        names = ", ".join(identifier(column.name) for column in key)
        sorted_by = {column.name for column in key}
        if self.entry.order_by is not None:
            renamed = {self.entry.rename.get(name, name): name for name in copied}
            sorted_by = {renamed[name] for name in columns_in(self.entry.order_by, renamed)}
        has_nulls = any(column.may_be_null for column in columns if column.name in sorted_by)
        return Table(
            name=table.name,
            columns=tuple(column.described for column in columns),
            engine=Engine("MergeTree"),
            stored_in=table.name,
            partition_by=self.partitioning.key(),
            order_by=f"({names})" if len(key) > 1 else names,
            settings={"allow_nullable_key": "1"} if has_nulls else {},
            comment=table.comment,
            shard_by=shard_key([column.described for column in key]),
            has_chosen_partitions=True,
            syncs_rows=self.entry.syncs_rows,
            row_key=tuple(column.name for column in self.row_key),
            skipped_changes=self.entry.skipped_changes,
        )


class Describer:
    def __init__(self, server: Server, settings: MigrationSettings, bucket: Bucket) -> None:
        self._server, self._settings, self._bucket = server, settings, bucket
        self.layouts: dict[TableName, Layout] = {}

    def describe(self, names: Collection[TableName]) -> Catalogue:
        catalogue, tables = Catalogue(), read_tables(self._server, names)
        cascades = Cascades(self._server, tables)
        for name, table in sorted(tables.items()):
            entry = self._settings.entry_for(name)
            if entry is None:
                continue
            if table.kind not in _TABLE_KINDS:
                catalogue.skipped[name] = f"a {table.kind.lower()}; only tables are copied"
                continue
            try:
                table = self._as_read(table, entry)  # noqa: PLW2901
                layout = Layout(table, entry, self._partitioning(table, entry), cascades.into(name))
            except (UsageError, TransientError, CancelledError):
                raise
            except MigrationError as error:
                catalogue.problems[name] = str(error)
            else:
                self.layouts[name], catalogue.tables[name] = layout, layout.described
        return catalogue

    def _as_read(self, table: MySqlTable, entry: TableSettings) -> MySqlTable:
        """The server computes filters and virtual columns in the session's time zone."""
        table = with_defaults(self._server, _with_options(table, entry))
        computes = entry.where or any(column.is_virtual for column in table.columns)
        if not computes or self._server.time_zone == UTC_ZONE:
            return table
        columns = (replace(c, is_local=c.data_type == "timestamp") for c in table.columns)
        return replace(table, columns=tuple(columns), time_zone=self._server.time_zone)

    def _partitioning(self, table: MySqlTable, entry: TableSettings) -> Partitioning:
        given, key = as_configured(table, entry), folder("sources", "mysql", *table.name)
        if given and given.column and not entry.copies(given.column.name):
            raise UsageError(f"`partition_by`: {given.column.name} of {table.name} is not copied.")
        if given and given.column:
            # Judged once: a table that grows past the limit has been loaded, and must stay fresh.
            key += f"accepted-{short_hash(given.key())}.json"
            if self._bucket.get(key) is None:
                rows = list_partitions(self._server, table, given)
                refuse_too_many(table, len(rows), max(table.rows, sum(rows.values())))
                self._bucket.write(key, Choice(column=given.column.name))
        return given or self._automatic(table, entry, key + "partitioning.json")

    def _automatic(self, table: MySqlTable, entry: TableSettings, key: str) -> Partitioning:
        stored = self._bucket.read(key, Choice)
        kept = stored and stored.applied_to(table)
        if kept and (kept.column is None or entry.copies(kept.column.name)):
            return kept
        copied = [column for column in table.columns if entry.copies(column.name)]
        choice = choose(self._server, table, copied)
        self._bucket.write(key, choice)
        return choice.applied_to(table) or Whole()


def _with_options(table: MySqlTable, entry: TableSettings) -> MySqlTable:
    for name in entry.raw_columns if entry.pattern.exact_name else ():
        if not table.column(name):
            raise UsageError(f"{table.name} has no column {name}.")
    for column in table.columns:
        if not column.is_known and entry.copies(column.name):
            raise MigrationError(
                f"Column {column.name} is {column.declared}, a type that this release does not "
                "know. Leave it out with `exclude_columns`."
            )
    dates = DatePolicy(entry.zero_dates, entry.out_of_range_dates)
    raw = {name.lower() for name in entry.raw_columns}
    columns = (replace(c, dates=dates, is_raw=c.name.lower() in raw) for c in table.columns)
    return replace(table, columns=tuple(columns))
