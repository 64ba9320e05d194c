"""Lets a check that `verify` passed stand for as long as neither side's version moves."""

from dataclasses import replace

from migration_assets.model.hashing import short_hash
from migration_assets.model.outcome import Verified
from migration_assets.model.partition import Partition
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.transfer.planning.survey import TargetState, target_version

_FORMAT = 1


def stamp(state: TargetState, plan: TablePlan, partition: Partition) -> str:
    """Empty where a change could leave both versions as they are."""
    is_watched = state.aligned and plan.mode is not Mode.APPEND and plan.target.engine.has_parts
    if plan.statements or not (is_watched and partition.is_versioned):
        return ""
    on_target = target_version(plan, state.watched(partition.id))
    # The scan compared the partition with all that feed it, so none may come, go or change.
    on_source = sorted(
        (*own.name, own.version_of(feeder.version))
        for own in state.plans
        if (feeder := state.partitions[own.name].get(partition.id))
    )
    return f"{_FORMAT}:{short_hash(on_source, on_target)}"


def stamped(state: TargetState, verified: Verified) -> Verified:
    """With the versions from before the scan, so that a write during it voids the stamp."""
    before = state.partitions[verified.plan.name].get(verified.partition.id)
    if verified.verdict != "equal" or not before:
        return verified
    return replace(verified, versions=stamp(state, verified.plan, before))
