"""Finds the tables whose inserts end up in migrated tables."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from migration_assets.clickhouse.definition import parse_engine
from migration_assets.clickhouse.node import IN_LOCAL_DATABASES, NO_UUID, Node
from migration_assets.clickhouse.object_text import parse_view, split_statement
from migration_assets.clickhouse.sql_text import tokens, unquote
from migration_assets.model.table import TableName
from migration_assets.sources.clickhouse.objects import hidden_table_name

# Where the destination's database stands among the engine's arguments. Its name comes next.
_DESTINATION_AT = {"Buffer": 0, "Alias": 0, "Distributed": 1, "Remote": 1, "RemoteSecure": 1}


@dataclass(frozen=True)
class Upstream:
    """A table or view on one server that passes its inserts on."""

    node: Node
    name: TableName
    engine: str
    arguments: tuple[str, ...]
    # None also where our user may not see the definition, which takes SHOW COLUMNS.
    destination: TableName | None
    # The materialized views that an insert into it fires.
    views: tuple[TableName, ...]


def read_upstreams(node: Node) -> list[Upstream]:
    """Lists those that our user may see, whatever they feed."""
    upstreams = []
    for database, table, uuid, engine, engine_full, statement, *views in node.rows(
        "SELECT database, name, toString(uuid), engine, engine_full, create_table_query, "
        f"dependencies_database, dependencies_table FROM system.tables WHERE {IN_LOCAL_DATABASES} "
        f"AND (notEmpty(dependencies_table) OR engine IN {('MaterializedView', *_DESTINATION_AT)})"
    ):
        name, destination, arguments = TableName(database, table), None, tuple[str, ...]()
        if statement and engine == "MaterializedView":
            destination = _view_destination(name, uuid, statement)
        elif statement and (at := _DESTINATION_AT.get(engine)) is not None:
            arguments = tuple(map(unquote, parse_engine(engine_full).arguments))
            place = arguments[at : at + 2]
            if len(place) == 2:
                destination = TableName(place[0] or database, place[1])
            elif place:
                destination = TableName(database, place[0])
        fired = tuple(map(TableName, *views))
        upstreams.append(Upstream(node, name, engine, arguments, destination, fired))
    return upstreams


def upstream_of(tables: Iterable[TableName], upstreams: Collection[Upstream]) -> set[TableName]:
    """Returns the tables, and all that feed them in any number of steps, on any server."""
    fed_by = defaultdict(set)
    for upstream in upstreams:
        for name in filter(None, (upstream.destination, *upstream.views)):
            fed_by[name].add(upstream.name)
    found, pending = set[TableName](), set(tables)
    while pending:
        found |= pending
        pending = {source for name in pending for source in fed_by[name]} - found
    return found


def _view_destination(view: TableName, uuid: str, statement: str) -> TableName:
    if destination := parse_view(split_statement(statement)[1]).destination:
        database, _, table = (token.name or "" for token in tokens(destination))
        return TableName(database, table)
    return hidden_table_name(view, "" if uuid == NO_UUID else uuid)
