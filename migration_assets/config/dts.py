"""Reads the `dbList` of an Alibaba Cloud DTS task as entries of `tables`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from migration_assets.config.patterns import exact_pattern, whole_database
from migration_assets.config.row_sync import Ddl, Dml
from migration_assets.config.tables import TableSettings
from migration_assets.model.errors import UsageError
from migration_assets.model.table import TableName

_LEAD = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:dbList\s*=\s*)?(?=\{)", re.IGNORECASE)
_DML = {"none": (), "i": (Dml.INSERT,), "u": (Dml.UPDATE,), "d": (Dml.DELETE,)}
_DDL = {
    "ct": (Ddl.CREATE_TABLE,),
    "at": (Ddl.ADD_COLUMN, Ddl.RENAME_COLUMN, Ddl.MODIFY_COLUMN, Ddl.DROP_COLUMN, Ddl.COMMENT),
    "rt": (Ddl.RENAME_TABLE,),
    "tt": (Ddl.TRUNCATE_TABLE,),
    "dt": (Ddl.DROP_TABLE,),
    # Indexes, views, procedures and functions are not copied.
    **dict.fromkeys(("none", "ci", "di", "cv", "av", "dv", "cp", "ap", "dp", "cf", "af", "df"), ()),
}


class _Column(BaseModel):
    name: str = ""


class _Object(BaseModel):
    """A database or a table. An unknown key is refused, as it may change what is synchronized."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    name: str = ""
    all: bool
    dml_op: str = ""
    ddl_op: str = ""
    # The console's own notes.
    state: Any = None
    num: Any = None
    type: Any = None


class _Table(_Object):
    columns: dict[str, _Column] = Field(default={}, alias="Column")
    filter: str = ""
    primary_key: str = ""
    message_key: str = ""  # the sorting key
    part_key: str = ""  # the partition column
    partition_key: str = ""  # the sharding key


class _Database(_Object):
    tables: dict[str, _Table] = Field(default={}, alias="Table")


def is_db_list(file: Path) -> bool:
    """Says whether the file starts as a dbList does."""
    try:
        return _LEAD.match(file.read_bytes()) is not None
    except OSError:
        return False


def read_db_list(file: Path) -> list[dict[str, Any]]:
    """Returns the entries of `tables` that stand for a dbList."""
    text = _LEAD.sub(b"", file.read_bytes(), count=1)
    try:
        databases = TypeAdapter(dict[str, _Database]).validate_json(text)
        entries = [entry for item in databases.items() for entry in _entries(*item)]
        for entry in entries:
            TableSettings(**entry)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the list"
        raise UsageError(
            f"{file} is no dbList that can be converted. {place}: {first['msg']}."
        ) from None
    if not entries:
        raise UsageError(f"{file} lists no table.")
    return entries


def _entries(name: str, database: _Database) -> Iterator[dict[str, Any]]:
    target = database.name or name
    if database.all:
        yield _entry(whole_database(name), whole_database(target), database, database)
    for own, table in database.tables.items():
        names = TableName(name, own), TableName(target, table.name or own)
        entry = _entry(exact_pattern(names[0]), exact_pattern(names[1]), database, table)
        if not (table.all or table.columns):
            raise UsageError(f"{names[0]} has `all: false`, and lists no Column.")
        given = {
            "where": table.filter,
            "columns": [] if table.all else list(table.columns),
            "rename": {old: c.name for old, c in table.columns.items() if c.name not in ("", old)},
            "primary_key": table.primary_key,
            "order_by": table.message_key or table.primary_key,
            "partition_by": table.part_key,
            "shard_by": table.partition_key,
        }
        yield entry | {key: value for key, value in given.items() if value}


def _entry(name: str, to: str, database: _Database, own: _Object) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": name, **({"to": to} if to != name else {}), "sync": "rows"}
    for key, text, codes in (
        ("dml", own.dml_op or database.dml_op, _DML),
        ("ddl", own.ddl_op or database.ddl_op, _DDL),
    ):
        chosen = dict.fromkeys(code.strip().lower() for code in text.split(","))
        if text and (unknown := chosen.keys() - codes.keys()):
            raise UsageError(f"{key}_op of {name} has {min(unknown)!r}. Use {', '.join(codes)}.")
        if text:
            entry[key] = [kind.value for code in chosen for kind in codes[code]]
    return entry
