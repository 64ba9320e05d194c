"""Reads some partitions of a table in one statement, and stages their rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from migration_assets.clickhouse.digests.mysql import big_endian
from migration_assets.clickhouse.quoting import literal as clickhouse_literal
from migration_assets.clickhouse.staged_files import FileLayout
from migration_assets.model.checksum import EMPTY, Checksum
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Snapshot
from migration_assets.sources.base import ExportOrder
from migration_assets.sources.engine import Engine
from migration_assets.sources.mysql import lines, row_hash
from migration_assets.sources.mysql.connection import Session
from migration_assets.sources.mysql.parsing import parsed, widest_row
from migration_assets.sources.mysql.quoting import literal
from migration_assets.sources.mysql.reading import Reading
from migration_assets.sources.mysql.wire import FILLER_COLUMN, LINE_END, read_lines

_PARTITION, _DIGEST = "partition_id", "digest"


class ConversionError(MigrationError):
    """A value that no type holds exactly."""


class Export:
    """Fingerprints are sums of the digests that MySQL sent with the rows."""

    def __init__(self, reading: Reading, engine: Engine, orders: Sequence[ExportOrder]) -> None:
        self._reading, self._engine, self._plan = reading, engine, reading.plan
        self._orders = {order.partition.id: order for order in orders}
        self._parsed = {column.name: parsed(column) for column in reading.columns}
        self._checked = {
            name: field for name, field in self._parsed.items() if field.conversion_error
        }
        self._widest = widest_row(reading.columns)
        self._counted = lines.substitutions(reading.columns)
        self._checksums: dict[str, Checksum] = defaultdict(Checksum)
        self._substitutions: dict[str, Counter[str]] = defaultdict(Counter)
        self.last_keys: dict[str, int] = {}

    def run(self, session: Session, condition: str = "") -> dict[str, Snapshot]:
        return self.run_over(session, [self._reading.rows_sql(self._orders, condition)])

    def run_over(self, session: Session, selections: Iterable[str]) -> dict[str, Snapshot]:
        """Each selection is a statement's FROM and WHERE clauses."""
        chunks = (c for rows in selections for c in read_lines(session, self._query(rows)))
        (self._sort_out if len(self._orders) > 1 else self._pass_through)(chunks)
        return {key: self._snapshot(key) for key in self._orders}

    def _pass_through(self, chunks: Iterator[bytes]) -> None:
        [(key, order)] = self._orders.items()
        with self._engine.pipe(
            self._structure(), self._layout(order), self._values(), self._summary(), self._widest
        ) as pipe:
            for number in count(1):
                has_more = pipe.fill(chunks)
                if sum(self._account(key, *summary) for summary in pipe.summaries()):
                    pipe.write(_file_name(order, number))
                if not has_more:
                    return

    def _sort_out(self, chunks: Iterator[bytes]) -> None:
        cut = self._reading.layout.partitioning
        value = self._parsed[cut.column.name].value if cut.column else ""
        structure = (
            f"{self._structure()}, {_PARTITION} String MATERIALIZED toString({cut.key(value)})"
        )
        with self._engine.spool(structure, sorted_by=_PARTITION, widest_row=self._widest) as spool:
            for number in count(1):
                has_more = spool.fill(chunks, "TabSeparated")
                for key, *summary in spool.rows(
                    f"SELECT {_PARTITION}, {self._summary()} FROM {spool.table} GROUP BY 1"
                ):
                    self._account(key, *summary)
                    order, where = self._orders[key], f"{_PARTITION} = {clickhouse_literal(key)}"
                    spool.write(
                        _file_name(order, number), self._layout(order), self._values(), where
                    )
                if not has_more:
                    return
                spool.clear()

    def _query(self, rows: str) -> str:
        fields = [
            lines.line_sql(self._reading.columns),
            *self._counted.values(),
            row_hash.hex_sql("@line"),
        ]
        return f"SELECT CONCAT({lines.joined(fields)}, {literal(LINE_END)}) {rows}"

    def _structure(self) -> str:
        columns = [
            f"{FILLER_COLUMN} String",
            *(f"{field.name} {field.spooled_as}" for field in self._parsed.values()),
            *(f"count{number} UInt32" for number in range(len(self._counted))),
            f"{_DIGEST} FixedString({row_hash.HEX_DIGITS})",
        ]
        return ", ".join(columns)

    def _summary(self) -> str:
        key = self._reading.key_column
        counts = ", ".join(f"sum(count{n})" for n in range(len(self._counted)))
        conversion_errors = ", ".join(field.conversion_error for field in self._checked.values())
        digest = big_endian(f"unhex({_DIGEST})")
        return (
            f"count() AS row_count, sum({digest}) AS checksum, "
            f"{f'max({self._parsed[key.name].name})' if key else 0} AS last_key, "
            f"[{counts}]::Array(UInt64) AS counts, "
            f"[{conversion_errors}]::Array(Nullable(String)) AS misfits"
        )

    def _account(
        self,
        key: str,
        rows: int,
        checksum: int,
        last_key: int,
        counts: list[int],
        conversion_errors: list[str],
    ) -> int:
        for (name, field), value in zip(self._checked.items(), conversion_errors, strict=True):
            if value:
                holder = f"Column {name} of {self._plan.name}"
                raise ConversionError(f"{holder} holds {value}, which {field.complaint}")
        if rows:
            self._checksums[key] += Checksum(rows, checksum)
            self._substitutions[key].update(dict(zip(self._counted, counts, strict=True)))
            if self._reading.key_column and last_key is not None:
                self.last_keys[key] = max(last_key, self.last_keys.get(key, last_key))
        return rows

    def _layout(self, order: ExportOrder) -> FileLayout:
        return FileLayout(order.route, self._plan.fields, self._plan.conversions)

    def _values(self) -> list[str]:
        return [
            f"CAST({self._parsed[c.source_name].value}, {clickhouse_literal(c.type)})"
            for c in self._plan.columns
        ]

    def _snapshot(self, key: str) -> Snapshot:
        checksum = self._checksums.get(key, EMPTY)
        return Snapshot(
            route=self._orders[key].route,
            stored=checksum,
            final=checksum,
            substitutions=dict(+self._substitutions[key]),
        )


def _file_name(order: ExportOrder, number: int) -> str:
    return f"{order.prefix}rows{number:05d}"
