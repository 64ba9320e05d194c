"""Groups small partitions so that they share their statements."""

import math
from collections.abc import Sequence

from migration_assets.load.job import SourcePartition
from migration_assets.model.manifest import Route
from migration_assets.plan.routes import choose_route
from migration_assets.sources.base import Source

_BATCH_PARTITIONS = 50
_BATCH_BYTES = 32 * 2**20


def batches(
    source: Source, source_partitions: Sequence[SourcePartition], workers: int
) -> list[list[SourcePartition]]:
    """Large partitions alone and first. Small ones in runs of neighbours, which list together."""
    if (
        source_partitions
        and all(f.plan is source_partitions[0].plan for f in source_partitions)
        and source.reads_together(source_partitions[0].plan)
    ):
        return [list(source_partitions)]

    def is_large(source_partition: SourcePartition) -> bool:
        route = choose_route(source_partition.plan, source_partition.partition)[0]
        return route is Route.PARTS or source_partition.partition.bytes > _BATCH_BYTES / 4

    found = [
        [f] for f in sorted(filter(is_large, source_partitions), key=lambda f: -f.partition.bytes)
    ]
    small = sorted((f for f in source_partitions if not is_large(f)), key=lambda f: f.name)
    longest, size = min(_BATCH_PARTITIONS, math.ceil(len(small) / workers)), math.inf
    for source_partition in small:
        if (
            size > _BATCH_BYTES
            or len(found[-1]) >= longest
            or found[-1][0].plan is not source_partition.plan
        ):
            found.append([])
            size = 0
        found[-1].append(source_partition)
        size += source_partition.partition.bytes
    return found
