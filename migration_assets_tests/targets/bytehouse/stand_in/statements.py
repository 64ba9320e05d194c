"""Carries out ByteHouse's DDL and writes on ClickHouse."""

import re
import secrets
import threading
from contextlib import contextmanager

from migration_assets.clickhouse.sql.quoting import identifier, literal
from migration_assets.clickhouse.sql.text import first_brackets, key_items, split_list, unquote
from migration_assets_tests.targets.bytehouse.stand_in.catalogue import (
    check_unique_types,
    parse_create,
)
from migration_assets_tests.targets.bytehouse.stand_in.dialect import RefusalError

WORK_DATABASE = "stand_in"

_NAME = r"(`(?:[^`\\]|\\.)*`|\w+)"
_TABLE = rf"{_NAME}\.{_NAME}"
_FORMS = {
    "create_database": rf"CREATE DATABASE (?:IF NOT EXISTS )?{_NAME}",
    "drop_database": rf"DROP DATABASE (?:IF EXISTS )?{_NAME}",
    "create": rf"CREATE TABLE (IF NOT EXISTS )?{_TABLE}\s*(\(.*)",
    "drop": rf"DROP TABLE (?:IF EXISTS )?{_TABLE}(?: SYNC)?",
    "rename": rf"RENAME TABLE {_TABLE} TO {_TABLE}",
    "overwrite": rf"INSERT OVERWRITE (?:TABLE )?{_TABLE}\s*(.*)",
    "insert": rf"INSERT INTO {_TABLE}\s*(.*)",
    "delete": rf"DELETE FROM {_TABLE} (WHERE .*)",
    "alter": rf"ALTER TABLE {_TABLE} (.*)",
    "optimize": rf"OPTIMIZE TABLE {_TABLE}",
}
_SYNC = {"mutations_sync": 1, "allow_nondeterministic_mutations": 1}


class Statement:
    """`send(sql, settings)` reaches ClickHouse under the client's settings and query id."""

    def __init__(self, sql, send, tables, catalogue_lock: threading.Lock):
        self._sql, self._send, self._tables, self._lock = sql.strip(), send, tables, catalogue_lock

    def run(self):
        for method, form in _FORMS.items():
            if match := re.fullmatch(form, self._sql, re.DOTALL):
                return getattr(self, f"_{method}")(*match.groups())
        raise RefusalError(62, f"The stand-in knows no such statement: {self._sql[:40]}")

    def _find(self, database, table):
        name = unquote(database), unquote(table)
        if name not in self._tables:
            raise RefusalError(60, f"Table {identifier(*name)} doesn't exist")
        return identifier(*name), self._tables[name]

    def _create_database(self, _):
        self._send(self._sql)

    def _drop_database(self, database):
        self._send(self._sql)
        with self._lock:
            for name in [name for name in self._tables if name[0] == unquote(database)]:
                del self._tables[name]

    def _create(self, if_absent, database, name, rest):
        key = unquote(database), unquote(name)
        _, declarations, storage = first_brackets(rest)
        table, shape = parse_create(declarations, re.sub(r"^ENGINE\s*=", "", storage))
        with self._lock:
            if if_absent and key in self._tables:
                return
            self._send(f"CREATE TABLE {identifier(*key)} {shape}")
            try:
                self._check_unique(identifier(*key), table)
            except RefusalError:
                self._send(f"DROP TABLE {identifier(*key)}")
                raise
            self._read_back(key, table)
            self._tables[key] = table

    def _check_unique(self, name, table):
        if key := key_items(table.clauses.get("UNIQUE KEY", "")):
            items = [*key, table.version or "0"]
            asked = ", ".join(f"toTypeName(groupArray(tuple({item})))" for item in items)
            [types] = self._send(f"SELECT {asked} FROM {name}")
            *key_types, version_type = (kind[len("Array(Tuple(") : -2] for kind in types)
            check_unique_types(key_types, version_type)

    def _read_back(self, key, table):
        database, name = map(literal, key)
        rows = self._send(
            "SELECT name, type, default_kind, default_expression, comment, (SELECT toString(uuid) "
            f"FROM system.tables WHERE database = {database} AND name = {name}) FROM "
            "system.columns "
            f"WHERE database = {database} AND table = {name} ORDER BY position"
        )
        table.columns, table.uuid = [row[:-1] for row in rows], rows[0][-1]

    def _drop(self, database, name):
        self._send(self._sql)
        with self._lock:
            self._tables.pop((unquote(database), unquote(name)), None)

    def _rename(self, *names):
        old, new = (tuple(map(unquote, names[start : start + 2])) for start in (0, 2))
        with self._lock:
            self._send(self._sql)
            self._tables[new] = self._tables.pop(old)

    def _optimize(self, database, name):
        sql_name, _ = self._find(database, name)
        self._send(f"OPTIMIZE TABLE {sql_name} FINAL")

    def _delete(self, database, name, condition):
        sql_name, table = self._find(database, name)
        if not table.identity:
            raise RefusalError(48, "DELETE FROM needs a unique table")
        self._send(f"ALTER TABLE {sql_name} DELETE {condition}", _SYNC)

    def _alter(self, database, name, command):
        sql_name, table = self._find(database, name)
        if command.startswith("MOVE PARTITION"):
            raise RefusalError(48, "MOVE PARTITION TO TABLE is not supported")
        if origin := re.fullmatch(rf"(?:REPLACE|ATTACH) (PARTITION .*) FROM {_TABLE}", command):
            other_name, other = self._find(origin[2], origin[3])
            if table.identity or other.identity:
                raise RefusalError(48, "Unique tables cannot replace or attach partitions")
            self._send(self._sql)
            self._send(f"ALTER TABLE {other_name} DROP {origin[1]}")  # the parts move
            return
        if clause := re.fullmatch(r"(?:MODIFY|REMOVE) (TTL|COMMENT) ?(.*)", command):
            table.set_clause(*clause.groups())
            return
        if column := re.fullmatch(r"((?:ADD|MODIFY) COLUMN (?:IF NOT EXISTS )?)(.*)", command):
            command = column[1] + table.declare(column[2])
        self._send(f"ALTER TABLE {sql_name} {command}", _SYNC)
        with self._lock:
            self._read_back((unquote(database), unquote(name)), table)

    def _insert(self, database, name, rows):
        sql_name, table = self._find(database, name)
        with table.lock:
            self._write(sql_name, table, rows)

    def _overwrite(self, database, name, rows):
        """Without PARTITION it replaces everything. With it, other rows are dropped silently."""
        sql_name, table = self._find(database, name)
        partitions = None
        if rows.startswith("PARTITION"):
            _, listed, rows = first_brackets(rows)
            partitions = split_list(listed)
            if not partitions or any(re.match(r"ID\b|\*", value) for value in partitions):
                raise RefusalError(62, "Only partition values are known to work")
        with table.lock, self._temporary(f"AS {sql_name}") as fresh:
            self._write(fresh, table, rows)
            if partitions is None:
                ids = self._send(
                    f"SELECT _partition_id FROM {fresh} UNION DISTINCT "
                    f"SELECT _partition_id FROM {sql_name}"
                )
                partitions = [f"ID {literal(key)}" for (key,) in ids]
            if commands := [f"REPLACE PARTITION {value} FROM {fresh}" for value in partitions]:
                self._send(
                    f"ALTER TABLE {sql_name} {', '.join(commands)}",
                    {"allow_replace_partition_from_empty_source": 1},
                )

    def _write(self, sql_name, table, rows):
        if table.identity:
            self._upsert(sql_name, table, rows)
        else:
            self._send(f"INSERT INTO {sql_name} {rows}")
        if ttl := table.clauses.get("TTL"):
            due = self._send(f"SELECT DISTINCT _partition_id FROM {sql_name} WHERE {ttl} <= now()")
            for (key,) in due:
                self._send(f"ALTER TABLE {sql_name} DROP PARTITION ID {literal(key)}")

    def _upsert(self, sql_name, table, rows):
        """A row wins if its version is not below the stored one. A winner may be a deletion."""
        stored = ", ".join(identifier(c[0]) for c in table.columns if c[2] != "ALIAS")
        declared = ", ".join(" ".join([identifier(c[0]), *c[1:4]]) for c in table.columns)
        key = f"toString(tuple({', '.join(table.identity)}))"
        with self._temporary(f"({declared}, _delete_flag_ UInt8) ENGINE = Log") as arrived:
            listed = "" if rows.startswith("(") else f"({stored}) "
            self._send(f"INSERT INTO {arrived} {listed}{rows}", {"max_insert_threads": 1})
            contest = (
                f"SELECT {stored}, _delete_flag_, 1 + rowNumberInAllBlocks() AS _arrival "
                f"FROM {arrived} UNION ALL SELECT {stored}, 0, 0 FROM {sql_name}"
            )
            winners = (
                f"ENGINE = Memory AS SELECT *, {key} AS _key FROM (SELECT * FROM ({contest}) "
                f"ORDER BY {table.version or 'NULL'} DESC, _arrival DESC LIMIT 1 BY {key}) "
                "WHERE _arrival > 0"
            )
            with self._temporary(winners, {"max_threads": 1}) as won:
                replaced = f"WHERE {key} IN (SELECT _key FROM {won})"
                if self._send(f"SELECT 1 FROM {sql_name} {replaced} LIMIT 1"):
                    self._send(f"ALTER TABLE {sql_name} DELETE {replaced}", _SYNC)
                self._send(
                    f"INSERT INTO {sql_name} ({stored}) SELECT {stored} FROM {won} "
                    "WHERE NOT _delete_flag_",
                    {"insert_allow_materialized_columns": 1},
                )

    @contextmanager
    def _temporary(self, shape, settings=None):
        name = f"{WORK_DATABASE}.t{secrets.token_hex(8)}"
        try:
            self._send(f"CREATE TABLE {name} {shape}", settings)
            yield name
        finally:
            self._send(f"DROP TABLE IF EXISTS {name}")
