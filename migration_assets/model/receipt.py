"""Proof of which target rows this migration wrote. Receipts record ownership, not progress."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from migration_assets.model.fingerprint import Fingerprint, total
from migration_assets.model.manifest import Field
from migration_assets.model.partition import Slot, SlotState
from migration_assets.model.shaping import SetAside
from migration_assets.model.table import TableName


@dataclass(frozen=True, kw_only=True)
class Feed:
    """A source partition whose rows went into a target partition."""

    table: TableName
    partition: str
    partition_by: str
    source_version: str
    fingerprint: Fingerprint
    # The export that holds these rows; empty if the target had them already.
    attempt: str = ""
    # The export that that one is a tail of, if any.
    base: str = ""
    # Every target partition that its rows went into.
    targets: tuple[str, ...] = ()
    # Put back by `restore`: a refresh may not remove most of these rows again.
    restored: bool = False
    # The key of the table's Shaping, and the rows that it made of the export, before conflicts.
    shaping: str = ""
    shaped: Fingerprint | None = None
    rejected: SetAside | None = None
    # What its appends have set aside so far: rows of its own, or live rows that it replaced.
    displaced: tuple[SetAside, ...] = ()

    @property
    def written(self) -> Fingerprint:
        return self.shaped or self.fingerprint

    @property
    def name(self) -> tuple[TableName, str]:
        return self.table, self.partition


@dataclass(frozen=True, kw_only=True)
class Share:
    """What one shard received."""

    fingerprint: Fingerprint
    # Known only after the swap.
    blocks: tuple[int, int] | None = None
    rows: int = 0
    version: str = ""
    # The lowest insert number and the rows of all that our swaps have replaced here. Some
    # servers bring replaced parts back if they restart within minutes.
    replaced: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class Receipt:
    format: Literal[1] = 1
    partition: str
    # Names of the source server, any one of which identifies it.
    origins: tuple[str, ...]
    fields: tuple[Field, ...]
    feeds: tuple[Feed, ...]
    shares: dict[int, Share]
    # The feeds' rows that lost a conflict, and so are in no share.
    displaced: SetAside | None = None
    # Under `sync: rows`, the partition has every change up to here: see `TablePlan.row_basis`.
    position: str = ""

    def describes(self, live: Mapping[Slot, SlotState]) -> bool:
        """Whether the partition's metadata is as it was left."""
        versions = {shard: share.version for shard, share in self.shares.items() if share.version}
        return versions == {slot.shard: state.version for slot, state in live.items()}

    @property
    def fingerprint(self) -> Fingerprint:
        return total(share.fingerprint for share in self.shares.values())


@dataclass(frozen=True, kw_only=True)
class Intent:
    """Receipts written ahead of their swaps, in case the worker dies in between."""

    format: Literal[1] = 1
    receipts: tuple[Receipt, ...]


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """A source partition that was appended, or is about to be."""

    format: Literal[1] = 1
    origins: tuple[str, ...]
    feed: Feed
    # Counts this partition's deliveries, so that a slow run cannot record an older one last.
    sequence: int
    fields: tuple[Field, ...]
    # The highest insert number of each receiving slot beforehand: partition, shard, number.
    before: tuple[tuple[str, int, int], ...]


@dataclass(frozen=True, kw_only=True)
class WrittenColumns:
    """The target columns that the migration fills, which tells a dropped column from an extra."""

    # 1 until the table's records are upgraded: see transfer/moving/checksum_upgrade.py.
    format: Literal[1, 2] = 2
    fields: tuple[Field, ...]
