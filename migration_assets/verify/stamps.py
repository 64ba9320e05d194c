"""Stamps that tie a passed comparison to what it compared, so that it need not be repeated."""

from collections.abc import Sequence
from dataclasses import replace

from migration_assets.clickhouse.system_tables import ContentHashes
from migration_assets.migration import Migration
from migration_assets.model.hashing import short_hash
from migration_assets.model.outcome import Verified
from migration_assets.model.partition import Partition
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.model.table import TableName
from migration_assets.plan.survey import TargetState, target_version

_FORMAT = 1

# By source table and partition id.
ContentStamps = dict[tuple[TableName, str], str]


def version_stamp(state: TargetState, plan: TablePlan, partition: Partition) -> str:
    """Hashes both sides' versions. It is empty where a change could leave them as they are."""
    if not (state.aligned and _can_be_stamped(state) and partition.is_versioned):
        return ""
    on_target = target_version(plan, state.watched(partition.id))
    # The scan compared the partition with all that feed it, so none may come, go or change.
    on_source = sorted(
        (*own.name, own.version_of(source_partition.version))
        for own in state.plans
        if (source_partition := state.partitions[own.name].get(partition.id))
    )
    return f"{_FORMAT}:{short_hash(on_source, on_target)}"


def content_stamps(migration: Migration, states: Sequence[TargetState]) -> ContentStamps:
    """Hashes the stored bytes, definitions and settings that decide each comparison's result."""
    states = list(filter(_can_be_stamped, states))
    sources = [plan.source for state in states for plan in state.plans]
    on_source = migration.retrying(lambda: migration.source.content_hashes(sources))
    targets = [state.plan.target for state in states if state.plan.name in on_source]
    on_target = migration.retrying(lambda: migration.target.content_hashes(targets))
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
    """Appended rows lie among others, and are found by way of files that no stamp covers."""
    plan = state.plan
    return not plan.statements and plan.mode is not Mode.APPEND and plan.target.engine.has_parts


def _content_stamps_of(
    state: TargetState, on_source: ContentHashes, live: dict[str, str]
) -> ContentStamps:
    """Where the partitions do not line up, the whole table is one comparison."""
    compared_together: dict[str, list[tuple[TablePlan, Partition]]] = {}
    for plan in state.plans:
        for key, partition in state.partitions[plan.name].items():
            compared_together.setdefault(key if state.aligned else "", []).append((plan, partition))
    stamps: ContentStamps = {}
    for key, members in compared_together.items():
        if all(p.is_versioned and p.id in on_source.get(plan.name, ()) for plan, p in members):
            inputs = [
                (
                    *plan.name,
                    plan.version_of(on_source[plan.name][p.id]),
                    sorted(plan.query_settings.items()),
                )
                for plan, p in members
            ]
            stamp = short_hash(sorted(inputs), live.get(key) if key else sorted(live.items()))
            stamps |= {(plan.name, p.id): f"{_FORMAT}:{stamp}" for plan, p in members}
    return stamps
