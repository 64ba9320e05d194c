"""Says how a target's definition will still differ from a source's, and what to do about it."""

from collections.abc import Iterator
from dataclasses import replace

from migration_assets.clickhouse.canonical_sql import same_sql
from migration_assets.clickhouse.definition import parse_engine, ttl_rules
from migration_assets.clickhouse.definition_items import (
    column_names,
    items_of,
    same_item,
    same_order,
)
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.sql_text import key_items
from migration_assets.model.cdc import OWN_COLUMNS
from migration_assets.model.definitions import Item, Kind
from migration_assets.model.plan import DefinitionDifference, TablePlan
from migration_assets.model.secrets import redact
from migration_assets.model.table import Engine, Table
from migration_assets.model.transforms import OnFailedBatch
from migration_assets.plan.definitions import DefinitionPlanner, Merge, Wanted

_CHANGING_RESULTS = (
    Kind.TTL,
    Kind.COLUMN,
    Kind.COLUMN_ORDER,
    Kind.DEFAULT,
    Kind.TIME_ZONE,
    Kind.CONSTRAINT,
)
# Engines without parts that keep one row for each key.
_KEYED_ENGINES = ("Join", "EmbeddedRocksDB")


def with_differences(plan: TablePlan, planner: DefinitionPlanner, number: int) -> TablePlan:
    """Adds the differences that change results, and notes on the rest, to one source's plan."""
    merge, wanted = planner.merge, planner.wanted[number]
    differences = [
        *_in_merging(wanted, merge.target),
        *_in_sampling(wanted, merge.target),
        *_between_nodes(planner),
    ]
    notes = []
    for item in merge.differing:
        if item in planner.followed or merge.is_in_step(item, merge.wanted[number]):
            continue
        source, target = merge.wanted[number].get(item, ""), merge.actual.get(item, "")
        is_configured = item == Item(Kind.TTL) and wanted.configured_ttl is not None
        message = (
            f"{_title(item)} of {merge.target.name} is {_shown(item, target)} on the target and "
            f"{_shown(item, source)} {'in the file' if is_configured else 'on the source'}."
        )
        if refusal := merge.refusal(item):
            message += f" It could not be followed. {refusal.reason}"
        elif merge.may_follow(item) and item.kind is not Kind.TIME_ZONE:
            message += f" {planner.obstacle(item)}"
        remedy = _remedy(planner, number, item)
        if _changes_results(item, merge, wanted, source):
            differences.append(DefinitionDifference(str(item), redact(message), redact(remedy)))
        else:
            notes.append(redact(f"{message} {remedy}"))
    return replace(plan, definition_differences=tuple(differences), notes=(*plan.notes, *notes))


def _changes_results(item: Item, merge: Merge, wanted: Wanted, source: str) -> bool:
    target = merge.actual.get(item, "")
    if item == Item(Kind.TTL):
        ours, theirs = (
            ", ".join(rule.text for rule in ttl_rules(ttl) if rule.removes_rows)
            for ttl in (source, target)
        )
        return not same_item(item, ours, theirs)
    if item.kind is Kind.COLUMN_ORDER:
        ordinary = [column.name for column in wanted.table.columns if column.is_ordinary]
        # A table that was laid out with further columns never took the source's positions.
        further = {c.name for c in merge.target.columns if c.is_ordinary} - {
            *ordinary,
            *OWN_COLUMNS,
        }
        is_own_layout = bool(further) and not merge.was_ever_in_step(item)
        return not is_own_layout and not same_order(ordinary, column_names(target))
    if item.kind is Kind.COLUMN:
        return bool(source)  # Else it is a further column.
    if item.kind is Kind.CONSTRAINT and not source:
        # The file may ask for rows to be set aside by the target's own constraints.
        return wanted.entry.on_failed_batch is OnFailedBatch.STOP
    return item.kind in _CHANGING_RESULTS


def _remedy(planner: DefinitionPlanner, number: int, item: Item) -> str:
    merge = planner.merge
    source, target = merge.wanted[number].get(item, ""), merge.actual.get(item, "")
    if not all(same_item(item, source, other.get(item, "")) for other in merge.wanted):
        return "The tables that feed it differ in this. Make them alike, or give each its own `to`."
    if item.kind is Kind.TIME_ZONE and (reason := planner.obstacle(item)):
        return f"{reason} Drop or rename the table there, and the next run creates it."
    is_replaced = source and target and item.kind in (Kind.INDEX, Kind.PROJECTION, Kind.CONSTRAINT)
    statements = [*(planner.statements(item, "") if is_replaced else ())]
    statements += planner.statements(item, source)
    where = "on every node of the target" if merge.target.cluster else "on the target"
    remedy = f"Run {where}: {'; '.join(statements)}"
    if item == Item(Kind.TTL):
        return f"To keep the target's, set `ttl: {target or 'none'}` in the file. Else: {remedy}"
    return remedy


def _in_merging(wanted: Wanted, target: Table) -> Iterator[DefinitionDifference]:
    """Where the engine or its keys merge rows otherwise than the source's and the file's."""
    source, entry = wanted.table, wanted.entry
    if entry.syncs_rows or target.lacks or wanted.is_from_files:
        return
    engines = [source.engine, *([parse_engine(entry.engine)] if entry.engine else [])]
    if not any(_merges_alike(engine, target.engine) for engine in engines):
        yield DefinitionDifference(
            "engine",
            f"{target.name} is a {target.engine}, so it merges rows otherwise than the source's "
            f"{source.engine}.",
            f"If that is meant, set `engine: {target.engine}` in the file. Else drop or rename the "
            "table on the target, and the next run creates it.",
        )
    elif target.engine.merges_rows and _merges_alike(source.engine, target.engine):
        for key in ("order_by", "partition_by"):
            own = getattr(target, key)
            meant = [getattr(source, key), *filter(None, [getattr(entry, key)])]
            if not any(_same_key(own, str(other)) for other in meant):
                yield DefinitionDifference(
                    key,
                    f"{target.name} merges rows by another {key} than the source: "
                    f"{own or 'none'}, not {meant[0] or 'none'}.",
                    f"If that is meant, set `{key}: {own or 'none'}` in the file. Else drop or "
                    "rename the table on the target, and the next run creates it.",
                )


def _in_sampling(wanted: Wanted, target: Table) -> Iterator[DefinitionDifference]:
    """Where a query with SAMPLE would fail, or read other rows."""
    key, entry = wanted.table.sample_by, wanted.entry
    has_own_keys = any(own is not None for own in (entry.engine, entry.order_by, entry.primary_key))
    if key and not (has_own_keys or target.lacks or same_sql(key, target.sample_by)):
        yield DefinitionDifference(
            "sample_by",
            f"The sampling key of {target.name} is {target.sample_by or 'absent'} on the target "
            f"and {key} on the source.",
            f"Run on the target: ALTER TABLE {identifier(*target.stored_in)} "
            f"MODIFY SAMPLE BY {key}",
        )


def _merges_alike(left: Engine, right: Engine) -> bool:
    if not any(engine.merges_rows or engine.name in _KEYED_ENGINES for engine in (left, right)):
        return True
    arguments = (", ".join(engine.arguments) for engine in (left, right))
    return left.name == right.name and same_sql(*arguments)


def _same_key(left: str, right: str) -> bool:
    keys = ("" if key.lower() == "none" else ", ".join(key_items(key)) for key in (left, right))
    return same_sql(*keys)


def _between_nodes(planner: DefinitionPlanner) -> Iterator[DefinitionDifference]:
    """Where another shard's table, or a Distributed one, is unlike the first shard's."""
    target, actual = planner.merge.target, items_of(planner.existing)
    found: dict[Item, DefinitionDifference] = {}
    for server, peer in target.peers:
        items, is_distributed = items_of(peer), peer.engine.name == "Distributed"
        for item in sorted(items.keys() | actual.keys()):
            own, first = items.get(item, ""), actual.get(item, "")
            # The shards apply these, whatever the Distributed table has.
            is_left_to_shards = item.kind is Kind.TTL or (item.kind is Kind.CONSTRAINT and not own)
            if (
                item.kind in _CHANGING_RESULTS
                and not same_item(item, own, first)
                and not (is_distributed and is_left_to_shards)
                and item not in planner.followed
                and planner.merge.is_compared(item)
            ):
                found[item] = DefinitionDifference(
                    f"nodes.{item}",
                    redact(
                        f"{_title(item)} is {_shown(item, own)} in {peer.name} on the {server}, "
                        f"and {_shown(item, first)} in the first shard's {target.stored_in}."
                    ),
                    f"Create {peer.name} again AS {target.stored_in}: it holds no rows."
                    if is_distributed
                    else "ALTER the table so that it is the same on every node.",
                )
    yield from found.values()


def _title(item: Item) -> str:
    if item.kind in (Kind.COLUMN, Kind.INDEX, Kind.PROJECTION, Kind.CONSTRAINT):
        return f"{item.kind.capitalize()} {item.name}"
    what = "TTL" if item.kind is Kind.TTL else item.kind.replace("_", " ")
    return f"The {what} of column {item.name}" if item.name else f"The {what}"


def _shown(item: Item, text: str) -> str:
    return "absent" if not text else repr(text) if item.kind is Kind.COMMENT else text
