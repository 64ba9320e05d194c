"""Fingerprints of a table's partitions, computed by its server."""

from collections.abc import Collection
from dataclasses import dataclass, field

from migration_assets.clickhouse.digests import DIGESTS, Value
from migration_assets.clickhouse.digests.states import STATE_DIGESTS
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.quoting import identifier, literals
from migration_assets.clickhouse.sql_text import key_items
from migration_assets.clickhouse.transports import QuerySettings
from migration_assets.clickhouse.zero_sums import survives_merges
from migration_assets.model.fingerprint import EMPTY, Fingerprint
from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.model.table import Table

# These shortcuts pass some parts through unmerged, and a part may hold one key twice.
FINAL_SETTINGS: QuerySettings = {
    "do_not_merge_across_partitions_select_final": 0,
    "enable_automatic_decision_for_merging_across_partitions_for_final": 0,
    "split_parts_ranges_into_intersecting_and_non_intersecting_final": 0,
}
# What a digest makes of a block then stays in the processor's cache.
_SMALL_BLOCKS: QuerySettings = {"max_block_size": 8192}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One way to read a table's rows."""

    table: Table
    scheme: str
    # By target column name, which fixes their order in the digest.
    values: dict[str, Value]
    conditions: tuple[str, ...] = ()
    # After the engine's merge rules.
    settled: bool = True
    counts_cancels: bool = False
    settings: QuerySettings = field(default_factory=dict)

    @property
    def digest(self) -> str:
        return digest_sql(self.scheme, self.values)

    @property
    def is_final(self) -> bool:
        return self.settled and self.table.engine.merges_rows

    def rows_sql(self, ids: Collection[str], *, final: bool | None = None) -> str:
        """The FROM and WHERE clauses."""
        conditions = [f"({condition}\n)" for condition in self.conditions]
        if self.table.engine.has_parts:
            conditions.insert(0, f"_partition_id IN {literals(ids)}")
        modifier = " FINAL" if (self.is_final if final is None else final) else ""
        if modifier and (survives := survives_merges(self.table)):
            conditions.append(f"({survives})")
        name = identifier(*self.table.stored_in)
        return f"FROM {name}{modifier} WHERE {' AND '.join(conditions) or 1}"


def digest_sql(scheme: str, values: dict[str, Value]) -> str:
    return (DIGESTS | STATE_DIGESTS)[scheme]([values[name] for name in sorted(values)])


def read_fingerprints(node: Node, reading: Reading, ids: Collection[str]) -> dict[str, Fingerprint]:
    """Empty partitions are left out."""
    found = {}
    sums = f"count(), sum({reading.digest})"
    settings = {**_SMALL_BLOCKS, **reading.settings, **FINAL_SETTINGS}
    if reading.is_final or len(ids) == 1 or not reading.table.engine.has_parts:
        # Merges never cross partitions, so neither may FINAL.
        for key in ids if reading.table.engine.has_parts else [WHOLE_TABLE]:
            [row] = node.rows(f"SELECT {sums} {reading.rows_sql([key])}", settings, heavy=True)
            found[key] = Fingerprint(*row) + _unmatched_cancels(node, reading, key)
    elif ids:
        sql = f"SELECT _partition_id, {sums} {reading.rows_sql(ids)} GROUP BY _partition_id"
        found = {key: Fingerprint(*row) for key, *row in node.rows(sql, settings, heavy=True)}
    return {key: fingerprint for key, fingerprint in found.items() if fingerprint != EMPTY}


def _unmatched_cancels(node: Node, reading: Reading, partition: str) -> Fingerprint:
    """Cancel rows with no state survive every merge and count in sums, yet FINAL hides them."""
    engine = reading.table.engine
    if not (reading.is_final and reading.counts_cancels and engine.sign):
        return EMPTY
    key = [item.removesuffix(" DESC") for item in key_items(reading.table.order_by)]
    key_sql = ", ".join([*key, *engine.arguments[1:]]) or "''"
    [(checksum,)] = node.rows(
        f"SELECT sum(_key) FROM (SELECT cityHash64(tuple({key_sql})) AS _key "
        f"{reading.rows_sql([partition], final=False)} "
        f"GROUP BY {key_sql} HAVING sum({engine.sign}) < 0)",
        {**reading.settings, "optimize_aggregation_in_order": 1},
        heavy=True,
    )
    return Fingerprint(0, checksum)
