"""Tables as MySQL defines them."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from migration_assets.model.table import TableName
from migration_assets.sources.mysql.columns import MySqlColumn
from migration_assets.sources.mysql.connection import Row, Server
from migration_assets.sources.mysql.quoting import literals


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
    # Estimates, which say nothing of the definition.
    rows: int = field(default=0, compare=False)
    bytes: int = field(default=0, compare=False)

    def column(self, name: str) -> MySqlColumn | None:
        """MySQL's column names ignore letter case."""
        return next((c for c in self.columns if c.name.lower() == name.lower()), None)


def read_tables(server: Server, names: Collection[TableName]) -> dict[TableName, MySqlTable]:
    columns = _by_table(
        server,
        names,
        "column_name, ordinal_position, data_type, column_type, is_nullable, character_set_name, "
        "extra, column_comment FROM information_schema.columns",
        "ORDER BY ordinal_position",
    )
    indexes = _by_table(
        server,
        names,
        "index_name, non_unique, IF(sub_part IS NULL, IFNULL(column_name, ''), ''), column_name, "
        "nullable FROM information_schema.statistics",
        "AND index_type NOT IN ('FULLTEXT', 'SPATIAL', 'HASH', 'VECTOR') ORDER BY seq_in_index",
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
            *_keys(indexes[name]),
            rows=rows or 0,
            bytes=size or 0,
        )
        for name, [(kind, engine, comment, rows, size)] in tables.items()
    }


def _by_table(
    server: Server, names: Collection[TableName], selection: str, ending: str = ""
) -> dict[TableName, list[Row]]:
    found: dict[TableName, list[Row]] = defaultdict(list)
    wanted = set(names)
    for database in {name.database for name in wanted}:
        tables = literals(name.table for name in wanted if name.database == database)
        for row in server.rows(
            f"SELECT table_schema, table_name, {selection} "
            f"WHERE table_schema IN {literals([database])} AND table_name IN {tables} {ending}"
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
    )


def _keys(parts: list[Row]) -> tuple[tuple[str, ...], frozenset[str]]:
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
