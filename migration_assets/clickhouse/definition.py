"""Reads a table's CREATE statement into its model, and writes the statement from it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.sql_text import (
    first_brackets,
    key_items,
    split_clauses,
    split_list,
    tokens,
    unquote,
)
from migration_assets.model.table import Column, Engine, Table, TableName

_TABLE_CLAUSES = ("PARTITION BY", "PRIMARY KEY", "ORDER BY", "SAMPLE BY", "TTL", "SETTINGS")
_COLUMN_CLAUSES = ("COMMENT", "CODEC", "STATISTICS", "TTL", "SETTINGS")
_TTL_CLAUSES = ("DELETE", "TO DISK", "TO VOLUME", "RECOMPRESS", "WHERE", "GROUP BY")


@dataclass(frozen=True)
class TtlRule:
    """One rule of a TTL clause."""

    text: str
    expires_at: str
    condition: str
    removes_rows: bool
    moves_parts: bool
    rolls_up: bool


def parse_engine(text: str) -> Engine:
    """Parses an engine, leaving out its replication prefix and Keeper arguments."""
    full_name, inside, _ = first_brackets(text)
    name = re.sub(r"^(Replicated|Shared)(?=\w*MergeTree$)", "", full_name)
    arguments = split_list(inside)
    if name != full_name and len(arguments) >= 2 and all(a[0] == "'" for a in arguments[:2]):
        arguments = arguments[2:]  # the Keeper path and the replica's name
    return Engine(name, tuple(arguments), replicated=name != full_name)


def parse_table(
    name: TableName, statement: str, engine_full: str, columns: list[Column], **known: str
) -> Table:
    """Builds a table's model from what the system tables say about it.

    `known` holds the comment, uuid, time_zone, partition_key and sorting_key.
    """
    clauses = split_clauses(engine_full, _TABLE_CLAUSES)
    engine = parse_engine(clauses[""])
    if engine.has_parts and "ORDER BY" not in clauses:
        # The old syntax: MergeTree(date, key, granularity, ...).
        granularity = next((i for i, a in enumerate(engine.arguments) if a.isdigit()), -1)
        engine = replace(engine, arguments=engine.arguments[granularity + 1 :])
        clauses["PARTITION BY"] = known["partition_key"]
        clauses["ORDER BY"] = f"({known['sorting_key']})" if known["sorting_key"] else "tuple()"
    elements = split_list(first_brackets(statement)[1])
    declared = {tokens(text)[0].name: text for text in elements if text.startswith("`")}
    settings = [item.split("=", 1) for item in split_list(clauses.get("SETTINGS", ""))]
    partition_by = clauses.get("PARTITION BY", "")
    return Table(
        name=name,
        stored_in=name,
        columns=tuple(_with_clauses(column, declared.get(column.name, "")) for column in columns),
        engine=engine,
        partition_by=partition_by if key_items(partition_by) else "",
        order_by=clauses.get("ORDER BY", ""),
        primary_key=clauses.get("PRIMARY KEY", ""),
        sample_by=clauses.get("SAMPLE BY", ""),
        ttl=clauses.get("TTL", ""),
        settings={key.strip(): value.strip() for key, value in settings},
        elements=tuple(text for text in elements if not text.startswith("`")),
        comment=known["comment"],
        uuid=known["uuid"],
        time_zone=known["time_zone"],
    )


def _with_clauses(column: Column, text: str) -> Column:
    if not any(keyword in text for keyword in _COLUMN_CLAUSES):
        return column
    clauses = split_clauses(text, _COLUMN_CLAUSES)
    storage = " ".join(key + clauses[key] for key in ("CODEC", "STATISTICS") if key in clauses)
    return replace(
        column, storage=storage, ttl=clauses.get("TTL", ""), settings=clauses.get("SETTINGS", "")
    )


def ttl_rules(ttl: str) -> list[TtlRule]:
    """Splits a table's TTL clause into its rules."""
    texts: list[str] = []
    for item in split_list(ttl):
        # GROUP BY and SET have commas of their own.
        is_assignment = [token.text for token in tokens(item)[1:2]] == ["="]
        if texts and " GROUP BY " in texts[-1] and (is_assignment or "Interval" not in item):
            texts[-1] += f", {item}"
        else:
            texts.append(item)
    rules = []
    for text in texts:
        clauses = split_clauses(text, _TTL_CLAUSES)
        moves = "TO DISK" in clauses or "TO VOLUME" in clauses
        removes = not moves and "RECOMPRESS" not in clauses
        condition, rolls_up = clauses.get("WHERE", ""), "GROUP BY" in clauses
        rules.append(TtlRule(text, clauses[""], condition, removes, moves, rolls_up))
    return rules


def distributed_arguments(engine: Engine) -> tuple[str, TableName, str]:
    """Returns a Distributed engine's cluster, its table on each shard, and its sharding key."""
    cluster, database, table = map(unquote, engine.arguments[:3])
    return cluster, TableName(database, table), "".join(engine.arguments[3:4])


def shard_key(columns: Sequence[Column]) -> str:
    """Builds a sharding key over the columns: an integer that is never NULL."""
    names = ", ".join(identifier(column.name) for column in columns)
    if not columns or (len(columns) == 1 and re.fullmatch(r"U?Int(8|16|32|64)", columns[0].type)):
        return names
    is_nullable = any("Nullable(" in column.type for column in columns)
    return f"sipHash64(tuple({names}))" if is_nullable else f"sipHash64({names})"


def column_sql(column: Column) -> str:
    """Writes a column's declaration."""
    clauses = (
        identifier(column.name),
        column.type,
        column.default_kind,
        column.default,
        column.comment and f"COMMENT {literal(column.comment)}",
        column.storage,
        column.ttl and f"TTL {column.ttl}",
        column.settings and f"SETTINGS {column.settings}",
    )
    return " ".join(filter(None, clauses))


def storage_sql(table: Table, engine: str) -> str:
    """Writes everything that follows the columns in a CREATE statement."""
    settings = ", ".join(f"{key} = {value}" for key, value in table.settings.items())
    values = (table.partition_by, table.primary_key, table.order_by, table.sample_by, table.ttl)
    clauses = zip(_TABLE_CLAUSES, (*values, settings), strict=True)
    lines = [f"ENGINE = {engine}", *(f"{keyword} {text}" for keyword, text in clauses if text)]
    return "\n".join([*lines, f"COMMENT {literal(table.comment)}"] if table.comment else lines)


def create_sql(table: Table, engine: str) -> str:
    """Writes the table's idempotent CREATE statement, with the given engine."""
    elements = ",\n    ".join([*map(column_sql, table.columns), *table.elements])
    name = identifier(*table.stored_in)
    return f"CREATE TABLE IF NOT EXISTS {name}\n(\n    {elements}\n)\n{storage_sql(table, engine)}"
