"""The DDL for a table that the target lacks, or whose source has been altered."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from migration_assets.clickhouse.definition import column_sql, create_sql, ttl_rules
from migration_assets.clickhouse.definition_items import element_sql
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.sql_text import key_items, unquote
from migration_assets.clickhouse.topology import Shard
from migration_assets.config.servers import ClickHouseTargetSettings
from migration_assets.config.tables import TableSettings
from migration_assets.model.cdc import ROW_ID
from migration_assets.model.definitions import ELEMENT_KINDS, Kind
from migration_assets.model.errors import AccessError, MigrationError
from migration_assets.model.hashing import short_hash
from migration_assets.model.plan import Design
from migration_assets.model.table import Table, TableName
from migration_assets.targets.base import ColumnChanges, ItemChange

# Stands for the two arguments that differ from node to node, since DDL goes to each in turn.
_REPLICA_ARGUMENTS = "/<shard>', '<replica>'"
# Otherwise parts keep the expiry times of the old TTL, and are dropped by those.
_RECOMPUTE_TTL = " SETTINGS materialize_ttl_after_modify = 1"
_NOTHING_TO_REMOVE = re.compile(r"doesn't have [^,]*, cannot remove")


def execute_ddl(statement: str, shard: int, node: Node) -> None:
    """Runs a statement that replication, or an interrupted run, may have applied already."""
    try:
        node.execute(for_node(statement, shard, node), {"mutations_sync": 1})
    except MigrationError as error:
        # REMOVE has no IF EXISTS.
        if not _NOTHING_TO_REMOVE.search(str(error)):
            raise


def for_node(statement: str, shard: int, node: Node) -> str:
    replica = literal(f"{node.address.host}_{node.address.port}")
    return statement.replace(_REPLICA_ARGUMENTS, f"/{shard + 1}', {replica}", 1)


class Designer:
    def __init__(
        self, node: Node, settings: ClickHouseTargetSettings, shards: Callable[[str], list[Shard]]
    ) -> None:
        self._node, self._settings, self._shards = node, settings, shards

    def design(self, wanted: Table, entry: TableSettings) -> Design:
        notes: list[str] = []
        table = self._without_foreign_storage(wanted, entry, notes)
        table = self._without_unknown_settings(table, entry, notes)
        cluster = self._settings.cluster
        shards = self._shards(cluster)
        if cluster:
            table = replace(table, stored_in=_local_name(table), shard_by=_sharding_key(table))
        else:
            table = replace(table, stored_in=table.name, shard_by="")
        replicated = self._settings.replicated
        if replicated is None:
            replicated = any(len(shard.replicas) > 1 for shard in shards)
        replicated = replicated and table.engine.has_parts
        engine = self._replicated_engine(table) if replicated else str(table.engine)
        if entry.engine and table.engine.replicated:
            engine, replicated = entry.engine, True
        elif wanted.engine.replicated and not replicated:
            notes.append("The target is not replicated. Set target.replicated if it should be.")
        table = replace(
            table,
            engine=replace(table.engine, replicated=replicated),
            cluster=cluster,
            shards=len(shards),
        )
        statements = [
            f"CREATE DATABASE IF NOT EXISTS {identifier(table.name.database)}",
            create_sql(table, engine),
        ]
        if cluster:
            arguments = ", ".join(map(literal, (cluster, *table.stored_in)))
            statements.append(
                f"CREATE TABLE IF NOT EXISTS {identifier(*table.name)} "
                f"AS {identifier(*table.stored_in)}\n"
                f"ENGINE = Distributed({arguments}, {table.shard_by})"
            )
        return Design(table, tuple(statements), tuple(notes))

    def _replicated_engine(self, table: Table) -> str:
        """The path is new: under the source's, the target would join production as a replica."""
        token = short_hash(self._node.identity, *table.stored_in)
        arguments = [f"'/clickhouse/migrated/{token}{_REPLICA_ARGUMENTS}", *table.engine.arguments]
        return f"Replicated{table.engine.name}({', '.join(arguments)})"

    def _without_foreign_storage(
        self, table: Table, entry: TableSettings, notes: list[str]
    ) -> Table:
        """A disk setting could point the target at the source's own bucket."""
        settings = dict(table.settings)
        policy = unquote(settings.get("storage_policy", "default"))
        if "disk" in settings.keys() - entry.table_settings.keys():
            del settings["disk"]
            notes.append(
                "The source's `disk` setting is left out. Set storage_policy to choose one."
            )
        elif entry.storage_policy is None and policy != "default" and policy not in self._policies:
            del settings["storage_policy"]
            notes.append(f"The target has no storage policy {policy!r}, so it uses its default.")
        elif entry.storage_policy in (None, policy):
            return table
        if entry.ttl is None and any(rule.moves_parts for rule in ttl_rules(table.ttl)):
            notes.append("TTL rules that move parts between the source's disks are left out.")
            kept = [rule.text for rule in ttl_rules(table.ttl) if not rule.moves_parts]
            table = replace(table, ttl=", ".join(kept))
        return replace(table, settings=settings)

    def _without_unknown_settings(
        self, table: Table, entry: TableSettings, notes: list[str]
    ) -> Table:
        if not table.engine.has_parts:
            return table
        unknown = sorted(table.settings.keys() - self._table_settings - entry.table_settings.keys())
        if unknown:
            notes.append(
                f"Settings that the target does not know are left out: {', '.join(unknown)}."
            )
        return replace(
            table, settings={k: v for k, v in table.settings.items() if k not in unknown}
        )

    @cached_property
    def _table_settings(self) -> set[str]:
        return {row[0] for row in self._node.rows("SELECT name FROM system.merge_tree_settings")}

    @cached_property
    def _policies(self) -> set[str]:
        try:
            return {
                row[0] for row in self._node.rows("SELECT policy_name FROM system.storage_policies")
            }
        except AccessError:
            return set()


def alter_statements(table: Table, changes: ColumnChanges) -> tuple[str, ...]:
    statements = []
    # The local table goes last, because it is the one that `describe` reads.
    for name in dict.fromkeys((table.name, table.stored_in)):
        alter = f"ALTER TABLE {identifier(*name)}"
        statements += [
            f"{alter} RENAME COLUMN IF EXISTS {identifier(old)} TO {identifier(new)}"
            for old, new in changes.renamed.items()
        ]
        statements += [
            f"{alter} MODIFY COLUMN {identifier(column)} {wider}"
            for column, wider in changes.widened.items()
        ]
        for column in changes.added:
            shown = column if name == table.stored_in else replace(column, ttl="", settings="")
            statements.append(f"{alter} ADD COLUMN IF NOT EXISTS {column_sql(shown)}")
        statements += [f"{alter} DROP COLUMN IF EXISTS {identifier(c)}" for c in changes.dropped]
        statements += [
            f"{alter} COMMENT COLUMN {identifier(column)} {literal(text)}"
            for column, text in changes.comments.items()
        ]
        if changes.comment is not None:
            statements.append(f"{alter} MODIFY COMMENT {literal(changes.comment)}")
        if changes.materialized and name == table.stored_in:
            # Before 24.2, MATERIALIZE COLUMN would overwrite stored values with the default.
            values = ", ".join(f"{c} = {c}" for c in map(identifier, changes.materialized))
            statements.append(f"{alter} UPDATE {values} WHERE 1")
        for change in changes.items:
            if name == table.stored_in or change.item.kind not in (Kind.TTL, *ELEMENT_KINDS):
                is_ttl = change.item.kind is Kind.TTL and change.text and not table.lacks
                statements.append(f"{alter} {_command(change)}{_RECOMPUTE_TTL if is_ttl else ''}")
    return tuple(statements)


def _command(change: ItemChange) -> str:
    (kind, name), text, old, new = change.item, change.text, change.old, change.new
    quoted = identifier(name)
    if kind in ELEMENT_KINDS:
        element = element_sql(change.item, text).removeprefix(kind.upper())
        keyword = kind.upper()
        return (
            f"ADD {keyword} IF NOT EXISTS{element}"
            if text
            else f"DROP {keyword} IF EXISTS {quoted}"
        )
    if kind is Kind.COMMENT:
        return f"{f'COMMENT COLUMN {quoted}' if name else 'MODIFY COMMENT'} {literal(text)}"
    if kind is Kind.COLUMN_ORDER:
        return ", ".join(
            f"MODIFY COLUMN {identifier(column.name)} {column.declared_type or column.type} "
            + (f"AFTER {identifier(previous)}" if previous else "FIRST")
            for column, previous in change.moves
        )
    if not old and not new:
        return f"MODIFY TTL {text}" if text else "REMOVE TTL"
    if not new:
        return f"DROP COLUMN IF EXISTS {quoted}"
    if not old:
        return f"ADD COLUMN IF NOT EXISTS {column_sql(new)}"
    if not text:
        removed = old.default_kind if kind is Kind.DEFAULT else kind.upper()
        return f"MODIFY COLUMN {quoted} REMOVE {removed}"
    clause = {
        Kind.COLUMN: f"{new.type} {new.default_kind} {new.default}",
        Kind.TIME_ZONE: new.type,
        Kind.TTL: f"{new.type} TTL {text}",
    }.get(kind, f"{new.declared_type or new.type} {text}")
    return f"MODIFY COLUMN {quoted} {clause}"


def _local_name(table: Table) -> TableName:
    if table.stored_in != table.name:
        return table.stored_in
    return TableName(table.name.database, f"{table.name.table}_local")


def _sharding_key(table: Table) -> str:
    """Rows that merge with each other must meet on one shard."""
    is_random = table.shard_by.startswith("rand")
    if table.shard_by and not (is_random and rows_must_meet(table)):
        return table.shard_by
    return sorting_key_hash(table) if rows_must_meet(table) else "rand()"


def rows_must_meet(table: Table) -> bool:
    return table.engine.merges_rows and not table.column(ROW_ID)


def sorting_key_hash(table: Table) -> str:
    items = [item.removesuffix(" DESC") for item in key_items(table.order_by)]
    return f"cityHash64(tuple({', '.join(items) or 0}))"
