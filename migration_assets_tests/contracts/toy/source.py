"""The toy source. The worker's engine filters its rows, hashes them and writes the files.

The file reads {"password": …, "tables": {"db.t": {"columns": {name: type}, "rows": [{…}]}}}.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from migration_assets.clickhouse.checksum import row_hash_sql, unexpired
from migration_assets.clickhouse.row_hashes import native, portable
from migration_assets.clickhouse.sql.quoting import identifier
from migration_assets.clickhouse.staged_files import FileLayout
from migration_assets.config.patterns import Pattern
from migration_assets.config.settings import MigrationSettings
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.checksum import Checksum
from migration_assets.model.errors import (
    AccessError,
    UsageError,
    explained,
)
from migration_assets.model.hashing import short_hash
from migration_assets.model.manifest import Route, Snapshot
from migration_assets.model.partition import Partition
from migration_assets.model.plan import ServerFacts, TablePlan
from migration_assets.model.table import Column, Table, TableName
from migration_assets.model.table import Engine as TableEngine
from migration_assets.sources.base import ExportOrder, Source
from migration_assets.sources.engine import Engine, Spool
from migration_assets.staging.bucket import Bucket
from migration_assets_tests.contracts.toy.settings import ToySettings, ToyTableOptions


class ToySource(Source):
    """Tables in a JSON file, with a partition for each month. It has no optional capability."""

    def __init__(self, own: ToySettings, settings: MigrationSettings, bucket: Bucket) -> None:
        self._own, self._settings = own, settings
        self._engine = Engine(bucket, settings.staging.file_size)

    def facts(self) -> ServerFacts:
        routes = (Route.NATIVE, Route.PARQUET, Route.JSON)
        names = (f"toy/{self._own.name}",)
        return ServerFacts((), "UTC", names, (native.SCHEME, portable.SCHEME), routes)

    def precheck(self, probe_prefix: str) -> list[str]:
        return []  # Only the worker writes files.

    def list_tables(self, patterns: Sequence[Pattern]) -> list[TableName]:
        return list(self._tables())

    def describe(self, names: Collection[TableName]) -> Catalogue:
        catalogue = Catalogue()
        for name, table in self._tables().items():
            if name in names:
                catalogue.tables[name] = Table(
                    name,
                    tuple(Column(*pair) for pair in table["columns"].items()),
                    TableEngine("MergeTree"),
                    stored_in=name,
                    partition_by=f"toYYYYMM({identifier(self._month_column(name))})",
                )
        return catalogue

    def partitions(self, tables: Collection[Table]) -> dict[TableName, dict[str, Partition]]:
        # A file keeps no versions, so the rows themselves are hashed. A database reads metadata.
        return {
            table.name: {
                month: Partition(month, month, len(rows), len(str(rows)), short_hash(rows))
                for month, rows in self._months(table.name).items()
            }
            for table in tables
        }

    def check(self, plan: TablePlan) -> None:
        lead = f"{plan.name} cannot be read as configured."
        with self._spool(plan, []) as spool, explained(lead, UsageError):
            self._checksum(spool, plan, None)

    def checksums(
        self, plan: TablePlan, ids: Collection[str], *, instant: int | None = None
    ) -> dict[str, Checksum]:
        months, found = self._months(plan.name), {}
        for month in months.keys() & ids:
            with self._spool(plan, months[month]) as spool:
                found[month] = self._checksum(spool, plan, instant)
        return {month: checksum for month, checksum in found.items() if checksum.rows}

    def export(
        self, plan: TablePlan, orders: Sequence[ExportOrder], *, cautious: bool
    ) -> dict[str, Snapshot]:
        months, snapshots = self._months(plan.name), {}
        expressions = [column.expression for column in plan.columns]
        for order in (order for order in orders if order.partition.id in months):
            with self._spool(plan, months[order.partition.id]) as spool:
                layout = FileLayout(order.route, plan.fields, plan.conversions)
                spool.write(f"{order.prefix}rows", layout, expressions, plan.where or "1")
                found = self._checksum(spool, plan, None)
            snapshots[order.partition.id] = Snapshot(route=order.route, stored=found, final=found)
        return snapshots

    def cancel(self) -> None:
        self._engine.cancel()

    def _tables(self) -> dict[TableName, Any]:
        content = json.loads((self._own.folder / f"{self._own.name}.json").read_text())
        if content["password"] != self._own.password.get_secret_value():
            raise AccessError("The toy source refused the login. Check source.password.")
        return {TableName(*name.split(".")): table for name, table in content["tables"].items()}

    def _month_column(self, name: TableName) -> str:
        return ToyTableOptions.of(self._settings.entry_or_default(name)).month_column

    def _months(self, name: TableName) -> dict[str, list[Any]]:
        """Returns the table's rows by the id that ClickHouse gives their partition."""
        months, column = defaultdict(list), self._month_column(name)
        for row in self._tables()[name]["rows"]:
            months[row[column][:7].replace("-", "")].append(row)
        return dict(months)

    @contextmanager
    def _spool(self, plan: TablePlan, rows: list[Any]) -> Iterator[Spool]:
        """Yields the rows as a table in the worker's engine."""
        structure = ", ".join(f"{identifier(c.name)} {c.type}" for c in plan.source.columns)
        with self._engine.spool(structure) as spool:
            # One chunk is always taken whole. To stream many, loop over `spool.fills`.
            spool.fill(iter([json.dumps(rows).encode()]), "JSONEachRow")
            yield spool

    def _checksum(self, spool: Spool, plan: TablePlan, instant: int | None) -> Checksum:
        pairs = zip(plan.fields, plan.columns, strict=True)
        values = {field.name: (c.expression, field.type, field.type) for field, c in pairs}
        kept = unexpired(plan, values, instant)
        where = " AND ".join([f"({plan.where or 1})", *kept.conditions])
        row_hash = row_hash_sql(plan.scheme, kept.values)
        [row] = spool.rows(f"SELECT count(), sum({row_hash}) FROM {spool.table} WHERE {where}")
        return Checksum(*row)
