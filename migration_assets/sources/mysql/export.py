"""Reads some partitions of a table in one statement, and stages their rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from migration_assets.clickhouse.quoting import literal as clickhouse_literal
from migration_assets.clickhouse.staged_files import FileLayout
from migration_assets.model.errors import MigrationError
from migration_assets.model.fingerprint import EMPTY, Fingerprint
from migration_assets.model.manifest import Snapshot
from migration_assets.sources.base import ExportOrder
from migration_assets.sources.engine import Engine, Spool
from migration_assets.sources.mysql import lines
from migration_assets.sources.mysql.connection import Session
from migration_assets.sources.mysql.parsing import parsed, widest_row
from migration_assets.sources.mysql.quoting import literal
from migration_assets.sources.mysql.reading import Reading
from migration_assets.sources.mysql.wire import FILLER_COLUMN, LINE_END, read_lines

_PARTITION, _DIGEST = "partition_id", "digest"


class MisfitError(MigrationError):
    """A value that no type holds exactly."""


class Export:
    """Fingerprints are sums of the digests that MySQL sent with the rows."""

    def __init__(self, reading: Reading, engine: Engine, orders: Sequence[ExportOrder]) -> None:
        self._reading, self._engine, self._plan = reading, engine, reading.plan
        self._orders = {order.partition.id: order for order in orders}
        self._parsed = {column.name: parsed(column) for column in reading.columns}
        self._counted = lines.substitutions(reading.columns)
        self._fingerprints: dict[str, Fingerprint] = defaultdict(Fingerprint)
        self._substitutions: dict[str, Counter[str]] = defaultdict(Counter)
        self.last_keys: dict[str, int] = {}

    def run(self, session: Session, condition: str = "") -> dict[str, Snapshot]:
        return self.run_over(session, [self._reading.rows_sql(self._orders, condition)])

    def run_over(self, session: Session, selections: Iterable[str]) -> dict[str, Snapshot]:
        """Each selection is a statement's FROM and WHERE clauses."""
        is_split = len(self._orders) > 1
        with self._engine.spool(
            self._structure(),
            sorted_by=_PARTITION * is_split,
            widest_row=widest_row(self._reading.columns),
        ) as spool:
            chunks = (c for rows in selections for c in read_lines(session, self._query(rows)))
            number, has_more = 0, True
            while has_more:
                has_more = spool.fill(chunks, "TabSeparated")
                self._stage(spool, number := number + 1)
                if has_more:
                    spool.clear()
        return {key: self._snapshot(key) for key in self._orders}

    def _query(self, rows: str) -> str:
        fields = [
            lines.line_sql(self._reading.columns),
            *self._counted.values(),
            lines.digest_sql(),
        ]
        return f"SELECT CONCAT({lines.joined(fields)}, {literal(LINE_END)}) {rows}"

    def _structure(self) -> str:
        columns = [
            f"{FILLER_COLUMN} String",
            *(f"{field.name} {field.spooled_as}" for field in self._parsed.values()),
            *(f"count{number} UInt32" for number in range(len(self._counted))),
            f"{_DIGEST} UInt64",
        ]
        cut = self._reading.layout.partitioning
        if cut.column and len(self._orders) > 1:
            key = cut.key(self._parsed[cut.column.name].value)
            columns.append(f"{_PARTITION} String MATERIALIZED toString({key})")
        return ", ".join(columns)

    def _stage(self, spool: Spool, number: int) -> None:
        is_split = len(self._orders) > 1
        partition = _PARTITION if is_split else clickhouse_literal(next(iter(self._orders)))
        checked = {name: field for name, field in self._parsed.items() if field.misfit}
        key_column = self._reading.key_column
        figures = [
            f"max({self._parsed[key_column.name].name})" if key_column else "NULL",
            f"[{', '.join(f'sum(count{n})' for n in range(len(self._counted)))}]",
            f"[{', '.join(field.misfit for field in checked.values())}]",
        ]
        for key, rows, checksum, last_key, counts, misfits in spool.rows(
            f"SELECT {partition}, count(), sum({_DIGEST}), {', '.join(figures)} "
            f"FROM {spool.table} GROUP BY 1"
        ):
            for (name, field), value in zip(checked.items(), misfits, strict=True):
                if value:
                    holder = f"Column {name} of {self._plan.name}"
                    raise MisfitError(f"{holder} holds {value}, which {field.complaint}")
            if rows:
                self._write(spool, key, number, f"{partition} = {clickhouse_literal(key)}")
                self._fingerprints[key] += Fingerprint(rows, checksum)
                self._substitutions[key].update(dict(zip(self._counted, counts, strict=True)))
                if last_key is not None:
                    self.last_keys[key] = max(last_key, self.last_keys.get(key, last_key))

    def _write(self, spool: Spool, key: str, number: int, where: str) -> None:
        order, plan = self._orders[key], self._plan
        layout = FileLayout(order.route, plan.fields, plan.conversions)
        values = [
            f"CAST({self._parsed[c.source_name].value}, {clickhouse_literal(c.type)})"
            for c in plan.columns
        ]
        spool.write(f"{order.prefix}rows{number:05d}", layout, values, where)

    def _snapshot(self, key: str) -> Snapshot:
        fingerprint = self._fingerprints.get(key, EMPTY)
        return Snapshot(
            route=self._orders[key].route,
            stored=fingerprint,
            settled=fingerprint,
            substitutions=dict(+self._substitutions[key]),
        )
