"""Plans a table's transforms, unique key and rejected rows, and refuses unsound settings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from migration_assets.clickhouse.checksum import row_hash_sql
from migration_assets.clickhouse.definition import shard_key
from migration_assets.clickhouse.sql.text import columns_in, rename_columns, tokens
from migration_assets.clickhouse.transforms import EXPORTED_AT, input_type, parameters_in
from migration_assets.config.tables import TableSettings
from migration_assets.migration import Migration
from migration_assets.model.errors import UsageError
from migration_assets.model.manifest import Field
from migration_assets.model.plan import CopiedColumn, Mode, TablePlan
from migration_assets.model.table import Table
from migration_assets.model.transforms import Computed, OnConflict, Transforms
from migration_assets.staging.keys import new_attempt
from migration_assets.targets.capabilities import Transformer


def transforms_of(
    migration: Migration, source: Table, entry: TableSettings, columns: Sequence[CopiedColumn]
) -> Transforms | None:
    """Returns the table's transforms with their types, or None if rows arrive as they are."""
    if not entry.transforms_rows:
        return None
    transformer, copied = Transformer.of(migration.target), [c.target_name for c in columns]
    zone = source.time_zone if source.time_zone != migration.target_facts.time_zone else ""
    inputs = [Field(c.target_name, input_type(Field(c.target_name, c.type), zone)) for c in columns]
    _require(source, "transform", entry.transform, copied)
    unstored = {c.name for c in source.columns if not c.is_stored and entry.copies(c.name)}
    for name in entry.add_columns:
        if name in copied or name in unstored:
            raise UsageError(f"add_columns: {source.name} has a column {name}. Use `transform`.")
    _require(source, "unique_key", entry.unique_key, [*copied, *entry.add_columns])
    _require(source, "conflict_order", entry.conflict_order, [*copied, *entry.add_columns])
    sorting_key = tokens(rename_columns(source.order_by, entry.rename))
    order = dict.fromkeys(token.name for token in sorting_key if token.name)
    return Transforms(
        computed=tuple(
            Computed(name, sql, transformer.result_type(name, sql, inputs, source.name))
            for name, sql in (entry.transform | entry.add_columns).items()
        ),
        time_zone=zone,
        on_failed_batch=entry.on_failed_batch,
        reject_limit=entry.reject_limit,
        unique_key=tuple(dict.fromkeys(entry.unique_key)),
        on_conflict=entry.on_conflict,
        conflict_order=entry.conflict_order or tuple(name for name in order if name in copied),
    )


def as_written(
    columns: Sequence[CopiedColumn], transforms: Transforms | None
) -> list[CopiedColumn]:
    """Returns the columns, with the expression and type of each that is transformed."""
    computed = {column.name: column for column in transforms.computed} if transforms else {}
    return [
        replace(column, expression=f"({own.sql})", type=own.type)
        if (own := computed.get(column.target_name))
        else column
        for column in columns
    ]


def sharded_by_key(table: Table, entry: TableSettings) -> Table:
    """Shards a new table so that rows with one unique key meet on one shard."""
    if not entry.unique_key or entry.shard_by or _is_sharded_within(table, entry.unique_key):
        return table
    key = [column for name in entry.unique_key if (column := table.column(name))]
    return replace(table, shard_by=shard_key(key))


def describe(plan: TablePlan) -> list[str]:
    """Returns notes for `plan`. They leave out the SQL, which may hold a secret."""
    if not (transforms := plan.transforms):
        return []
    copied = dict(plan.fields)
    notes = [
        f"Column {name} is {'transformed to' if name in copied else 'added as'} {kind}."
        for name, _, kind in transforms.computed
    ]
    if transforms.unique_key:
        key = ", ".join(transforms.unique_key)
        notes.append(f"The unique key is ({key}). On a conflict: {transforms.on_conflict}.")
    if transforms.rejects:
        limit = transforms.reject_limit
        amount = f"{float(limit.amount):g}%" if limit.is_percentage else f"{int(limit.amount):,}"
        notes.append(
            f"On a failed batch: {transforms.on_failed_batch}, "
            f"up to {amount} of a partition's rows."
        )
    return notes


def refuse_unsound(plans: Sequence[TablePlan], entries: Sequence[TableSettings]) -> None:
    """Raises if the transforms of one target table's plans could not be applied or verified."""
    for plan, entry in zip(plans, entries, strict=True):
        if _conflict_settings(plan) != _conflict_settings(plans[0]):
            raise UsageError(
                f"{plans[0].name} and {plan.name} feed one table, so they need the same "
                "unique_key, on_conflict and conflict_order."
            )
        if plan.transforms:
            row_hash_sql(plan.scheme, {f.name: (f.name, f.type, f.type) for f in plan.written})
            for obstacle, applies in _obstacles(plan, plan.transforms, entry).items():
                if applies:
                    raise UsageError(f"{plan.name}: {obstacle}")


def check_target(migration: Migration, plan: TablePlan) -> None:
    """Raises if the target cannot keep the plan's batch size, or write its rejected rows."""
    if plan.transforms or any(plan.batch):
        key = f"probes/{new_attempt()}/target.txt"
        Transformer.of(migration.target).check(plan, key)
        migration.bucket.delete([key])


def _obstacles(plan: TablePlan, transforms: Transforms, entry: TableSettings) -> dict[str, object]:
    target, key, appends = plan.target, transforms.unique_key, plan.mode is Mode.APPEND
    outside = columns_in(target.partition_by, [column.name for column in target.columns]) - {*key}
    drops_conflicts = transforms.on_conflict is not OnConflict.ERROR
    replaces_live = appends and transforms.on_conflict is OnConflict.REPLACE
    summed = {entry.rename.get(name, name) for name in entry.sum_columns}
    return {
        f"an append recognises its rows by their values, so no column can use ${{{EXPORTED_AT}}}. "
        "Give the target table a column with DEFAULT now().": (
            appends and any(EXPORTED_AT in parameters_in(c.sql) for c in transforms.computed)
        ),
        "sum_columns would differ by the values transformed or set aside. Remove it.": (
            summed and (transforms.rejects or drops_conflicts or summed & transforms.computed_names)
        ),
        f"unique_key needs a MergeTree table, not {target.engine}.": (
            key and not target.engine.has_parts
        ),
        "partitions are published one by one, so unique_key must include the columns of the "
        f"target's partition key. Add {', '.join(sorted(outside))}, or partition the target "
        "otherwise (`partition_by: none` will do).": key and outside,
        f"the target is sharded by {target.shard_by or 'nothing'}, so rows with one unique_key "
        "could be on different shards. Shard it by columns of that key.": (
            key and target.shards > 1 and not _is_sharded_within(target, key)
        ),
        f"`verify` could not tell rows that expired from rows that `on_conflict: "
        f"{transforms.on_conflict}` set aside. Remove the target's TTL, or use `error`.": (
            drops_conflicts and target.has_ttl
        ),
        "`on_conflict: replace` copies the rows that an append finds, which only a plain "
        f"MergeTree keeps as they are. The target is {target.engine}.": (
            replaces_live and target.engine.merges_rows
        ),
        "`on_conflict: replace` in an append needs a unique_key that cannot be NULL, or a "
        "retry could deliver such rows twice.": (
            replaces_live and any("Nullable(" in c.type for c in target.columns if c.name in key)
        ),
    }


def _conflict_settings(plan: TablePlan) -> object:
    transforms = plan.transforms
    if not transforms or not transforms.unique_key:
        return None
    return transforms.unique_key, transforms.on_conflict, transforms.conflict_order


def _is_sharded_within(table: Table, key: Sequence[str]) -> bool:
    used = columns_in(table.shard_by, [column.name for column in table.columns])
    others = (token.text for token in tokens(table.shard_by) if token.name not in used)
    return bool(used) and used <= set(key) and not any(text.startswith("rand") for text in others)


def _require(source: Table, setting: str, names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise UsageError(
                f"{setting}: {source.name} writes no column {name}. By their names on the target, "
                f"it has: {', '.join(known)}."
            )
