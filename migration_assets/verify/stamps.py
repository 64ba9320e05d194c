"""Stamps that tie a passed comparison to what it compared, so that it need not be repeated."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from migration_assets.clickhouse.system_tables import ContentHashes
from migration_assets.migration import Migration
from migration_assets.model.hashing import short_hash
from migration_assets.model.outcome import Verified
from migration_assets.model.partition import Partition
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.plan.survey import (
    SourcePartition,
    SourcePartitionId,
    TargetState,
    target_version,
)
from migration_assets.sources.base import SupportsParts
from migration_assets.targets.capabilities import ContentHasher

_FORMAT = 1

ContentStamps = dict[SourcePartitionId, str]


def version_stamp(state: TargetState, plan: TablePlan, partition: Partition) -> str:
    """Hashes both sides' versions. It is empty where a change could leave them as they are."""
    if not (state.aligned and _can_be_stamped(state) and partition.is_versioned):
        return ""
    on_target = target_version(plan, state.watched(partition.id))
    # The scan compared the partition with all its sources, so none may come, go or change.
    on_source = sorted(
        (*own.name, own.version_of(listed.version))
        for own in state.plans
        if (listed := state.partitions[own.name].get(partition.id))
    )
    return f"{_FORMAT}:{short_hash(on_source, on_target)}"


def content_stamps(migration: Migration, states: Sequence[TargetState]) -> ContentStamps:
    """Hashes the stored bytes, definitions and settings that decide each comparison's result."""
    source, target = migration.source, ContentHasher.optional(migration.target)
    if not (isinstance(source, SupportsParts) and target):
        return {}
    states = list(filter(_can_be_stamped, states))
    sources = [plan.source for state in states for plan in state.plans]
    on_source = migration.retrying(lambda: source.content_hashes(sources))
    targets = [state.plan.target for state in states if state.plan.name in on_source]
    on_target = migration.retrying(lambda: target.content_hashes(targets))
    stamps: ContentStamps = {}
    for state in states:
        if (live := on_target.get(state.plan.target.name)) is not None:
            stamps |= _content_stamps_of(state, on_source, live)
    return stamps


def stamped(state: TargetState, contents: ContentStamps, verified: Verified) -> Verified:
    """Adds the stamps from before the scan, so that a write during the scan voids them."""
    plan = verified.plan
    before = state.partitions[plan.name].get(verified.partition.id)
    if verified.verdict != "equal" or not before:
        return verified
    content = contents.get((plan.name, before.id), "")
    return replace(verified, versions=version_stamp(state, plan, before), content=content)


def _can_be_stamped(state: TargetState) -> bool:
    # Appended rows lie among others, and are found by way of files that no stamp covers.
    plan = state.plan
    return not plan.statements and plan.mode is not Mode.APPEND and plan.target.engine.has_parts


def _content_stamps_of(
    state: TargetState, on_source: ContentHashes, live: dict[str, str]
) -> ContentStamps:
    # Where the partitions do not line up, the whole table is one comparison.
    groups: dict[str, list[SourcePartition]] = defaultdict(list)
    for own in state.source_partitions:
        groups[own.id if state.aligned else ""].append(own)

    def inputs(plan: TablePlan, key: str) -> tuple[object, ...]:
        content = plan.version_of(on_source[plan.name][key])
        return *plan.name, content, sorted(plan.query_settings.items())

    stamps: ContentStamps = {}
    for key, group in groups.items():
        if all(p.partition.is_versioned and p.id in on_source.get(p.plan.name, ()) for p in group):
            sources = sorted(inputs(own.plan, own.id) for own in group)
            stamp = short_hash(sources, live.get(key) if key else sorted(live.items()))
            stamps |= {own.name: f"{_FORMAT}:{stamp}" for own in group}
    return stamps
