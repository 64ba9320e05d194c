"""Partitions as each side's metadata shows them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from migration_assets.model.hashing import short_hash

WHOLE_TABLE = "all"

_PLAIN_LABEL = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True)
class Partition:
    id: str
    label: str
    rows: int
    bytes: int
    # Changes whenever the content may have, and seldom otherwise.
    version: str
    parts: int = 0
    # False for an estimate, or a count that includes rows hidden by a lightweight delete.
    has_exact_rows: bool = True
    has_patches: bool = False
    # When its parts were written, in epoch seconds.
    written_at: tuple[int, ...] = ()
    # False where rows can change and leave the version as it was, so that only values tell.
    is_versioned: bool = True
    # Whether its latest version came from a change to rows, so that comparing first is no use.
    has_changed_for_sure: bool = False
    # Unique in its table, and shorter than the label: 20240101 for ds=20240101.
    short_name: str = ""
    # Under `sync: rows`, the place in the source's log that this listing reflects.
    position: str = ""

    @property
    def key(self) -> str:
        """A unique name that is safe in Dagster, in URLs and on a command line."""
        if self.id == WHOLE_TABLE:
            return WHOLE_TABLE
        name = self.short_name or self.label
        if _PLAIN_LABEL.fullmatch(name) and name != "NULL":
            return name
        words = "-".join(re.findall(r"[A-Za-z0-9]+", self.label))[:40]
        return self.id if words == self.id else f"{words}~{short_hash(self.id)[:10]}"

    @property
    def names(self) -> set[str]:
        """What a user may call it."""
        return {self.key, self.id, self.label, self.label.strip("'")}


class Slot(NamedTuple):
    """One shard's share of a target partition: what a single swap replaces."""

    partition: str
    shard: int


@dataclass(frozen=True)
class SlotState:
    rows: int
    version: str
    # The lowest and highest insert numbers. Merges and mutations stay inside them.
    blocks: tuple[int, int] | None
    # Whether an UPDATE or a DELETE may have reached its rows since they were written.
    is_mutated: bool = False
