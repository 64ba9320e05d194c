"""Exports whose files the user has shaped: plain, split by a hash, limited, or a table as one."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from migration_assets.clickhouse.checksum import FINAL_SETTINGS
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.plain_files import PlainLayout, checksum_of, exported_as
from migration_assets.clickhouse.sql_text import columns_in, key_items
from migration_assets.clickhouse.staged_files import FileLayout, StagingSql
from migration_assets.clickhouse.system_tables import read_partitions
from migration_assets.clickhouse.topology import Shard, on_each
from migration_assets.clickhouse.types import parse_type
from migration_assets.clickhouse.types.parser import INTEGER_BITS, underlying
from migration_assets.model.checksum import EMPTY, Checksum, total
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.hashing import short_hash
from migration_assets.model.manifest import FileShape, Route, Snapshot
from migration_assets.model.outcome import Comparison
from migration_assets.model.partition import WHOLE_TABLE, Partition
from migration_assets.model.plan import CopiedColumn, TablePlan
from migration_assets.model.secrets import redact
from migration_assets.model.table import TableName
from migration_assets.sources.base import ExportOrder
from migration_assets.sources.clickhouse.export import check_nothing_is_hidden, reading_of
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.vendor_layout import file_key

_DISCRETE = {*INTEGER_BITS, "String", "FixedString", "UUID"}


def as_one(
    table: TableName, partitions: Collection[Partition], names: Collection[str]
) -> dict[str, Partition]:
    """The named partitions, or else all, as a single one."""
    chosen = _named(partitions, names)
    if names and not chosen:
        raise UsageError(f"{table} has no partition {min(names)}. Correct `partitions`.")
    whole = Partition(
        WHOLE_TABLE,
        WHOLE_TABLE,
        rows=sum(p.rows for p in chosen),
        bytes=sum(p.bytes for p in chosen),
        version=short_hash([(p.id, p.version) for p in chosen]),
        has_exact_rows=False,
        written_at=tuple(time for p in chosen for time in p.written_at),
        is_versioned=all(p.is_versioned for p in chosen),
    )
    return {WHOLE_TABLE: whole} if chosen else {}


def split_column(plan: TablePlan, wanted: Sequence[str]) -> CopiedColumn | None:
    """An integer or string of the sorting key; else any integer or string; else `id`."""
    by_name = {column.source_name: column for column in plan.columns}
    named = [by_name[name] for name in wanted if name in by_name]
    discrete = [c for c in named or plan.columns if _base_type(c.type) in _DISCRETE]
    in_key = columns_in(plan.source.order_by, by_name)
    ranked = sorted(discrete, key=lambda column: column.source_name not in in_key)
    return next(iter(ranked or named), by_name.get("id"))


def _base_type(data_type: str) -> str:
    kind = underlying(parse_type(data_type))
    return underlying(kind.children[0]).name if kind.name == "Nullable" else kind.name


def _named(partitions: Collection[Partition], names: Collection[str]) -> list[Partition]:
    return [p for p in partitions if not names or not p.names.isdisjoint(names)]


@dataclass(frozen=True)
class _Share:
    """One shard's part of one partition, on the replica that answered."""

    node: Node
    partitions: list[Partition]
    rows: str


class TransformedExport:
    """Plain files carry no digests, so they are read back and compared with the table."""

    def __init__(
        self,
        plan: TablePlan,
        shards: Sequence[Shard],
        staging: StagingSql,
        bucket: Bucket,
        *,
        has_stable_filter: bool,
    ) -> None:
        self._has_stable_filter = has_stable_filter
        self._plan, self._shards, self._staging, self._bucket = plan, shards, staging, bucket
        self._shape = plan.shape or FileShape()
        self._plain = exported_as(plan) if self._shape.is_plain else None
        self._layout = (
            PlainLayout(self._plain, plan.fields, plan.conversions)
            if self._plain
            else FileLayout(plan.row_route, plan.fields, plan.conversions)
        )
        self._values = {f.name: (f"_v{n}", f.type, f.type) for n, f in enumerate(plan.fields)}

    def checksum(self, key: str, instant: int | None) -> dict[str, Checksum]:
        found = total(self._on_table(share, instant) for share in self._shares(key))
        return {key: found} if found.rows else {}

    def run(self, orders: Sequence[ExportOrder]) -> dict[str, Snapshot]:
        return {o.partition.id: found for o in orders if (found := self._export(o))}

    def statements(self, key: str) -> list[str]:
        """With the names that the files end up under, and without the keys."""
        name = file_key(self._plan.name, key, "$file", self._layout.format.extension)
        return [redact(self._insert(share, name, "0")) for share in self._shares(key)]

    def _export(self, order: ExportOrder) -> Snapshot | None:
        shares = list(self._shares(order.partition.id))
        written = on_each(shares, lambda number, share: self._write(order, number, share))
        stored = total(checksum for checksum, _ in written)
        snapshot = Snapshot(
            route=self._plan.row_route,
            stored=stored,
            final=stored,
            source_moved=any(has_moved for _, has_moved in written),
            plain=self._plain,
        )
        return snapshot if shares else None

    def _write(self, order: ExportOrder, number: int, share: _Share) -> tuple[Checksum, bool]:
        plan, prefix = self._plan, f"{order.prefix}shard{number:03d}-"
        comparison = self._write_files(share, prefix)
        has_moved = self._state(share.node, order.partition.id) != share.partitions
        is_unsteady = has_moved or not self._has_stable_filter
        needs_second_try = is_unsteady and not comparison.equal
        if needs_second_try:
            # Only rows that stand still tell a change from a value that the format has lost.
            self._discard(prefix)
            comparison = self._write_files(self._frozen(share, f"{prefix}frozen"), prefix)
            self._discard(f"{prefix}frozen")
        if not comparison.equal:
            self._discard(prefix)
            raise MigrationError(
                f"{self._layout.format.name} files do not hold every value of {plan.name} "
                f"exactly: {comparison}. Choose the other format, or add a conversion."
            )
        if self._shape.limit is None and not is_unsteady:
            check_nothing_is_hidden(plan, share.node, share.partitions, comparison.found)
        return comparison.found, needs_second_try

    def _write_files(self, share: _Share, prefix: str) -> Comparison:
        plan, layout = self._plan, self._layout
        settings = {**plan.query_settings, **layout.settings, **FINAL_SETTINGS}
        if self._shape.split_count > 1:
            # The server holds a row group for every file until the statement ends.
            settings["output_format_parquet_row_group_size_bytes"] = 32 * 2**20
        expected = self._on_table(share, None)
        sql = self._insert(share, f"{prefix}$file.{layout.format.extension}", "1000")
        share.node.execute(sql, settings, heavy=True)
        keys = [file.key for file in self._bucket.files(prefix) if file.key != f"{prefix}frozen"]
        if not keys:
            return Comparison(expected, EMPTY)
        rows = layout.rows_sql(self._staging, keys)
        found = checksum_of(share.node, plan, rows, layout.values, layout.settings)
        return Comparison(expected, found)

    def _frozen(self, share: _Share, key: str) -> _Share:
        """The share's rows as of one statement, from a Native file, which loses nothing."""
        layout, names = (
            FileLayout(Route.NATIVE, self._plan.fields, ()),
            [v[0] for v in self._values.values()],
        )
        file = self._staging.files([key], layout.format, layout.structure)
        sql = (
            f"INSERT INTO FUNCTION {file} SELECT {', '.join(layout.encoded(names))} FROM "
            f"{share.rows}"
        )
        settings = {**self._plan.query_settings, **layout.settings, **FINAL_SETTINGS}
        share.node.execute(sql, settings, heavy=True)
        values = map("{} AS {}".format, (value[0] for value in layout.values.values()), names)
        return _Share(share.node, share.partitions, f"(SELECT {', '.join(values)} FROM {file})")

    def _discard(self, prefix: str) -> None:
        self._bucket.delete(file.key for file in self._bucket.files(prefix))

    def _insert(self, share: _Share, name: str, first: str) -> str:
        layout, count, split = self._layout, self._shape.split_count, ""
        if count > 1:
            spread = "rowNumberInAllBlocks()"
            if column := split_column(self._plan, self._shape.split_columns):
                in_file = layout.names[self._plan.columns.index(column)]
                spread = f"cityHash64(ifNull(toString({in_file}), ''))"
            split = f"PARTITION BY toString({first} + {spread} % {count}) "
        key = name.replace("$file", "{_partition_id}" if split else first)
        values = layout.encoded([value[0] for value in self._values.values()])
        return (
            f"INSERT INTO FUNCTION {self._staging.files([key], layout.format, layout.structure)} "
            f"{split}SELECT {', '.join(values)} FROM {share.rows}"
        )

    def _on_table(self, share: _Share, instant: int | None) -> Checksum:
        return checksum_of(
            share.node, self._plan, share.rows, self._values, FINAL_SETTINGS, instant
        )

    def _state(self, node: Node, key: str) -> list[Partition]:
        source, is_whole = self._plan.source, self._shape.is_whole
        found = read_partitions(node, [source], None if is_whole else [key])[source.stored_in]
        return _named([found[k].partition for k in sorted(found)], self._shape.partitions)

    def _shares(self, key: str) -> Iterator[_Share]:
        """Under a limit, each shard gives what those before it have left."""
        left = self._shape.limit
        for shard in self._shards:
            node, partitions = shard.ask(lambda node: (node, self._state(node, key)))
            if partitions and left != 0:
                share = _Share(node, partitions, self._rows([p.id for p in partitions], left))
                yield share
                if left is not None and shard is not self._shards[-1]:
                    left -= self._on_table(share, None).rows

    def _rows(self, ids: list[str], limit: int | None) -> str:
        reading = reading_of(self._plan)
        columns = [f"{c.expression} AS _v{n}" for n, c in enumerate(self._plan.columns)]
        # The digest settles ties, so every reading takes the same rows.
        items = [item.removesuffix(" DESC") for item in key_items(self._plan.source.order_by)]
        order = {f"_k{n}": sql for n, sql in enumerate([*items, reading.row_hash])} if limit else {}
        columns += [f"{sql} AS {name}" for name, sql in order.items()]
        # Merges never cross partitions, so neither may FINAL.
        groups = [[key] for key in ids] if reading.is_final else [ids]
        rows = " UNION ALL ".join(
            f"SELECT {', '.join(columns)} {reading.rows_sql(group)}" for group in groups
        )
        if limit:
            rows = f"SELECT * FROM ({rows}) ORDER BY {', '.join(order)} LIMIT {limit}"
        return f"({rows})"
