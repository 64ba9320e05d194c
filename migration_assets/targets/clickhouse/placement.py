"""Where one target table's rows are, and which shard each staged row belongs on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from migration_assets.clickhouse.checksum import Reading, read_checksums, row_hash_sql
from migration_assets.clickhouse.digests import Value
from migration_assets.clickhouse.expiry import unexpired
from migration_assets.clickhouse.node import Node, QuerySettings, Row
from migration_assets.clickhouse.plain_files import PlainLayout
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.sql_text import columns_in, substitute
from migration_assets.clickhouse.staged_files import FileLayout, StagingSql
from migration_assets.clickhouse.system_tables import read_partitions
from migration_assets.clickhouse.topology import Shard, on_each
from migration_assets.clickhouse.transforms import (
    TRANSFORM_SETTINGS,
    TransformedRows,
    rejected_row_count,
)
from migration_assets.clickhouse.types import (
    conversion_error,
    convert,
    outside_old_calendar,
    type_change,
)
from migration_assets.model.cdc import IS_LIVE
from migration_assets.model.checksum import Checksum
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Field, Manifest
from migration_assets.model.partition import PartitionState, ShardPartition
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import Table, TableName
from migration_assets.model.transforms import TransformedExport
from migration_assets.targets.clickhouse.design import rows_must_meet, sorting_key_hash


def read_partition_states(
    nodes: Sequence[Node], tables: Collection[Table], ids: Collection[str] | None = None
) -> dict[TableName, dict[ShardPartition, PartitionState]]:
    listings = on_each(nodes, lambda _, node: read_partitions(node, tables, ids))
    return {
        table.name: {
            ShardPartition(key, shard): PartitionState(
                found.partition.rows,
                found.edits if table.merges_change_rows else found.partition.version,
                found.blocks,
                found.is_mutated,
            )
            for shard, listing in enumerate(listings)
            for key, found in listing[table.stored_in].items()
        }
        for table in tables
    }


def quoted_value(value: str) -> str:
    """SQL for a value as a message shows it."""
    return f"toValidUTF8(left(ifNull(toString({value}), 'NULL'), 200))"


class Placement:
    wide_date_remedy = "Upgrade it to 26.7."
    # Whether rows are published by linking their parts, and not by copying them.
    links_parts = True
    read_back_remedy = "If the target's address leads to several replicas, give the address of one."

    def __init__(self, plan: TablePlan, shards: Sequence[Shard], staging: StagingSql) -> None:
        self.plan, self.table, self.staging = plan, plan.target, staging
        self.nodes = [shard.replicas[0] for shard in shards]
        self._weights = [shard.weight for shard in shards]
        self._types = {column.name: column.type for column in self.table.columns}

    def shard_partitions(
        self, name: TableName, ids: Collection[str] | None = None
    ) -> dict[ShardPartition, PartitionState]:
        """Of the live table or of a scratch table."""
        return read_partition_states(self.nodes, [replace(self.table, stored_in=name)], ids)[
            self.table.name
        ]

    def stored_type(self, field: Field) -> str:
        if field.name not in self._types:
            raise MigrationError(
                f"{self.table.name} no longer has the exported column {field.name}."
            )
        return self._types[field.name]

    def as_stored(self, value: str, field: Field) -> str:
        return convert(value, field.type, self.stored_type(field))

    def reading(
        self, name: TableName, fields: Sequence[Field], *, final: bool, instant: int | None
    ) -> Reading:
        values = {f.name: (identifier(f.name), f.type, self.stored_type(f)) for f in fields}
        current = unexpired(self.plan.as_written, values, instant)
        return Reading(
            table=replace(self.table, stored_in=name),
            scheme=self.plan.scheme,
            values=current.values,
            conditions=(*current.conditions, *[IS_LIVE] * self.plan.source.syncs_rows),
            final=final,
            counts_cancels=self.plan.keeps_unmerged,
            settings=self.plan.query_settings,
        )

    def checksums(self, reading: Reading, ids: Collection[str]) -> dict[ShardPartition, Checksum]:
        shares = on_each(self.nodes, lambda _, node: read_checksums(node, reading, ids))
        return {
            ShardPartition(key, n): found
            for n, share in enumerate(shares)
            for key, found in share.items()
        }

    def shard_condition(self, shard: int, rows: "StagedRows") -> str:
        """Distributed's own rule: the key as an unsigned number, modulo the sum of the weights."""
        if len(self.nodes) == 1:
            return "1"
        key = self.table.shard_by
        if not key or key.startswith("rand"):
            # Each shard picks its rows by itself, so a random key must become a repeatable one.
            key = sorting_key_hash(self.table) if rows_must_meet(self.table) else ""
        number = f"reinterpretAsUInt64({rows.evaluate(key)})" if key else rows.row_hash
        bounds = [0, *accumulate(self._weights)]
        return f"{number} % {bounds[-1]} BETWEEN {bounds[shard]} AND {bounds[shard + 1] - 1}"


class StagedRows:
    """The rows of some exports that share one file layout, as SQL. `sql` holds keys."""

    def __init__(self, placement: Placement, manifests: Sequence[Manifest]) -> None:
        transformed = manifests[0] if isinstance(manifests[0], TransformedExport) else None
        first, plan = transformed.export if transformed else manifests[0], placement.plan
        layout = FileLayout(
            first.route, first.fields, plan.conversions, has_row_hashes=first.has_row_hashes
        )
        if first.plain:
            layout = PlainLayout(first.plain, first.fields, plan.conversions)
        keys = [file.key for manifest in manifests for file in manifest.files]
        self._placement, self._scheme = placement, first.scheme
        self.sql = layout.rows_sql(placement.staging, keys)
        self.values: dict[str, Value] = layout.values
        self.settings: QuerySettings = {**plan.query_settings, **layout.settings}
        # Rows that count as present though a conflict keeps them out; empty if there are none.
        self.displaced = rejected_row_count(
            placement.staging, transformed.displaced if transformed else ()
        )
        if transformed:
            self.transformed = TransformedRows(
                transformed, self.sql, self.values, placement.staging
            )
            self.sql, self.values = (
                self.transformed.through(self.transformed.kept),
                self.transformed.values,
            )
            self.settings = {**self.settings, **TRANSFORM_SETTINGS}
        # Each value in its target column's type.
        self.converted = {
            field.name: placement.as_stored(self.values[field.name][0], field)
            for field in manifests[0].fields
        }

    @property
    def row_hash(self) -> str:
        return row_hash_sql(self._scheme, self.values)

    def refuse_conversion_errors(self) -> None:
        """Names the first value that its target column would not hold, or would show clamped."""
        for name, value, kind, test, remedy in self.conversion_errors():
            for (shown,) in self._first(value, test):
                raise MigrationError(
                    f"Column {name} of {self._placement.table.name} is {kind}, which cannot hold "
                    f"the value {shown}. {remedy}"
                )

    def conversion_errors(self) -> Iterator[tuple[str, str, str, str, str]]:
        """A column's name, value and target type; a test for such values; and the remedy."""
        plan = self._placement.plan
        for name, (value, source_type, _) in self.values.items():
            kind = self._placement.stored_type(Field(name, source_type))
            tests = {}
            if type_change(source_type, kind) == "narrows":
                tests[conversion_error(value, source_type, kind)] = f"Change it to {source_type}."
            if plan.source.has_wide_dates and not plan.target.has_wide_dates:
                outside = outside_old_calendar(value, source_type) or ""
                tests[outside] = (
                    "This server knows only the years 1900 to 2299. "
                    f"{self._placement.wide_date_remedy} "
                    "From MySQL, `out_of_range_dates: clamp` on the table accepts it."
                )
            yield from ((name, value, kind, test, remedy) for test, remedy in tests.items() if test)

    def _first(self, value: str, condition: str) -> list[Row]:
        sql = f"SELECT {quoted_value(value)} FROM {self.sql} WHERE {condition} LIMIT 1"
        return self._placement.nodes[0].rows(sql, self.settings, heavy=True)

    def evaluate(self, expression: str) -> str:
        """An expression over the target's columns, rewritten to read the files."""
        table = self._placement.table
        if (
            absent := columns_in(expression, [c.name for c in table.columns])
            - self.converted.keys()
        ):
            raise MigrationError(
                f"{expression} uses {min(absent)}, which the source does not supply. "
                f"Key {table.name} on copied columns."
            )
        pinned = {
            name: f"CAST({sql} AS {column.type})"
            for name, sql in self.converted.items()
            if (column := table.column(name))
        }
        return substitute(expression, pinned)
