"""Fencing by scratch tables: a run drops its rivals' before it reads the source.

A scratch table's name holds a hash of the live table's, and ranks its run by the target's clock.
Its comment says which partitions it claims.
"""

import itertools
import json
import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from migration_assets.clickhouse.node import Node, Row
from migration_assets.clickhouse.quoting import literal, literals
from migration_assets.clickhouse.system_tables import SCRATCH_PREFIX
from migration_assets.model.errors import (
    CancelledError,
    MigrationError,
    ReadBackError,
    SupersededError,
    UnreachableError,
)
from migration_assets.model.hashing import short_hash
from migration_assets.model.table import TableName
from migration_assets.targets.base import PartitionLock, PendingAppend, Scratch
from migration_assets.targets.clickhouse.parcel import (
    SEALED_SUFFIX,
    ClickHousePendingAppend,
    drop_table,
    rename_table,
)
from migration_assets.targets.clickhouse.placement import Placement
from migration_assets.targets.clickhouse.scratch import ClickHouseScratch

_NAME = re.compile(
    rf"{SCRATCH_PREFIX}(?P<table>[0-9a-f]{{16}})_(?P<run>(?P<started>\d{{16}})[0-9a-f]{{4}})_\d+"
    rf"({SEALED_SUFFIX})?"
)
# A copy of rows that is kept for `restore`, with the second at which it may go.
_COPY_NAME = re.compile(rf"{SCRATCH_PREFIX}kept_(?P<table>[0-9a-f]{{16}})_(?P<until>\d+)_\w+")
_SUPERSEDED = "A newer run is working on this. Wait for it to end, then run again."


@dataclass(frozen=True)
class _Found:
    node: Node
    name: TableName
    run: str
    token: str
    locks: list[str] | None

    @property
    def is_sealed(self) -> bool:
        return self.name.table.endswith(SEALED_SUFFIX)


class PartitionLocks:
    """One run's claims on one target."""

    def __init__(self, clock: Node, database: str = "") -> None:
        """Scratch tables go in `database`, or else beside their live table."""
        self._clock, self._database = clock, database
        self._lock = threading.Lock()
        self._run = ""
        self._numbers = itertools.count()

    @property
    def run(self) -> str:
        with self._lock:
            if not self._run:
                [(now,)] = self._clock.rows("SELECT toUnixTimestamp64Micro(now64(6))")
                self._run = f"{now:016d}{secrets.token_hex(2)}"
            return self._run

    def new_name(self, live: TableName, suffix: str = "") -> TableName:
        name = f"{short_hash(*live)}_{self.run}_{next(self._numbers)}{suffix}"
        return TableName(self._database or live.database, SCRATCH_PREFIX + name)

    def new_copy_name(self, live: TableName, until: float) -> TableName:
        name = f"kept_{short_hash(*live)}_{int(until)}_{secrets.token_hex(4)}"
        return TableName(self._database or live.database, SCRATCH_PREFIX + name)

    def new_scratch(self, placement: Placement, name: TableName) -> ClickHouseScratch:
        return ClickHouseScratch(placement, name)

    def found_pending_append(
        self, placement: Placement, name: TableName, token: str
    ) -> PendingAppend:
        return ClickHousePendingAppend(placement, name, token)

    def scratch_tables(self, node: Node, databases: Collection[str]) -> list[Row]:
        """Each one's database, name and comment, and the server's clock in microseconds."""
        return node.rows(
            "SELECT database, name, comment, toUnixTimestamp64Micro(now64(6)) FROM system.tables "
            f"WHERE database IN {literals(databases)} "
            f"AND startsWith(name, {literal(SCRATCH_PREFIX)})"
        )

    def find(self, nodes: Sequence[Node], tables: Collection[TableName]) -> list[_Found]:
        hashes = {short_hash(*table) for table in tables}
        return [
            found
            for node in nodes
            for found in _recognise(node, self._listing(node, tables), hashes)
        ]

    def _listing(self, node: Node, tables: Collection[TableName]) -> list[Row]:
        # Beside the live table too, for what a run left there under other settings.
        databases = {table.database for table in tables} | {self._database} - {""}
        return self.scratch_tables(node, databases)

    @contextmanager
    def take(self, placement: Placement, names: Collection[str] | None) -> Iterator[PartitionLock]:
        lock = _PartitionLock(self, placement, names)
        try:
            lock.scratch = lock.another_scratch()
            lock.fence()
            yield lock
        except (CancelledError, ReadBackError, SupersededError, UnreachableError):
            raise
        except MigrationError:
            if lock.is_lost():
                raise SupersededError(_SUPERSEDED) from None
            raise
        finally:
            lock.release()

    def sweep(
        self, nodes: Sequence[Node], tables: Collection[TableName], *, copies: bool = False
    ) -> None:
        """Drops what older runs left, and expired copies. With `copies`, all of these tables'."""

        def abandoned() -> list[_Found]:
            return [found for found in self.find(nodes, tables) if found.run < self.run]

        _drop_unsealed(nodes[0], abandoned)
        unwanted = {short_hash(*table) for table in tables if copies}
        for node in nodes:
            for database, name, _, now in self._listing(node, tables):
                copy = _COPY_NAME.fullmatch(name)
                if copy and (copy["table"] in unwanted or int(copy["until"]) * 10**6 < now):
                    drop_table(node, TableName(database, name))


class _PartitionLock(PartitionLock):
    def __init__(
        self, locks: PartitionLocks, placement: Placement, names: Collection[str] | None
    ) -> None:
        self._locks, self._placement = locks, placement
        self._names = None if names is None else sorted(names)
        self._table = placement.table.stored_in
        self._own: list[ClickHouseScratch] = []
        self._sealed_by_others: list[_Found] = []

    def another_scratch(self) -> Scratch:
        name = self._locks.new_name(self._table)
        scratch = self._locks.new_scratch(self._placement, name)
        self._own.append(scratch)
        scratch.create(json.dumps({"format": 1, "token": name.table, "claims": self._names}))
        return scratch

    def fence(self) -> None:
        def rivals() -> list[_Found]:
            found = [other for other in self._all() if self._overlaps(other)]
            if any(other.run > self._locks.run for other in found):
                raise SupersededError(_SUPERSEDED)
            return found

        self._sealed_by_others = _drop_unsealed(self._placement.nodes[0], rivals)

    def pending_appends(self) -> list[PendingAppend]:
        names: dict[str, TableName] = {}
        for found in self._sealed_by_others:
            name = names.setdefault(found.token, self._locks.new_name(self._table, SEALED_SUFFIX))
            try:
                # Under our name, its old owner can no longer deliver it.
                rename_table(found.node, found.name, name)
            except UnreachableError:
                raise
            except MigrationError:
                raise SupersededError(_SUPERSEDED) from None
        return [
            self._locks.found_pending_append(self._placement, n, token)
            for token, n in names.items()
        ]

    def is_lost(self) -> bool:
        held = {
            (found.node, found.name._replace(table=found.name.table.removesuffix(SEALED_SUFFIX)))
            for found in self._all()
        }
        needed = [
            (node, own.name) for own in self._own if own.exists for node in self._placement.nodes
        ]
        return not held.issuperset(needed)

    def release(self) -> None:
        for scratch in self._own:
            # What we cannot drop now, the next run sweeps.
            with suppress(MigrationError):
                scratch.drop()

    def _all(self) -> list[_Found]:
        return self._locks.find(self._placement.nodes, [self._table])

    def _overlaps(self, other: _Found) -> bool:
        if any(other.name == own.name for own in self._own):
            return False
        return (
            self._names is None
            or other.locks is None
            or not set(self._names).isdisjoint(other.locks)
        )


def _recognise(node: Node, listing: list[Row], hashes: set[str]) -> Iterator[_Found]:
    for database, name, comment, now in listing:
        if (match := _NAME.fullmatch(name)) and match["table"] in hashes:
            note: dict[str, Any] = {}
            with suppress(ValueError):  # A twin of a live table has the user's comment.
                note = json.loads(comment) if comment.startswith('{"format": 1, "token"') else {}
            # A clock that was set back must not let a dead run outrank all others.
            run = "" if int(match["started"]) > now + 60_000_000 else match["run"]
            token, locks = str(note.get("token", name)), note.get("claims")
            yield _Found(node, TableName(database, name), run, token, locks)


def _drop_unsealed(first: Node, look: Callable[[], list[_Found]]) -> list[_Found]:
    """Returns the sealed ones. The first shard decides: its table is either dropped or sealed."""
    found = look()
    for other in found:
        if other.node is first and not other.is_sealed:
            drop_table(first, other.name)
    tokens = {other.token for other in found}
    found = [other for other in look() if other.token in tokens] if found else []
    sealed = {other.token for other in found if other.node is first and other.is_sealed}
    for other in found:
        if other.token not in sealed:
            drop_table(other.node, other.name)
    return [other for other in found if other.token in sealed]
