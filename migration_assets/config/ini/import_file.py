"""The import script's file."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from migration_assets.config.ini import shared
from migration_assets.config.ini.lines import IniFile, items, one_of
from migration_assets.config.ini.shared import Document
from migration_assets.config.patterns import parse_pattern
from migration_assets.config.staged import codec_named, encoding_named, file_format
from migration_assets.model.table import TableName

T = TypeVar("T")

OWN_KEYS = (
    *("debug", "bytehouse_host", "bytehouse_port", "bytehouse_username", "bytehouse_password"),
    *("virtual_warehouse", "s3_database_name", "database_table_name", "s3_database_path"),
    *("table_paths", "table_insert_models", "table_settings", "s3_table_format"),
    *("s3_table_suffix", "target_type", "missing_columns"),
    *("file_header", "file_encoding", "ambiguous_times", "null_collections"),
    *(f"bytehouse_{name}" for name in shared.CONNECTION_KEYS),
)

_BYTEHOUSE_PORT = 19000
_MODES = {"into": "append", "nil": "append", "overwrite": "overwrite"}
_BYTEHOUSE_SETTINGS = ("optimize_unique_table_write", "exchange_source_pipeline_threads")
_FOR_TABLE = re.compile(r"([^.:=/]+)\.([^:=]+?)\s*::?(.*)")


@dataclass(frozen=True)
class _PerTable(Generic[T]):
    """A value for all tables, values for single ones, or both."""

    common: T | None
    own: dict[TableName, T]

    def of(self, name: TableName) -> T | None:
        return self.own.get(name, self.common)


def import_document(file: IniFile) -> Document:
    return {
        "source": {"type": "staged"},
        "staging": {**shared.staging(file), "layout": "vendor"},
        "target": _target(file),
        "tables": _tables(file),
        "retries": shared.retries(file, 1),
        "dry_run": file.flag("debug"),
        "resume": not file.flag("empty_status"),
    }


def _target(file: IniFile) -> Document:
    host, *others = file.get("bytehouse_host", shared.hosts, None)
    if others:
        raise file.error("bytehouse_host", "bytehouse_host takes one host")
    port = file.number("bytehouse_port", _BYTEHOUSE_PORT, 1, 65535)
    implied = "bytehouse" if port == _BYTEHOUSE_PORT or ".bytehouse." in host else "clickhouse"
    kind = file.get("target_type", one_of({k: k for k in ("bytehouse", "clickhouse")}), implied)
    target = {
        "type": kind,
        "host": host,
        "user": file.text("bytehouse_username", "bytehouse" if kind == "bytehouse" else "default"),
        **shared.connection(file, "bytehouse", port),
        "limits": shared.limits(file, 1),
    }
    if kind == "clickhouse":
        for name in _BYTEHOUSE_SETTINGS:
            target["query_settings"].pop(name, None)
        return target
    if target.pop("protocol") != "native":
        raise file.error("bytehouse_port", "ByteHouse is reached on its native port, 19000")
    return target | {
        "password": file.text("bytehouse_password", None),
        "virtual_warehouse": file.text("virtual_warehouse"),
        "scratch_database": file.text("s3_database_name"),
    }


def _tables(file: IniFile) -> list[Document]:
    listed = file.get("database_table_name", _listed, None)
    folders = file.get("s3_database_path", _folders)

    def per_table(key: str, parse: Callable[[str], T]) -> _PerTable[T]:
        return file.get(key, lambda text: _per_table(text, parse, listed))

    modes = per_table("table_insert_models", one_of(_MODES))
    formats = per_table("s3_table_format", file_format)
    paths = per_table("table_paths", str)
    settings = per_table("table_settings", shared.query_settings)
    missing = per_table("missing_columns", items)
    reading: dict[str, _PerTable[Any]] = {
        "header": per_table("file_header", one_of({"1": True, "0": False})),
        "encoding": per_table("file_encoding", encoding_named),
        "ambiguous_times": per_table("ambiguous_times", one_of({k: k for k in ("stop", "accept")})),
        "null_collections": per_table(
            "null_collections", one_of({k: k for k in ("stop", "empty")})
        ),
    }
    singled_out = [*modes.own, *formats.own, *paths.own, *settings.own, *missing.own]
    singled_out += [name for values in reading.values() for name in values.own]
    entries = []
    for name in dict.fromkeys([*listed, *singled_out]):
        folder = folders.get(name.database, name.database)
        entries.append(
            {
                "name": shared.pattern(folder, name.table),
                "to": shared.pattern(*name) if folder != name.database else "",
                "mode": modes.of(name) or "append",
                "format": formats.of(name),
                "compression": file.get("data_compression_method", codec_named, "auto"),
                "path": paths.of(name),
                "query_settings": (settings.common or {}) | (settings.of(name) or {}),
                "exclude_columns": missing.of(name),
                **{key: values.of(name) for key, values in reading.items()},
            }
        )
    return entries


def _listed(text: str) -> list[TableName]:
    names = []
    for item in items(text, ";") or [""]:
        database, *tables = items(item, ":") or [""]
        if len(tables) != 1 or not items(tables[0]):
            raise ValueError("expected db1:table1,table2;db2:table3")
        for table in items(tables[0]):
            found = parse_pattern(shared.pattern(database, table))
            names.append(TableName(found.database.text, found.table.text))
    return names


def _folders(text: str) -> dict[str, str]:
    pairs = [items(item, ":") for item in items(text, ",;")]
    if any(len(pair) != 2 or not pair[1].strip("/") for pair in pairs):
        raise ValueError("expected db1:folder1,db2:folder2")
    return {database: folder.strip("/") for database, folder in pairs}


def _per_table(text: str, parse: Callable[[str], T], listed: list[TableName]) -> _PerTable[T]:
    """After `db.table:`, the items that name no table belong to that one."""
    known, texts = set(listed), dict[TableName | None, list[str]]()
    name: TableName | None = None
    for item in items(text, ",;"):
        if match := _FOR_TABLE.fullmatch(item):
            name = TableName(match[1].strip("` "), match[2].strip("` "))
            if known.isdisjoint([name, TableName(name.database, "*")]):
                raise ValueError(f"{name} is not in database_table_name")
        texts.setdefault(name, []).append(match[3].strip() if match else item)
    values = {name: parse(",".join(own)) for name, own in texts.items()}
    return _PerTable(values.get(None), {name: own for name, own in values.items() if name})
