"""Chooses each partition's route."""

from migration_assets.model.manifest import Route
from migration_assets.model.partition import Partition
from migration_assets.model.plan import TablePlan

# Parts cost a request for each file. Below this much a file, re-encoding the rows is quicker.
_BYTES_PER_FILE = 512 * 1024
_FILES_PER_PART_BESIDES_COLUMNS = 10


def choose_route(plan: TablePlan, partition: Partition) -> tuple[Route, str]:
    """The route, and why it is not parts."""
    if plan.forced_route not in (None, Route.PARTS):
        return plan.row_route, "as configured"
    if reason := plan.parts_obstacle or _partition_obstacle(plan, partition):
        return plan.row_route, reason
    return Route.PARTS, ""


def _partition_obstacle(plan: TablePlan, partition: Partition) -> str:
    if partition.has_patches:
        return "lightweight updates are not yet in the parts"
    if plan.forced_route is Route.PARTS:
        return ""
    if plan.source.engine.combines_rows and partition.parts > 1:
        return "unmerged parts could sum in another order on the target"
    files = partition.parts * (2 * len(plan.columns) + _FILES_PER_PART_BESIDES_COLUMNS)
    return "too small to gain from parts" if partition.bytes < files * _BYTES_PER_FILE else ""
