"""The source interface, over one MySQL or MariaDB server."""

import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from migration_assets.clickhouse import quoting as clickhouse
from migration_assets.clickhouse.digests import mysql, mysql_quick
from migration_assets.config.mysql import MySqlSettings
from migration_assets.config.patterns import Pattern
from migration_assets.config.settings import MigrationSettings
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.checksum import EMPTY, Checksum
from migration_assets.model.cutover import Finding
from migration_assets.model.errors import AccessError, MigrationError, TransientError, UsageError
from migration_assets.model.manifest import Route, Snapshot
from migration_assets.model.partition import Partition
from migration_assets.model.plan import ServerFacts, TablePlan
from migration_assets.model.table import Table, TableName
from migration_assets.sources.base import ChangeLog, ExportOrder, Source
from migration_assets.sources.engine import Engine
from migration_assets.sources.mysql.catalogue import Describer, Layout
from migration_assets.sources.mysql.connection import Server
from migration_assets.sources.mysql.expiry import unexpired_checksums
from migration_assets.sources.mysql.export import ConversionError, Export
from migration_assets.sources.mysql.index import TableIndex
from migration_assets.sources.mysql.listing import NO_LIMIT, list_partitions
from migration_assets.sources.mysql.log_access import LogAccess, advice, check_access
from migration_assets.sources.mysql.partitioning import Partitioning
from migration_assets.sources.mysql.polling import checksum_text, polled_columns
from migration_assets.sources.mysql.prepared import check_prepared
from migration_assets.sources.mysql.quoting import literals
from migration_assets.sources.mysql.reading import Reading
from migration_assets.sources.mysql.replication import check_replication, seconds_behind
from migration_assets.sources.mysql.rows.eligibility import row_notes, unfitness
from migration_assets.sources.mysql.tails import export_increment, watermark_of
from migration_assets.sources.mysql.tracking import Tracker
from migration_assets.sources.mysql.writes import write_notes
from migration_assets.staging.bucket import Bucket

_DIGESTS = (mysql_quick.SCHEME, mysql.SCHEME)
_ROUTES = (Route.NATIVE, Route.PARQUET, Route.JSON)
_SYSTEM_DATABASES = ("mysql", "information_schema", "performance_schema", "sys")
_OLDEST_MYSQL, _OLDEST_MARIADB = (5, 7), (10, 6)
_POLLING = (
    "To find changes, each command and each poll of the sensor has MySQL compute the table's "
    "checksum. Give refresh.every a value that the server can bear."
)


class MySqlSource(Source):
    def __init__(self, own: MySqlSettings, settings: MigrationSettings, bucket: Bucket) -> None:
        self._server, self._settings, self._bucket = Server(own), settings, bucket
        # Two, so that changed rows never wait for the export of a whole partition.
        self._engine, self._engine_for_changes = (
            Engine(bucket, settings.staging.file_size, own.limits.concurrency) for _ in range(2)
        )
        self._layouts: dict[TableName, Layout] = {}
        self._states: dict[TableName, TableIndex] = {}
        # Kept here too, because another process may overwrite the stored index with an older one.
        self._listed: dict[TableName, tuple[Partitioning, dict[str, int]]] = {}
        self._looking = threading.Lock()

    def facts(self) -> ServerFacts:
        # After a fail-over, the address leads to another server with the same tables.
        server = self._server
        known_as = (
            server.identity,
            server.settings.address,
            f"{server.identity}/{server.read_installation()}",
        )
        names = tuple(f"mysql/{name}" for name in known_as)
        return ServerFacts(server.version, "UTC", names, _DIGESTS, _ROUTES)

    def precheck(self, probe_prefix: str) -> list[str]:
        server = self._server
        if server.version < (_OLDEST_MARIADB if server.is_mariadb else _OLDEST_MYSQL):
            raise MigrationError(
                f"The {server} runs {server.variables['version']}; MySQL 5.7, MariaDB 10.6 or "
                "later is needed."
            )
        return []

    def list_tables(self, patterns: Sequence[Pattern]) -> list[TableName]:
        databases = [
            database
            for (database,) in self._server.rows("SHOW DATABASES")
            for part in {pattern.database for pattern in patterns}
            if part.matches(database) and not (part.is_wild and database in _SYSTEM_DATABASES)
        ]
        rows = self._server.rows(
            "SELECT table_schema, table_name FROM information_schema.tables "
            f"WHERE table_schema IN {literals(databases)}"
        )
        return sorted(TableName(*row) for row in rows)

    def describe(self, names: Collection[TableName]) -> Catalogue:
        describer = Describer(self._server, self._settings, self._bucket)
        catalogue = describer.describe(names)
        self._layouts |= describer.layouts
        for name, layout in describer.layouts.items():
            catalogue.tables[name] = replace(catalogue.tables[name], notes=self._notes(layout))
            obstacle = self._log_access.obstacle_for(layout)
            if problem := unfitness(layout, obstacle, is_filtered=self._log_access.is_filtered):
                catalogue.problems[name] = problem
                del catalogue.tables[name]
        return catalogue

    def partitions(self, tables: Collection[Table]) -> dict[TableName, dict[str, Partition]]:
        layouts = [self._layouts[table.name] for table in tables]
        listed = {
            name: rows
            for name, (cut, rows) in self._listed.items()
            if cut == self._layouts[name].partitioning
        }
        with self._looking:
            states = self._tracker().look(layouts, listed)
        self._states |= {t.name: state for t, state in zip(layouts, states, strict=True)}
        return {
            layout.name: _partitions(layout, self._states[layout.name], self._log_access)
            for layout in layouts
        }

    def find_unlogged_partitions(self, tables: Collection[Table]) -> None:
        for layout in (self._layouts[table.name] for table in tables):
            # Rows that a skipped insert or update put in a partition are meant to stay away.
            is_copy = {"insert", "update"}.isdisjoint(layout.entry.skipped_changes)
            if is_copy and not self._log_access.obstacle_for(layout):
                rows = list_partitions(self._server, layout.table, layout.partitioning, NO_LIMIT)
                self._listed[layout.name] = layout.partitioning, rows
        self.partitions(tables)

    def preflight(self, catalogue: Catalogue, names: Collection[TableName]) -> list[Finding]:
        tables = [catalogue.tables[name] for name in names if name in catalogue.tables]
        self.partitions([table for table in tables if table.name not in self._states])
        prepared = {table.name: self._states[table.name].prepared for table in tables}
        return [*check_replication(self._server, prepared), *check_prepared(self._server, prepared)]

    def replica_lag(self, tables: Collection[Table]) -> dict[TableName, int]:
        seconds = seconds_behind(self._server)
        return {table.name: seconds for table in tables if seconds}

    def check(self, plan: TablePlan) -> None:
        reading = self._reading(plan)
        if plan.query_settings:
            raise UsageError(f"{plan.name}: query_settings are for a ClickHouse source.")
        for column in plan.columns:
            if column.expression != clickhouse.identifier(column.source_name):
                raise UsageError(
                    f"{plan.name}: MySQL cannot check a value that `conversions` has changed. "
                    f"Give the rule for {column.source_name} a `decode`, or remove it."
                )
        try:
            self._server.rows(reading.trial_sql)
        except (AccessError, TransientError):
            raise
        except MigrationError as error:
            kind = UsageError if plan.where else MigrationError
            raise kind(f"{plan.name} cannot be read as configured. {error}") from None

    def checksums(
        self, plan: TablePlan, ids: Collection[str], *, instant: int | None = None
    ) -> dict[str, Checksum]:
        if not ids:
            return {}
        reading = self._reading(plan)
        with self._server.session(reading.layout.table.time_zone) as session:
            found = unexpired_checksums(session, reading, self._engine, ids, instant)
        if instant is None:
            self._outdate_changed(reading, {key: found.get(key, EMPTY) for key in ids})
        return found

    def export(
        self, plan: TablePlan, orders: Sequence[ExportOrder], *, cautious: bool
    ) -> dict[str, Snapshot | MigrationError]:
        reading = self._reading(plan)
        results: dict[str, Snapshot | MigrationError] = {}
        try:
            with self._server.session(reading.layout.table.time_zone) as session:
                # Proving a tail takes a count, which without an index is a scan.
                for order in orders if reading.layout.is_indexed or len(orders) == 1 else ():
                    if tail := export_increment(session, reading, self._engine, order):
                        results[order.partition.id] = tail
                if whole := {o.partition.id: o for o in orders if o.partition.id not in results}:
                    export = Export(reading, self._engine, list(whole.values()))
                    for key, snapshot in export.run(session).items():
                        mark = watermark_of(whole[key], export.last_keys.get(key))
                        results[key] = replace(snapshot, watermark=mark)
        except ConversionError as error:
            return {order.partition.id: results.get(order.partition.id, error) for order in orders}
        read = {key: own.checksum for key, own in results.items() if isinstance(own, Snapshot)}
        self._outdate_changed(reading, read)
        return results

    def _outdate_changed(self, reading: Reading, read: Mapping[str, Checksum]) -> None:
        """Rows that changed after a poll may change back, and must then not pass for loaded."""
        layout, state = reading.layout, self._states.get(reading.plan.name)
        if not (state and self._is_polled(layout) and reading.columns == polled_columns(layout)):
            return
        polled = {key: entry.checksum for key, entry in state.partitions.items()}
        if changed := [key for key, own in read.items() if polled.get(key) != checksum_text(own)]:
            with self._looking:
                self._tracker().outdate(layout.name, changed)

    def _is_polled(self, layout: Layout) -> bool:
        return bool(self._log_access.obstacle_for(layout) or layout.unstable_part)

    def change_log(self) -> ChangeLog:
        return self._change_log

    @cached_property
    def _change_log(self) -> ChangeLog:
        from migration_assets.sources.mysql.rows.change_log import MySqlChangeLog

        return MySqlChangeLog(
            self._server, self._engine_for_changes, self._states, self._reading, self._tracker
        )

    def _tracker(self) -> Tracker:
        return Tracker(self._server, self._log_access, self._bucket)

    def reads_together(self, plan: TablePlan) -> bool:
        return not self._layouts[plan.name].is_indexed

    def renamed_columns(self, table: Table) -> list[tuple[str, str]]:
        state = self._states.get(table.name)
        return state.renamed_columns if state else []

    def position(self, table: TableName) -> str:
        return str(self._states[table].position or "")

    def cancel(self) -> None:
        self._engine.cancel()
        self._engine_for_changes.cancel()
        self._server.cancel()

    @cached_property
    def _log_access(self) -> LogAccess:
        return check_access(self._server, self._bucket.location.url() * self._settings.syncs_rows)

    def _reading(self, plan: TablePlan) -> Reading:
        return Reading(plan, self._layouts[plan.name])

    def _notes(self, layout: Layout) -> tuple[str, ...]:
        notes, column = row_notes(layout), layout.partitioning.column
        if obstacle := self._log_access.obstacle_for(layout):
            notes += [f"The binlog cannot show changes: {obstacle}", _POLLING]
        elif part := layout.unstable_part:
            notes += [f"Its {part} may depend on more than the row, such as the time.", _POLLING]
        else:
            notes += advice(self._server)
            if self._log_access.is_filtered:
                notes.append(
                    "binlog-do-db or binlog-ignore-db can keep a TRUNCATE or RENAME of any table "
                    "out of the binlog, so every `run` compares checksums, and the sensor does "
                    "from time to time. Remove the filter."
                )
        if column and not layout.is_indexed and not layout.locator:
            notes.append(
                f"No index finds a partition by {column.name}, so a refresh scans the table."
            )
        if parents := sorted({str(cascade.parent) for cascade in layout.cascades}):
            notes.append(
                f"Foreign keys cascade from {', '.join(parents)}: a delete or a change of key "
                "there makes us compare this whole table."
            )
        return (*notes, *write_notes(layout))


def _partitions(layout: Layout, state: TableIndex, access: LogAccess) -> dict[str, Partition]:
    waiting = defaultdict(list)
    for batch in state.batches:
        for key in batch.keys:
            waiting[key].append(batch.oldest_change)
    row_bytes = layout.table.bytes // max(layout.table.rows, 1)
    is_logged = state.position is not None and not access.is_filtered
    is_versioned = is_logged and not layout.unstable_part
    return {
        key: Partition(
            id=key,
            label=layout.partitioning.label(key),
            rows=entry.rows,
            bytes=entry.rows * min(row_bytes, 2**20),
            version=entry.version,
            has_exact_rows=False,
            is_versioned=is_versioned,
            has_changed_for_sure=entry.is_sure and not layout.entry.where,
            position=state.place if layout.locator and is_versioned else "",
            written_at=(*waiting[key], *entry.unkeyed_times) if is_logged else (),
        )
        for key, entry in sorted(state.partitions.items())
    }
