"""Applies changed rows to a ReplacingMergeTree, and keeps the view of its live rows."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import chain, product

from migration_assets.clickhouse.checksum import FINAL_SETTINGS, Reading
from migration_assets.clickhouse.definition import create_sql
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.quoting import identifier, literal, literals
from migration_assets.clickhouse.staged_files import FORMATS
from migration_assets.clickhouse.system_tables import read_entries
from migration_assets.clickhouse.topology import Shard, on_each
from migration_assets.model.cdc import (
    DIGEST,
    IS_LIVE,
    OWN_COLUMNS,
    SIGN,
    VERSION,
    ChangedKeys,
    Sums,
    view_of,
)
from migration_assets.model.checksum import Checksum
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Route
from migration_assets.model.partition import ShardPartition
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import Table, TableName
from migration_assets.targets.base import ChangeApplier, Scratch
from migration_assets.targets.clickhouse.parcel import drop_table, rename_table
from migration_assets.targets.clickhouse.placement import Placement
from migration_assets.targets.clickhouse.scratch import LOAD_SETTINGS, own_scratch

_VIEW_COMMENT = "The live rows. migration-assets keeps this view."


class ClickHouseChangeApplier(ChangeApplier):
    def __init__(
        self, place: Callable[[TablePlan], Placement], shards: Callable[[str], list[Shard]]
    ) -> None:
        self._place, self._shards = place, shards

    def view_statements(self, table: Table) -> tuple[str, ...]:
        view = view_of(table.name)
        shown = [(c.name, c.type) for c in table.stored_columns if c.name not in OWN_COLUMNS]
        node = self._shards(table.cluster)[0].replicas[0]
        if _comment(node, view) not in (None, _VIEW_COMMENT):
            raise MigrationError(
                f"The view of {table.name} is to be called {view}, but the target has another of "
                "that name. Rename it, or choose another name with `to`."
            )
        found = node.rows(
            f"SELECT name, type FROM system.columns WHERE database = {literal(view.database)} "
            f"AND table = {literal(view.table)} ORDER BY position"
        )
        if table.uuid and list(map(tuple, found)) == shown:
            return ()
        rows = f"{identifier(*table.name)} FINAL WHERE {IS_LIVE}"
        names = ", ".join(identifier(name) for name, _ in shown)
        create = f"CREATE OR REPLACE VIEW {identifier(*view)} AS (SELECT {names} FROM {rows})"
        return (f"{create} COMMENT {literal(_VIEW_COMMENT)}",)

    def drop(self, table: Table) -> None:
        nodes = [node for shard in self._shards(table.cluster) for node in shard.replicas]
        for node in nodes:
            _drop_view(node, table)
        for name, node in product(dict.fromkeys((table.name, table.stored_in)), nodes):
            drop_table(node, name)

    def can_rename(self, table: Table) -> bool:
        # A replica would keep the path that its old name leads to. Outside an Atomic database, a
        # table has only its name for a UUID.
        return not (table.cluster or table.engine.replicated or table.uuid.startswith("`"))

    def rename(self, table: Table, name: TableName) -> None:
        node = self._shards("")[0].replicas[0]
        if name.database != table.name.database:
            node.execute(f"CREATE DATABASE IF NOT EXISTS {identifier(name.database)}")
        _drop_view(node, table)
        rename_table(node, table.name, name)

    def copy(self, plan: TablePlan, scratch: Scratch) -> Table:
        [node], name, table = self._place(plan).nodes, own_scratch(scratch).name, plan.target
        create = create_sql(replace(table, stored_in=name), str(table.engine))
        # REPLACE fails if a newer run has dropped it, and so taken the claim away.
        node.execute(create.replace("CREATE TABLE IF NOT EXISTS", "REPLACE TABLE", 1))
        new, old = (", ".join(map(identifier, names)) for names in zip(*plan.origins, strict=True))
        sql = f"INSERT INTO {identifier(*name)} ({new}) SELECT {old} FROM {identifier(*table.name)}"
        for shard_partition in self._place(plan).shard_partitions(table.name):
            one = f"{sql} WHERE _partition_id = {literal(shard_partition.partition)}"
            node.execute(one, LOAD_SETTINGS, heavy=True, displacing=scratch.token)
        return read_entries(node, [name])[name].as_table()

    def exchange(self, plan: TablePlan, scratch: Scratch) -> None:
        names = f"{identifier(*own_scratch(scratch).name)} AND {identifier(*plan.target.name)}"
        self._place(plan).nodes[0].execute(f"EXCHANGE TABLES {names}", displacing=scratch.token)

    def sums(
        self, plan: TablePlan, ids: Collection[str], without: ChangedKeys | None = None
    ) -> dict[ShardPartition, Sums]:
        placement = self._place(plan)
        live = _reading(placement, plan.target.stored_in)
        if without:
            others = f"NOT ({_has_key(placement, without)})"
            live = replace(live, conditions=(*live.conditions, others))
        return _sums(placement, live, ids)

    def newest_version(self, plan: TablePlan, ids: Collection[str] | None) -> int:
        sql = f"SELECT max({VERSION}) FROM {identifier(*plan.target.stored_in)}"
        sql += "" if ids is None else f" WHERE _partition_id IN {literals(ids)}"
        nodes = self._place(plan).nodes
        return max(on_each(nodes, lambda _, node: int(node.rows(sql, heavy=True)[0][0])))

    def let_inserts_win(self, table: Table) -> None:
        shards = self._shards(table.cluster)
        sql = f"SELECT max({VERSION}) FROM {identifier(*table.stored_in)}"
        newest = max(on_each(shards, lambda _, s: int(s.replicas[0].rows(sql, heavy=True)[0][0])))
        # Among equal versions the engine keeps the last insert, so one number serves them all.
        default = f"MODIFY COLUMN {VERSION} DEFAULT {newest + 1}"
        nodes = [node for shard in shards for node in shard.replicas]
        for name, node in product(dict.fromkeys((table.stored_in, table.name)), nodes):
            node.execute(f"ALTER TABLE {identifier(*name)} {default}")

    def stamp(self, plan: TablePlan, scratch: Scratch, version: int) -> None:
        default = f"toUInt64(if({IS_LIVE}, {version}, {version - 1}))"
        name = identifier(*own_scratch(scratch).name)
        sql = f"ALTER TABLE {name} MODIFY COLUMN {VERSION} DEFAULT {default}"
        on_each(self._place(plan).nodes, lambda _, n: n.execute(sql, displacing=scratch.token))

    def supersede(
        self, plan: TablePlan, scratch: Scratch, ids: Collection[str], keys: ChangedKeys
    ) -> dict[ShardPartition, Sums]:
        placement, name = self._place(plan), own_scratch(scratch).name
        is_changed, types = _has_key(placement, keys), dict(plan.fields)
        if any("Int" not in types[column] for column in keys.columns):
            # A collation can bring rows that no listed key names.
            key = ", ".join(map(identifier, plan.row_key))
            is_changed += f" OR ({key}) IN (SELECT {key} FROM {identifier(*name)})"
        live = _reading(placement, plan.target.stored_in)
        old = replace(live, conditions=(*live.conditions, is_changed))
        kept = [c.name for c in plan.target.stored_columns if c.name not in (SIGN, VERSION)]
        names = ", ".join(map(identifier, kept))
        sql = (
            f"INSERT INTO {identifier(*name)} ({names}, {SIGN}) "
            f"SELECT {names}, -1 {old.rows_sql(ids)}"
        )
        settings = {**FINAL_SETTINGS, **LOAD_SETTINGS}
        on_each(
            placement.nodes,
            lambda _, node: node.execute(sql, settings, heavy=True, displacing=scratch.token),
        )
        tombstones = replace(_reading(placement, name), conditions=(f"{SIGN} < 0",), final=False)
        sums = _sums(placement, tombstones, ids)
        own_scratch(scratch).expect_more(
            {shard_partition: own.written.rows for shard_partition, own in sums.items()}
        )
        return sums

    def deleted_rows(self, plan: TablePlan, scratch: Scratch) -> dict[str, int]:
        name, key = identifier(*own_scratch(scratch).name), ", ".join(map(identifier, plan.row_key))
        sql = (
            f"SELECT _partition_id, count() FROM {name} WHERE {SIGN} < 0 AND ({key}) NOT IN "
            f"(SELECT {key} FROM {name} WHERE {IS_LIVE}) GROUP BY _partition_id"
        )
        shares = on_each(self._place(plan).nodes, lambda _, node: node.rows(sql, heavy=True))
        deleted = Counter[str]()
        for key, rows in chain.from_iterable(shares):
            deleted[key] += rows
        return deleted

    def attach(
        self, plan: TablePlan, scratch: Scratch, shard_partitions: Collection[ShardPartition]
    ) -> None:
        own_scratch(scratch).add_to_live(shard_partitions)


def _comment(node: Node, name: TableName) -> str | None:
    where = f"database = {literal(name.database)} AND name = {literal(name.table)}"
    found = node.rows(f"SELECT comment FROM system.tables WHERE {where}")
    return str(found[0][0]) if found else None


def _drop_view(node: Node, table: Table) -> None:
    if _comment(node, view_of(table.name)) == _VIEW_COMMENT:
        drop_table(node, view_of(table.name))


def _reading(placement: Placement, name: TableName) -> Reading:
    return placement.reading(name, placement.plan.written, final=True, instant=None)


def _has_key(placement: Placement, keys: ChangedKeys) -> str:
    """A key that its column's type cannot hold is in no row, and must not turn into another."""
    types = {name: dict(placement.plan.fields)[name] for name in keys.columns}
    structure, values, tests = [], [], ["1"]
    for number, kind in enumerate(types.values()):
        field = f"k{number}"
        structure.append(f"{field} {kind if 'Int' in kind else 'String'}")
        values.append(f"CAST({field}, {literal(f'Nullable({kind})')})" if "Date" in kind else field)
        tests += [f"toString({values[-1]}) = {field}"] * ("Date" in kind)
    file = placement.staging.files([keys.file], FORMATS[Route.PARQUET], ", ".join(structure))
    known = ", ".join(f"assumeNotNull({value})" for value in values)
    return (
        f"({', '.join(map(identifier, types))}) IN "
        f"(SELECT {known} FROM {file} WHERE {' AND '.join(tests)})"
    )


def _sums(placement: Placement, rows: Reading, ids: Collection[str]) -> dict[ShardPartition, Sums]:
    """The sorting key tells partitions apart, so FINAL may read several at once."""
    exported = DIGEST if placement.plan.transforms else rows.row_hash
    sql = (
        f"SELECT _partition_id, count(), sum({rows.row_hash}), sum({exported}) "
        f"{rows.rows_sql(ids)} GROUP BY _partition_id"
    )
    shares = on_each(placement.nodes, lambda _, node: node.rows(sql, FINAL_SETTINGS, heavy=True))
    return {
        ShardPartition(key, shard): Sums(Checksum(count, written), Checksum(count, original))
        for shard, share in enumerate(shares)
        for key, count, written, original in share
    }
