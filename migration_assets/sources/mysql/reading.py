"""The rows and columns that a plan takes from a table, in MySQL's SQL."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from migration_assets.model.checksum import Checksum
from migration_assets.model.plan import TablePlan
from migration_assets.sources.mysql import lines, row_hash
from migration_assets.sources.mysql.catalogue import Layout
from migration_assets.sources.mysql.columns import MySqlColumn
from migration_assets.sources.mysql.connection import Row, Session
from migration_assets.sources.mysql.partitioning import Partitioning
from migration_assets.sources.mysql.quoting import identifier


@dataclass(frozen=True)
class Reading:
    plan: TablePlan
    layout: Layout

    @cached_property
    def columns(self) -> list[MySqlColumn]:
        """In the digest's order."""
        by_name = {column.name: column for column in self.layout.table.columns}
        copied = sorted(self.plan.columns, key=lambda column: column.target_name)
        return [by_name[column.source_name] for column in copied]

    @property
    def key_column(self) -> MySqlColumn | None:
        """An integer that new rows are likely to raise."""
        integers = [column for column in self.columns if column.is_integer]
        counters = [column for column in integers if "auto_increment" in column.extra]
        leading = [column for column in integers if column.name in self.layout.table.key[:1]]
        return next(iter(counters + leading), None)

    def rows_sql(self, ids: Collection[str], condition: str = "") -> str:
        """The FROM and WHERE clauses."""
        conditions = filter(
            None, (self.layout.partitioning.condition(ids), condition, self.plan.where)
        )
        where = " AND ".join(f"({text}\n)" for text in conditions)
        return f"FROM {identifier(*self.layout.name)} WHERE {where}"

    @property
    def trial_sql(self) -> str:
        """Fails if the export would, but reads no row."""
        where = f"WHERE ({self.plan.where or 'TRUE'}\n)"
        return (
            f"SELECT {lines.line_sql(self.columns)} FROM {identifier(*self.layout.name)} {where} "
            "LIMIT 0"
        )

    def checksums(
        self, session: Session, ids: Collection[str], condition: str = ""
    ) -> dict[str, Checksum]:
        """Empty partitions are left out."""
        cut, rows = self.layout.partitioning, self.rows_sql(ids, condition)
        return sum_by_partition(session, cut, self.columns, rows, ids)


def sum_by_partition(
    session: Session,
    cut: Partitioning,
    columns: Sequence[MySqlColumn],
    rows: str,
    ids: Collection[str] = (),
) -> dict[str, Checksum]:
    """Returns the checksums of `rows`, a FROM and a WHERE clause that may keep to some `ids`."""
    sums = f"COUNT(*), SUM({row_hash.row_hash_sql(lines.line_sql(columns))}) {rows}"
    if len(ids) == 1:
        groups: list[Row] = [(*ids, *row) for row in session.rows(f"SELECT {sums}")]
    else:
        grouped = session.rows(f"SELECT {cut.group}, {sums} GROUP BY 1")
        groups = [(cut.id_of_group(group), *row) for group, *row in grouped]
    found: dict[str, Checksum] = defaultdict(Checksum)
    for key, count, checksum in groups:
        if count:
            found[key] += Checksum(count, int(checksum or 0))
    return dict(found)
