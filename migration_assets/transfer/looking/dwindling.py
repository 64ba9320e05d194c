"""Partitions that the source has merged away, and that the target has yet to."""

from dataclasses import replace

from migration_assets.model.fingerprint import EMPTY, by_partition
from migration_assets.model.plan import ttl_instant
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.planning.survey import TargetState


def without_spent_partitions(migration: Migration, state: TargetState) -> TargetState:
    """Less the partitions only on the target whose rows have all expired or cancelled out."""
    plan, extra = state.plan, state.only_on_target
    engine = plan.target.engine
    if not extra or plan.statements or not (plan.has_ttl or engine.sign or engine.combines_rows):
        return state
    live, instant = migration.target.open(plan), ttl_instant(state.plans)
    found = by_partition(
        migration.retrying(lambda: live.fingerprints(plan.fields, extra, instant=instant))
    )
    spent = {key for key in extra if found.get(key, EMPTY) == EMPTY}
    return replace(state, slots={s: v for s, v in state.slots.items() if s.partition not in spent})
