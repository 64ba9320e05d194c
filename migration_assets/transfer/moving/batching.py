"""Which partitions share their statements."""

import math
from collections.abc import Sequence

from migration_assets.model.manifest import Route
from migration_assets.sources.base import Source
from migration_assets.transfer.job import Feeder
from migration_assets.transfer.planning.routes import choose_route

_BATCH_PARTITIONS = 50
_BATCH_BYTES = 32 * 2**20


def batches(source: Source, feeders: Sequence[Feeder], workers: int) -> list[list[Feeder]]:
    """Large partitions alone and first. Small ones in runs of neighbours, which list together."""
    if (
        feeders
        and all(f.plan is feeders[0].plan for f in feeders)
        and source.reads_together(feeders[0].plan)
    ):
        return [list(feeders)]

    def is_large(feeder: Feeder) -> bool:
        route = choose_route(feeder.plan, feeder.partition)[0]
        return route is Route.PARTS or feeder.partition.bytes > _BATCH_BYTES / 4

    found = [[f] for f in sorted(filter(is_large, feeders), key=lambda f: -f.partition.bytes)]
    small = sorted((f for f in feeders if not is_large(f)), key=lambda f: f.name)
    longest, size = min(_BATCH_PARTITIONS, math.ceil(len(small) / workers)), math.inf
    for feeder in small:
        if size > _BATCH_BYTES or len(found[-1]) >= longest or found[-1][0].plan is not feeder.plan:
            found.append([])
            size = 0
        found[-1].append(feeder)
        size += feeder.partition.bytes
    return found
