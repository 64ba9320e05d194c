"""Sorts what a source holds into tables with rows, bare definitions, and the rest."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from migration_assets.clickhouse.definition import distributed_arguments, parse_engine
from migration_assets.clickhouse.object_text import read_functions
from migration_assets.clickhouse.system_tables import Entry, read_entries
from migration_assets.clickhouse.topology import Shard, Topology, on_each
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.table import Table, TableName
from migration_assets.sources.clickhouse.holders import Copies, HolderFinder
from migration_assets.sources.clickhouse.objects import as_object, hidden_table_of


class Describer:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._catalogue = Catalogue()
        # The shards that hold each table's rows, each row once.
        self.holders: dict[TableName, list[Shard]] = {}

    def describe(self, names: Collection[TableName]) -> Catalogue:
        copies = _read(self._topology.listed, names)
        self._finder = HolderFinder(copies)
        for name in sorted(copies):
            try:
                self._sort(name, copies[name])
            except TransientError:
                raise
            except MigrationError as error:
                self._catalogue.problems[name] = str(error)
        self._skip_second_ways_in()
        if self._catalogue.objects:
            self._catalogue.functions = self._topology.entry.ask(read_functions)
        return self._catalogue

    def _sort(self, name: TableName, copies: Copies) -> None:
        entry = copies[0][1]
        if entry.holds_rows:
            self._add(name, copies)
        elif entry.engine == "Distributed":
            self._add_distributed(entry)
        elif isinstance(found := as_object(entry), str):
            self._catalogue.skipped[name] = found
        else:
            self._catalogue.objects[name] = found
            if hidden := hidden_table_of(entry):
                self._add_view_storage(name, hidden, [shard for shard, _ in copies])

    def _add_distributed(self, entry: Entry) -> None:
        cluster, local, shard_by = distributed_arguments(parse_engine(entry.engine_full))
        shards = self._topology.shards(cluster)
        copies = _read(shards, [local]).get(local, [])
        if len(copies) < len(shards):
            raise MigrationError(f"Its table {local} is missing on a shard of {cluster}.")
        if not copies[0][1].holds_rows:
            self._catalogue.skipped[entry.name] = f"it reads {local}, which stores no rows"
            return
        self._add(entry.name, copies)
        table = self._catalogue.tables[entry.name]
        self._catalogue.tables[entry.name] = replace(table, cluster=cluster, shard_by=shard_by)

    def _add_view_storage(self, name: TableName, hidden: TableName, shards: list[Shard]) -> None:
        copies = _read(shards, [hidden]).get(hidden, [])
        if len(copies) < len(shards):
            raise MigrationError(
                f"The view's hidden table {hidden.table} cannot be read on every shard. "
                "Grant SELECT on it, or exclude the view and migrate a Distributed table over it."
            )
        if copies[0][1].holds_rows:
            self._add(name, copies)
            self._catalogue.tables[name] = replace(
                self._catalogue.tables[name], is_view_storage=True
            )

    def _add(self, name: TableName, copies: Copies) -> None:
        tables = [entry.as_table() for _, entry in copies]
        for (shard, _), table in zip(copies, tables, strict=True):
            if _shape(table) != _shape(tables[0]):
                raise MigrationError(
                    f"Its columns, engine or keys differ between the {copies[0][0].node} and the "
                    f"{shard.node}. Make them alike, or migrate each as a source of its own."
                )
        self.holders[name] = shards = self._finder.shards_of(copies)
        if (current := shards[0].node) is not copies[0][0].node:
            # A replica that lags may also lack the latest ALTER.
            first = copies[0][1]
            tables[0] = read_entries(current, [first.name]).get(first.name, first).as_table()
        uuid = ",".join(sorted({entry.uuid for _, entry in copies}))
        self._catalogue.tables[name] = replace(tables[0], name=name, shards=len(shards), uuid=uuid)

    def _skip_second_ways_in(self) -> None:
        """A Distributed table and the table under it would deliver the same rows twice."""
        tables = self._catalogue.tables
        first: dict[TableName, Table] = {}
        for table in sorted(tables.values(), key=lambda table: -table.shards - bool(table.cluster)):
            chosen = first.setdefault(table.stored_in, table)
            if chosen is not table and table.cluster in ("", chosen.cluster):
                del tables[table.name]
                self._catalogue.skipped[table.name] = f"its rows move as {chosen.name}"


def _read(shards: Sequence[Shard], names: Collection[TableName]) -> dict[TableName, Copies]:
    listings = on_each(shards, lambda _, shard: shard.ask(lambda node: read_entries(node, names)))
    copies: dict[TableName, Copies] = {}
    for shard, entries in zip(shards, listings, strict=True):
        for name, entry in entries.items():
            copies.setdefault(name, []).append((shard, entry))
    return copies


def _shape(table: Table) -> object:
    columns = {(column.name, column.type) for column in table.stored_columns}
    return columns, str(table.engine), table.partition_by, table.order_by
