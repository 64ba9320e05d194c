"""Measures how many of the rows that were published a source still has."""

from collections.abc import Collection

from migration_assets.model.fingerprint import EMPTY
from migration_assets.model.partition import Partition
from migration_assets.model.plan import TablePlan
from migration_assets.sources.base import Source


def loses_most(before: int, after: int) -> bool:
    """Returns whether more than half of the rows are gone."""
    return after * 2 < before


def count_rows(
    source: Source, plan: TablePlan, partitions: Collection[Partition]
) -> dict[str, int]:
    """Counts the rows that an export of each partition would have, by metadata where that can."""
    is_plain = not (plan.where or plan.source.engine.merges_rows)
    counts = {p.id: p.rows for p in partitions if is_plain and p.has_exact_rows}
    if others := [partition.id for partition in partitions if partition.id not in counts]:
        found = source.fingerprints(plan, others)
        counts |= {key: found.get(key, EMPTY).rows for key in others}
    return counts
