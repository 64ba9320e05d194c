"""Hashes of the bytes that each partition is read from, taken from a server's metadata."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from migration_assets.clickhouse.definition import create_sql
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.system_tables import among
from migration_assets.clickhouse.topology import on_each
from migration_assets.model.hashing import short_hash
from migration_assets.model.table import Table, TableName

# By table, then by partition id. Equal hashes mean that the partition reads as the same rows.
ContentHashes = dict[TableName, dict[str, str]]


def read_content_hashes(
    shards: Mapping[TableName, Sequence[Node]], tables: Collection[Table]
) -> ContentHashes:
    """Hashes each partition's parts, patches and definition. `shards` has one node a shard."""
    held: dict[Node, list[TableName]] = defaultdict(list)
    for table in tables:
        for node in shards[table.name] if table.engine.has_parts else ():
            held[node].append(table.stored_in)
    nodes = list(held)
    parts = dict(zip(nodes, on_each(nodes, lambda _, n: _read_parts(n, held[n])), strict=True))
    found: ContentHashes = {}
    for table in tables:
        if table.engine.has_parts:
            own = [parts[node][table.stored_in] for node in shards[table.name]]
            definition = table.uuid, table.time_zone, create_sql(table, str(table.engine))
            found[table.name] = {
                key: short_hash(definition, [sorted(shard.get(key, ())) for shard in own])
                for key in set().union(*own)
            }
    return found


def _read_parts(node: Node, names: Collection[TableName]) -> dict[TableName, dict[str, list[str]]]:
    """Lists each part's name and hash. With the name, a part that left and came back differs."""
    found: dict[TableName, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for database, table, partition, *part in node.rows(
        "SELECT database, table, partition_id, name, hash_of_all_files FROM system.parts "
        f"WHERE active AND rows > 0 AND {among(names, 'table')}"
    ):
        patched = partition.split("-", 2)[-1] if partition.startswith("patch-") else partition
        found[TableName(database, table)][patched].append(" ".join(part))
    return found
