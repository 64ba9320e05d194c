"""The stored record of what changed: a binlog position, and a version for each partition.

A table's position and versions are only ever stored together, and a version names the place in
the log up to which it accounts for changes. So an older record that wins a race is read forwards
again, and a lost one starts over with versions that match nothing. Neither can hide a change.
"""

from dataclasses import dataclass, field
from typing import Literal

from migration_assets.model.partition import Partition
from migration_assets.sources.mysql.binlog.stream import Position

INDEX_KEY = "sources/mysql/changes.json"


@dataclass(kw_only=True)
class Entry:
    # Names the last change of any kind, and the last that did more than insert.
    changed: str
    rewritten: str
    rows: int = 0
    # Whether the last change was seen in the rows themselves.
    is_sure: bool = False
    # Since when, in epoch seconds, that change may have been logged but not yet visible.
    unsettled_since: int = 0

    @property
    def version(self) -> str:
        return f"{self.rewritten}+{self.changed}"


@dataclass(kw_only=True)
class TableIndex:
    server: str
    # Of all in the table's definition that the marks depend on.
    basis: str
    # New at each fresh start, since a log that was reset repeats its positions.
    epoch: str
    # None where the log cannot be used.
    position: Position | None
    partitions: dict[str, Entry] = field(default_factory=dict)
    prepared: dict[str, list[str]] = field(default_factory=dict)
    renamed_columns: list[tuple[str, str]] = field(default_factory=list)


@dataclass(kw_only=True)
class ChangeIndex:
    format: Literal[1] = 1
    tables: dict[str, TableIndex] = field(default_factory=dict)


def last_rewrite(partition: Partition) -> str:
    """Stays the same while rows are only inserted. Empty if nothing can tell."""
    return partition.version.partition("+")[0] if partition.is_versioned else ""
