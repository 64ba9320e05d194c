"""Tables as MySQL defines them."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from migration_assets.model.table import TableName
from migration_assets.sources.mysql.columns import MySqlColumn
from migration_assets.sources.mysql.connection import UTC_ZONE, Row, Server
from migration_assets.sources.mysql.quoting import literals

_UNORDERED = ("FULLTEXT", "SPATIAL", "HASH", "VECTOR")


@dataclass(frozen=True)
class MySqlTable:
    name: TableName
    kind: str
    engine: str
    comment: str
    columns: tuple[MySqlColumn, ...]
    # The primary key, or else a unique one with no NULLs.
    key: tuple[str, ...] = ()
    # Columns with which some ordered index starts.
    indexed: frozenset[str] = frozenset()
    # What acts on writes. Constraints are CHECKs and foreign keys.
    unique_keys: tuple[tuple[str, ...], ...] = ()
    constraints: tuple[str, ...] = ()
    triggers: tuple[str, ...] = ()
    # Of the sessions that read its rows.
    time_zone: str = UTC_ZONE
    # Estimates, which say nothing of the definition.
    rows: int = field(default=0, compare=False)
    bytes: int = field(default=0, compare=False)

    def column(self, name: str) -> MySqlColumn | None:
        """MySQL's column names ignore letter case."""
        return next((c for c in self.columns if c.name.lower() == name.lower()), None)


def read_tables(server: Server, names: Collection[TableName]) -> dict[TableName, MySqlTable]:
    # MariaDB quotes a default that is text, so there NULL is the word for none.
    expressions = (
        "NULLIF(BINARY column_default, 'NULL'), generation_expression"
        if server.is_mariadb
        else "column_default, ''"
    )
    columns = _by_table(
        server,
        names,
        "column_name, ordinal_position, data_type, column_type, is_nullable, character_set_name, "
        f"extra, column_comment, {expressions} FROM information_schema.columns",
        "ORDER BY ordinal_position",
    )
    indexes = _by_table(
        server,
        names,
        "index_name, non_unique, IF(sub_part IS NULL, IFNULL(column_name, ''), ''), column_name, "
        "nullable, index_type FROM information_schema.statistics",
        "ORDER BY seq_in_index",
    )
    constraints = _by_table(
        server,
        names,
        "constraint_name FROM information_schema.table_constraints",
        "AND constraint_type IN ('CHECK', 'FOREIGN KEY') ORDER BY 3",
    )
    triggers = _by_table(
        server,
        names,
        "trigger_name FROM information_schema.triggers",
        "ORDER BY 3",
        ("event_object_schema", "event_object_table"),
    )
    tables = _by_table(
        server,
        names,
        "table_type, engine, table_comment, table_rows, data_length FROM information_schema.tables",
    )
    return {
        name: MySqlTable(
            name,
            kind,
            engine or "",
            comment or "",
            tuple(_column(*row) for row in columns[name]),
            *_keys([part for *part, kind in indexes[name] if kind not in _UNORDERED]),
            unique_keys=_unique_keys(indexes[name]),
            constraints=tuple(own for (own,) in constraints[name]),
            triggers=tuple(own for (own,) in triggers[name]),
            rows=rows or 0,
            bytes=size or 0,
        )
        for name, [(kind, engine, comment, rows, size)] in tables.items()
    }


def _by_table(
    server: Server,
    names: Collection[TableName],
    selection: str,
    ending: str = "",
    keys: tuple[str, str] = ("table_schema", "table_name"),
) -> dict[TableName, list[Row]]:
    found: dict[TableName, list[Row]] = defaultdict(list)
    wanted = set(names)
    for database in {name.database for name in wanted}:
        tables = literals(name.table for name in wanted if name.database == database)
        for row in server.rows(
            f"SELECT {', '.join(keys)}, {selection} "
            f"WHERE {keys[0]} IN {literals([database])} AND {keys[1]} IN {tables} {ending}"
        ):
            # MySQL 8 gives some of its own text as bytes. Names here may match in any case.
            text = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in row]
            if text[0] == database and (name := TableName(*text[:2])) in wanted:
                found[name].append(tuple(text[2:]))
    return found


def _column(
    name: str,
    ordinal: int,
    data_type: str,
    declared: str,
    nullable: str,
    charset: str | None,
    extra: str,
    comment: str,
    default: str | None,
    generated_as: str | None,
) -> MySqlColumn:
    return MySqlColumn(
        name=name,
        position=ordinal - 1,
        data_type=data_type.lower(),
        declared=re.sub(r" /\*.*\*/$", "", declared),
        is_nullable=nullable == "YES",
        charset=charset or "",
        extra=extra,
        comment=comment,
        default=default,
        generated_as=generated_as or "",
    )


def _unique_keys(parts: list[Row]) -> tuple[tuple[str, ...], ...]:
    by_index: dict[str, list[str]] = defaultdict(list)
    for index, repeats, _, column, *_ in parts:
        if not int(repeats):
            by_index[index].append(column or "an expression")
    return tuple(sorted(map(tuple, by_index.values())))


def _keys(parts: list[list[Any]]) -> tuple[tuple[str, ...], frozenset[str]]:
    by_index: dict[str, list[Row]] = defaultdict(list)
    for index, *part in parts:
        by_index[index].append(tuple(part))
    unique = [
        tuple(column for _, _, column, _ in by_index[index])
        for index in sorted(by_index, key=lambda index: (index != "PRIMARY", index))
        if all(
            not int(repeats) and column and not null for repeats, _, column, null in by_index[index]
        )
    ]
    return next(iter(unique), ()), frozenset(parts[0][1] for parts in by_index.values()) - {""}
