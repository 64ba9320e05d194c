"""CnchMergeTree tables: their rules, the MergeTree behind each, and the `cnch_*` system tables."""

import re
import threading
from dataclasses import dataclass, field

from migration_assets.clickhouse.definition import ttl_rules
from migration_assets.clickhouse.sql.quoting import identifier, literal
from migration_assets.clickhouse.sql.text import (
    first_brackets,
    key_items,
    same_expressions,
    split_clauses,
    split_list,
    tokens,
)
from migration_assets_tests.targets.bytehouse.stand_in.dialect import (
    BITMAP_STATE,
    RefusalError,
    check_type,
)

_CLAUSES = (
    *("PARTITION BY", "CLUSTER BY", "PRIMARY KEY", "ORDER BY", "UNIQUE KEY", "SAMPLE BY"),
    *("TTL", "SETTINGS", "COMMENT"),
)
_COLUMN_CLAUSES = ("KV", "DEFAULT", "MATERIALIZED", "ALIAS", "EPHEMERAL", "COMMENT", "CODEC", "TTL")
_SHARED_SETTINGS = ("index_granularity", "allow_nullable_key")
_OWN_SETTINGS = ("partition_level_unique_keys", "cnch_vw_default", "cnch_vw_write")
_KEY_TYPE = re.compile(
    r"(LowCardinality\()?(String|U?Int(8|16|32|64)\b|Decimal\((\d|1[0-8]),|Date|Time\b)"
)
_VERSION_TYPE = re.compile(r"U?Int(8|16|32|64)$|Date$|DateTime")
_INTERVALS = re.compile(r"(\s*\+\s*(toInterval\w+\(\d+\)|INTERVAL \d+ \w+))*$")


@dataclass
class CnchTable:
    version: str
    clauses: dict
    kv_maps: set = field(default_factory=set)
    uuid: str = ""
    # Name, type, default kind, default expression and comment, in ClickHouse's terms.
    columns: list = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def identity(self):
        """What two rows share if one replaces the other; empty for a table with no unique key."""
        key = key_items(self.clauses.get("UNIQUE KEY", ""))
        return key and [*key_items(self.clauses.get("PARTITION BY", "")), *key]

    def declare(self, text):
        """Notes a column's declaration, and returns ClickHouse's."""
        name = tokens(text)[0]
        clauses = split_clauses(text[name.end :], _COLUMN_CLAUSES)
        kind = clauses.pop("")
        check_type(kind)
        if name.name == "_delete_flag_":
            raise RefusalError(44, "Column _delete_flag_ is reserved")
        if name.text in ("INDEX", "PROJECTION") or {"TTL", "EPHEMERAL"} & clauses.keys():
            raise RefusalError(48, f"Not known to be supported: {text}")
        if re.search(r"(?<!Simple)AggregateFunction", kind):
            raise RefusalError(48, "Aggregate states are not byte-compatible with ClickHouse's")
        if clauses.pop("KV", None) is not None:
            self.kv_maps.add(name.name)
        elif kind.startswith("Map(") and re.search(r"Tuple|Map\(", kind[4:]):
            raise RefusalError(36, f"A byte map cannot be {kind}")
        rest = (f"{keyword} {value}" for keyword, value in clauses.items())
        return " ".join([name.text, kind.replace("BitMap64", BITMAP_STATE), *rest])

    def set_clause(self, keyword, text):
        clauses = {key: value for key, value in (self.clauses | {keyword: text}).items() if value}
        _check_ttl(clauses)
        self.clauses = clauses

    def definition(self, name):
        columns = ", ".join(
            " ".join([identifier(column), _shown(kind), *details[:2]]).strip()
            + (" KV" if column in self.kv_maps else "")
            for column, kind, *details in self.columns
        )
        clauses = " ".join(f"{key} {self.clauses[key]}" for key in _CLAUSES if key in self.clauses)
        return (
            f"CREATE TABLE {identifier(*name)} UUID '{self.uuid}' ({columns}) "
            f"ENGINE = CnchMergeTree({self.version}) {clauses}"
        )


def parse_create(declarations, storage):
    """The table, and what follows its name in ClickHouse's CREATE."""
    clauses = split_clauses(storage, _CLAUSES)
    engine, version, _ = first_brackets(clauses.pop(""))
    if engine != "CnchMergeTree":
        raise RefusalError(56, f"Unknown table engine {engine}")
    if version and "UNIQUE KEY" not in clauses:
        raise RefusalError(36, "Only a unique table has a version column")
    table = CnchTable(version, clauses)
    columns = ", ".join(map(table.declare, split_list(declarations)))
    _check_ttl(clauses)
    settings = ["max_bytes_to_merge_at_max_space_in_pool = 0"]
    for setting in split_list(clauses.get("SETTINGS", "")):
        if (name := tokens(setting)[0].text) not in (*_SHARED_SETTINGS, *_OWN_SETTINGS):
            raise RefusalError(115, f"Unknown setting {name} for storage CnchMergeTree")
        settings += [setting] if name in _SHARED_SETTINGS else []
    keys = ("PARTITION BY", "PRIMARY KEY", "ORDER BY", "SAMPLE BY")
    shared = " ".join(f"{key} {clauses[key]}" for key in keys if key in clauses)
    return table, f"({columns}) ENGINE = MergeTree {shared} SETTINGS {', '.join(settings)}"


def check_unique_types(key_types, version_type):
    for kind in key_types:
        if not _KEY_TYPE.match(kind):
            raise RefusalError(44, f"{kind} cannot be part of a unique key")
    if len(key_types) > 10:
        raise RefusalError(36, "A unique key has at most 10 fields")
    if version_type and not _VERSION_TYPE.match(version_type):
        raise RefusalError(169, f"{version_type} cannot be a version column")


def _check_ttl(clauses):
    for rule in ttl_rules(clauses.get("TTL", "")):
        start = _INTERVALS.sub("", rule.text, count=1)
        if not any(same_expressions(start, k) for k in key_items(clauses.get("PARTITION BY", ""))):
            raise RefusalError(450, f"TTL must follow from the partition key: {rule.text}")


def _shown(kind):
    return kind.replace(BITMAP_STATE, "BitMap64")


def _values(columns, rows):
    structure = ", ".join(f"{column} String" for column in columns)
    listed = ", ".join(f"({', '.join(map(literal, row))})" for row in [["-"] * len(columns), *rows])
    return f"SELECT * FROM values('{structure}', {listed}) WHERE database != '-'"


def cnch_tables(tables):
    rows = [(*name, table.uuid, table.definition(name)) for name, table in tables.items()]
    return _values(("database", "name", "uuid", "definition"), rows)


def cnch_columns(tables):
    """In no useful order, since the real one has no `position`."""
    rows = [
        (*name, column, _shown(kind), *details)
        for name, table in tables.items()
        for column, kind, *details in sorted(table.columns, reverse=True)
    ]
    details = ("default_kind", "default_expression", "comment")
    return _values(("database", "table", "name", "type", *details), rows)


CNCH_PARTS_INFO = (
    "SELECT database, table, partition_id, any(partition) AS partition, "
    "count() AS total_parts_number, sum(bytes_on_disk) AS total_parts_size, "
    "sum(rows) AS total_rows_count, max(data_version) AS last_update_time "
    "FROM system.parts WHERE active GROUP BY database, table, partition_id"
)
