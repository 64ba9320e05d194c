"""A table's data parts, by which a write is read back without reading rows."""

from dataclasses import dataclass

from migration_assets.model.partition import Slot


@dataclass(frozen=True)
class Part:
    # Of all its files. A part keeps it when it is linked or moved to another table.
    hash: str
    rows: int
    first_block: int
    last_block: int
    # False once a merge or a swap has replaced it.
    is_active: bool = True

    def covers(self, other: "Part") -> bool:
        return self.first_block <= other.first_block and other.last_block <= self.last_block


Parts = dict[Slot, list[Part]]
