"""Fencing by scratch tables, as on ClickHouse."""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from migration_assets.clickhouse.node import Node, Row
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.model.table import TableName
from migration_assets.targets.base import PartitionLock, PendingAppend
from migration_assets.targets.bytehouse.parcel import ByteHousePendingAppend
from migration_assets.targets.bytehouse.placement import ByteHousePlacement
from migration_assets.targets.bytehouse.scratch import ByteHouseScratch
from migration_assets.targets.bytehouse.system_tables import read_scratch_tables
from migration_assets.targets.bytehouse.write_probe import probe_writes
from migration_assets.targets.clickhouse.claims import PartitionLocks
from migration_assets.targets.clickhouse.placement import Placement


def create_database(tenant: Node, name: str) -> None:
    """Only if it is missing, since the statement wants its grant either way."""
    if not tenant.rows(f"SELECT name FROM system.databases WHERE name = {literal(name)}"):
        tenant.execute(f"CREATE DATABASE IF NOT EXISTS {identifier(name)}")


class ByteHousePartitionLocks(PartitionLocks):
    def __init__(self, tenant: Node, database: str) -> None:
        super().__init__(tenant, database)
        self._tenant = tenant
        self._probing = threading.Lock()
        self._is_probed = False

    @contextmanager
    def take(self, placement: Placement, names: Collection[str] | None) -> Iterator[PartitionLock]:
        """A run's first claim waits until the tenant has been seen to write as we expect."""
        with self._probing:
            if not self._is_probed:
                name = self.new_name(_probed(placement.table.name))
                create_database(self._tenant, name.database)
                probe_writes(self._tenant, name)
                self._is_probed = True
        with super().take(placement, names) as lock:
            yield lock

    def sweep(
        self, nodes: Sequence[Node], tables: Collection[TableName], *, copies: bool = False
    ) -> None:
        super().sweep(nodes, [*tables, *map(_probed, tables)], copies=copies)

    def new_scratch(self, placement: Placement, name: TableName) -> ByteHouseScratch:
        return ByteHouseScratch(placement, name)

    def found_pending_append(
        self, placement: Placement, name: TableName, token: str
    ) -> PendingAppend:
        return ByteHousePendingAppend(cast(ByteHousePlacement, placement), name, token)

    def scratch_tables(self, node: Node, databases: Collection[str]) -> list[Row]:
        return read_scratch_tables(node, databases)


def _probed(table: TableName) -> TableName:
    """Under a name of its own, the probe's table is no rival of any claim."""
    return TableName(table.database, f"{table.table}\0probe")
