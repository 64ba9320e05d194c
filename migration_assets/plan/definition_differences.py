"""Says how a target's definition will still differ from a source's, and what to do about it."""

from collections.abc import Iterator
from dataclasses import replace

from migration_assets.clickhouse.definition import (
    column_names,
    items_of,
    parse_engine,
    same_item,
    same_order,
    ttl_rules,
)
from migration_assets.clickhouse.sql.canonical import same_sql
from migration_assets.clickhouse.sql.quoting import identifier
from migration_assets.clickhouse.sql.text import key_items
from migration_assets.model.cdc import OWN_COLUMNS
from migration_assets.model.definitions import ELEMENT_KINDS, Item, Kind
from migration_assets.model.plan import DefinitionDifference, TablePlan
from migration_assets.model.secrets import redact
from migration_assets.model.table import Engine, Table
from migration_assets.plan.definitions import TABLE_TTL, DefinitionComparison
from migration_assets.plan.mapping import TableMapping
from migration_assets.plan.schema_evolution import SchemaEvolution

# The kinds of item in which a difference changes no result of a read or a write.
_HARMLESS = (Kind.CODEC, Kind.COMMENT, Kind.INDEX, Kind.PROJECTION)
# Engines without parts that keep one row for each key.
_KEYED_ENGINES = ("Join", "EmbeddedRocksDB")


def with_differences(plan: TablePlan, evolution: SchemaEvolution, number: int) -> TablePlan:
    """Adds the differences that change results, and notes on the rest, to one source's plan."""
    comparison, mapping = evolution.comparison, evolution.mappings[number]
    table, notes = comparison.target, []
    differences = [
        *_in_merging(mapping, table),
        *_in_sampling(mapping, table),
        *_between_nodes(evolution),
    ]
    for item in comparison.differing:
        if item in evolution.followed or comparison.is_in_step(item, number):
            continue
        source, target = comparison.texts(item, number)
        is_configured = item == TABLE_TTL and mapping.configured_ttl is not None
        message = (
            f"{_title(item)} of {table.name} is {_shown(item, target)} on the target and "
            f"{_shown(item, source)} {'in the file' if is_configured else 'on the source'}."
        )
        if refusal := comparison.refusal(item):
            message += f" It could not be followed. {refusal.reason}"
        elif comparison.may_follow(item) and item.kind is not Kind.TIME_ZONE:
            message += f" {evolution.obstacle(item)}"
        remedy = _remedy(evolution, number, item)
        if _changes_results(item, comparison, mapping, source):
            differences.append(DefinitionDifference(str(item), redact(message), redact(remedy)))
        else:
            notes.append(redact(f"{message} {remedy}"))
    return replace(plan, definition_differences=tuple(differences), notes=(*plan.notes, *notes))


def _changes_results(
    item: Item, comparison: DefinitionComparison, mapping: TableMapping, source: str
) -> bool:
    target = comparison.actual.get(item, "")
    if item == TABLE_TTL:
        return not same_item(item, _removing_rules(source), _removing_rules(target))
    if item.kind is Kind.COLUMN_ORDER:
        ordinary = [column.name for column in mapping.columns if column.is_ordinary]
        on_target = {column.name for column in comparison.target.columns if column.is_ordinary}
        # A table that was laid out with further columns never took the source's positions.
        if on_target.difference(ordinary, OWN_COLUMNS) and not comparison.last(item).was_in_step:
            return False
        return not same_order(ordinary, column_names(target))
    if item.kind is Kind.COLUMN:
        return bool(source)  # Else it is a further column.
    if item.kind is Kind.CONSTRAINT and not source:
        # The file may ask for rows to be rejected by the target's own constraints.
        return not (mapping.transforms and mapping.transforms.rejects)
    return item.kind not in _HARMLESS


def _removing_rules(ttl: str) -> str:
    return ", ".join(rule.text for rule in ttl_rules(ttl) if rule.removes_rows)


def _remedy(evolution: SchemaEvolution, number: int, item: Item) -> str:
    comparison = evolution.comparison
    source, target = comparison.texts(item, number)
    if not comparison.sources_agree(item, number):
        return "The tables that feed it differ in this. Make them alike, or give each its own `to`."
    if item.kind is Kind.TIME_ZONE and (reason := evolution.obstacle(item)):
        return f"{reason} Drop or rename the table there, and the next run creates it."
    statements = evolution.statements(item, source)
    if source and target and item.kind in ELEMENT_KINDS:
        statements = (*evolution.statements(item, ""), *statements)
    where = "on every node of the target" if comparison.target.cluster else "on the target"
    how = f"{where}: {'; '.join(statements)}"
    if item == TABLE_TTL:
        return f"To keep the target's, set `ttl: {target or 'none'}` in the file. Else run {how}"
    return f"Run {how}"


def _in_merging(mapping: TableMapping, target: Table) -> Iterator[DefinitionDifference]:
    """Reports an engine or keys that merge rows otherwise than the source's and the file's."""
    source, entry = mapping.definition, mapping.entry
    if mapping.chooses_engine or target.lacks or not mapping.has_definition:
        return
    engines = [source.engine, *([parse_engine(entry.engine)] if entry.engine else [])]
    if not any(_merges_alike(engine, target.engine) for engine in engines):
        yield DefinitionDifference(
            "engine",
            f"{target.name} is a {target.engine}, so it merges rows otherwise than the source's "
            f"{source.engine}.",
            _accept_or_recreate("engine", target.engine),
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
                    _accept_or_recreate(key, own or "none"),
                )


def _accept_or_recreate(key: str, value: object) -> str:
    return (
        f"If that is meant, set `{key}: {value}` in the file. Else drop or rename the table on the "
        "target, and the next run creates it."
    )


def _in_sampling(mapping: TableMapping, target: Table) -> Iterator[DefinitionDifference]:
    """Reports a key with which a query with SAMPLE would fail, or read other rows."""
    key, entry = mapping.definition.sample_by, mapping.entry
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


def _between_nodes(evolution: SchemaEvolution) -> Iterator[DefinitionDifference]:
    """Reports where another shard's table, or a Distributed one, is unlike the first shard's."""
    target, actual = evolution.comparison.target, items_of(evolution.existing)
    found: dict[Item, DefinitionDifference] = {}
    for server, peer in target.peers:
        items, is_distributed = items_of(peer), peer.engine.name == "Distributed"
        for item in sorted(items.keys() | actual.keys()):
            own, first = items.get(item, ""), actual.get(item, "")
            # The shards apply these, whatever the Distributed table has.
            is_left_to_shards = item.kind is Kind.TTL or (item.kind is Kind.CONSTRAINT and not own)
            if (
                item.kind not in _HARMLESS
                and not same_item(item, own, first)
                and not (is_distributed and is_left_to_shards)
                and item not in evolution.followed
                and evolution.comparison.is_compared(item)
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
    if item.kind in (Kind.COLUMN, *ELEMENT_KINDS):
        return f"{item.kind.capitalize()} {item.name}"
    what = "TTL" if item.kind is Kind.TTL else item.kind.replace("_", " ")
    return f"The {what} of column {item.name}" if item.name else f"The {what}"


def _shown(item: Item, text: str) -> str:
    return "absent" if not text else repr(text) if item.kind is Kind.COMMENT else text
