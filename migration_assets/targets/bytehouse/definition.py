"""Converts between a CnchMergeTree table's CREATE statement and its model.

The model names an engine by its behaviour: a table with no unique key is a MergeTree.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from migration_assets.clickhouse.definition import column_sql, parse_engine
from migration_assets.clickhouse.sql.quoting import identifier, literal
from migration_assets.clickhouse.sql.text import (
    first_brackets,
    key_items,
    split_clauses,
    split_list,
    tokens,
    unquote,
)
from migration_assets.model.definitions import ELEMENT_KINDS, Kind
from migration_assets.model.table import Column, Engine, Table, TableName
from migration_assets.targets.bytehouse.column_types import BITMAP, BITMAP_MEMBERS, in_dialect

ENGINE = "CnchMergeTree"
PLAIN = Engine("MergeTree")
# Codecs can be declared, but the system tables do not show them.
LACKS = (Kind.TTL, Kind.CODEC, *ELEMENT_KINDS)

_UNIQUE_KEY = "UNIQUE KEY"
_CLAUSES = (
    *("PARTITION BY", "CLUSTER BY", "PRIMARY KEY", "ORDER BY", _UNIQUE_KEY, "SAMPLE BY"),
    *("TTL", "SETTINGS", "COMMENT"),
)


def with_unique_key(table: Table, key: str, version: Sequence[str]) -> Table:
    """Returns the table with a unique key, and with the version column if there is one."""
    engine = Engine(f"Unique{ENGINE}", tuple(version))
    return replace(table, engine=engine, elements=(f"{_UNIQUE_KEY} {key}",))


def unique_key(table: Table) -> str:
    """Returns the table's unique key, or an empty string."""
    return "".join(table.elements).removeprefix(_UNIQUE_KEY).strip()


def create_sql(table: Table) -> str:
    """Returns the table's CREATE statement."""
    columns = ",\n    ".join(column_sql(in_dialect(column)) for column in table.columns)
    clauses = {
        "PARTITION BY": table.partition_by,
        "PRIMARY KEY": table.primary_key,
        "ORDER BY": table.order_by or "tuple()",
        _UNIQUE_KEY: unique_key(table),
        "SAMPLE BY": table.sample_by,
        "TTL": table.ttl,
        "SETTINGS": ", ".join(map("{} = {}".format, table.settings, table.settings.values())),
        "COMMENT": table.comment and literal(table.comment),
    }
    return "\n".join(
        [
            f"CREATE TABLE IF NOT EXISTS {identifier(*table.stored_in)}\n(\n    {columns}\n)",
            f"ENGINE = {ENGINE}({', '.join(table.engine.arguments)})",
            *(f"{keyword} {text}" for keyword, text in clauses.items() if text),
        ]
    )


def _storage_clauses(statement: str) -> dict[str, str]:
    """Splits what follows the columns. The engine is under "", which is absent for a view."""
    top = [token for token in tokens(statement) if token.depth == 0]
    for word, sign in pairwise(top):
        if (word.text, sign.text) == ("ENGINE", "="):
            return split_clauses(statement[sign.end :], _CLAUSES)
    return {}


def comment_of(statement: str) -> str:
    """Returns the table comment in a CREATE statement."""
    return unquote(_storage_clauses(statement).get("COMMENT", ""))


def parse_table(
    name: TableName, statement: str, columns: Sequence[Column], uuid: str, time_zone: str
) -> Table | str:
    """Returns the table, or why it cannot be loaded. The statement gives the columns' order."""
    clauses = _storage_clauses(statement)
    engine = parse_engine(clauses.get("", "view"))
    if engine.name != ENGINE or tokens(statement)[1].text != "TABLE":
        return f"{name} is not a {ENGINE} table on the target. Choose another name with `to`."
    pairs = (item.split("=", 1) for item in split_list(clauses.get("SETTINGS", "")))
    settings = {key.strip(): value.strip() for key, value in pairs}
    partition_by = clauses.get("PARTITION BY", "")
    table = Table(
        name=name,
        stored_in=name,
        columns=_in_order(statement, columns),
        engine=PLAIN,
        partition_by=partition_by if key_items(partition_by) else "",
        order_by=clauses.get("ORDER BY", ""),
        primary_key=clauses.get("PRIMARY KEY", ""),
        ttl=clauses.get("TTL", ""),
        settings=settings,
        comment=unquote(clauses.get("COMMENT", "")),
        uuid=uuid,
        time_zone=time_zone,
        has_wide_dates=False,
        lacks=LACKS,
    )
    if _UNIQUE_KEY not in clauses:
        return table
    is_table_wide = unquote(settings.get("partition_level_unique_keys", "1")) in ("0", "false")
    if is_table_wide and table.partition_by:
        return (
            f"The keys of {name} are unique across partitions, so loading one partition could "
            "delete rows from another. Create it with partition_level_unique_keys = 1."
        )
    return with_unique_key(table, clauses[_UNIQUE_KEY], engine.arguments)


def _in_order(statement: str, columns: Sequence[Column]) -> tuple[Column, ...]:
    declarations = [tokens(text) for text in split_list(first_brackets(statement)[1])]
    position = {words[0].name: number for number, words in enumerate(declarations)}
    is_kv = {
        words[0].name: any(word.text == "KV" and not word.depth for word in words[1:])
        for words in declarations
    }
    found = []
    for column in sorted(columns, key=lambda column: position.get(column.name, len(position))):
        kind = column.type.removesuffix(" KV")
        if kind == BITMAP:
            found.append(replace(column, type=BITMAP_MEMBERS, declared_type=BITMAP))
        else:
            declared = f"{kind} KV" if kind.startswith("Map(") and is_kv.get(column.name) else ""
            found.append(replace(column, type=kind, declared_type=declared))
    return tuple(found)
