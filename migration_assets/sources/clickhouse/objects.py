"""Definitions with no rows of their own."""

from dataclasses import replace

from migration_assets.clickhouse.object_mentions import Rewriter
from migration_assets.clickhouse.object_text import (
    HIDDEN,
    LOCAL_ENGINES,
    parse_view,
    split_statement,
)
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.sql_text import tokens
from migration_assets.clickhouse.system_tables import Entry
from migration_assets.model.catalogue import SchemaObject
from migration_assets.model.table import TableName

_BY_HAND = "Create it on the target by hand"
_OBSTACLES = {
    "Set": "the rows of a Set table cannot be read",
    "KeeperMap": "it would share the source's rows through its Keeper path",
    "TimeSeries": "its rows are in hidden tables",
    "Alias": "Alias tables are not supported",
    "Loop": "Loop tables are not supported",
    "LiveView": "live views are not supported",
    "WindowView": "window views are not supported",
}
_KEEPER_SETTINGS = ("keeper_path", "zookeeper_path")


def as_object(entry: Entry) -> SchemaObject | str:
    """The object, or why it cannot be migrated."""
    kind, body = split_statement(entry.statement)
    if not kind:
        return "the source shows no definition of it"
    found = SchemaObject(entry.name, entry.engine, kind, body)
    if entry.engine in ("View", "MaterializedView") and kind != "TABLE":
        found = _as_view(entry, found)
    obstacle = found.obstacle or _obstacle(found)
    return replace(found, hazard=_hazard(found), obstacle=obstacle and f"{obstacle}. {_BY_HAND}")


def hidden_table_of(entry: Entry) -> TableName | None:
    """Where a materialized view with no TO keeps its rows."""
    if entry.engine != "MaterializedView":
        return None
    if parse_view(split_statement(entry.statement)[1]).destination:
        return None
    return hidden_table_name(entry.name, "" if entry.uuid.startswith("`") else entry.uuid)


def hidden_table_name(view: TableName, uuid: str) -> TableName:
    """Names the table of a view with no TO. Views in an Ordinary database have no UUID."""
    return TableName(view.database, f".inner_id.{uuid}" if uuid else f".inner.{view.table}")


def _as_view(entry: Entry, found: SchemaObject) -> SchemaObject:
    view = parse_view(found.body)
    destination = view.destination
    if replace(entry, engine=view.engine).holds_rows:
        # The catalogue lists its hidden table under the view's own name.
        destination = identifier(*entry.name)
    elif view.engine not in ("", "Null"):
        found = replace(found, obstacle=f"its hidden table is a {view.engine}")
    if view.security and not view.security.endswith("INVOKER"):
        # The same name may be another user on the target, and ours has too many rights to lend.
        note = f"`{view.security}` is left out. Set it with ALTER TABLE ... MODIFY SQL SECURITY."
        found = replace(found, notes=(note,))
    return replace(found, body=view.body(destination))


def _obstacle(found: SchemaObject) -> str:
    if HIDDEN in found.body:
        return "the source hides a password or another value in its definition"
    words = [token.text for token in tokens(found.body) if token.kind == "word" and not token.depth]
    if found.kind == "TABLE" and any(word.endswith(_KEEPER_SETTINGS) for word in words):
        return "it would share the source's Keeper path"
    return _OBSTACLES.get(found.engine, "")


def _hazard(found: SchemaObject) -> str:
    if found.is_refreshable:
        return "it would refresh itself, beside the copy of its rows"
    if external := Rewriter(found.body, found.name.database).external:
        return f"it reaches outside the server through {external[0]}()"
    if found.engine not in (*LOCAL_ENGINES, *_OBSTACLES):
        return f"its engine, {found.engine}, reaches outside the server"
    return ""
