"""Turns a dead run's intents into receipts before DDL, which may rename the columns they cover."""

from dataclasses import replace

from migration_assets.model.fingerprint import EMPTY
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import Table
from migration_assets.staging.receipts import Receipts
from migration_assets.transfer.migration import Migration


def settle_intents(migration: Migration, plan: TablePlan) -> None:
    if not plan.target.uuid:
        return
    receipts, name = Receipts(migration.bucket, plan.target), plan.target.name
    drafts = [draft for intent in receipts.intents().values() for draft in intent.receipts]
    table = migration.target.describe([name]).get(name) if drafts else None
    if not isinstance(table, Table):
        return
    live = migration.target.open(replace(plan, target=table))
    for draft in (d for d in drafts if all(table.column(field.name) for field in d.fields)):
        # Read first, so that an insert after the comparison does not pass for ours.
        slots = live.slots([draft.partition])
        found = live.fingerprints(draft.fields, [draft.partition])
        held = {slot.shard: fingerprint for slot, fingerprint in found.items()}
        if held == {n: s.fingerprint for n, s in draft.shares.items() if s.fingerprint != EMPTY}:
            seen = {
                slot.shard: replace(share, blocks=now.blocks, rows=now.rows, version=now.version)
                for slot, now in slots.items()
                if (share := draft.shares.get(slot.shard))
            }
            receipts.write(replace(draft, shares=draft.shares | seen))
