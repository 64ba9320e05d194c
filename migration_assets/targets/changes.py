"""What is to be altered in a target table."""

from dataclasses import dataclass, field

from migration_assets.model.definitions import Item
from migration_assets.model.table import Column


@dataclass(frozen=True)
class ItemChange:
    """Sets one item of a definition to `text`, or removes it if that is empty."""

    item: Item
    text: str
    # The item's column before and after the change.
    old: Column | None
    new: Column | None
    # For the column order: each column to move, and the one that it then follows; "" for none.
    moves: tuple[tuple[Column, str], ...] = ()


@dataclass
class ColumnChanges:
    renamed: dict[str, str] = field(default_factory=dict)
    added: list[Column] = field(default_factory=list)
    widened: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    # New ones: each column's, and the table's.
    comments: dict[str, str] = field(default_factory=dict)
    comment: str | None = None
    # Columns to write into the parts that lack them, which otherwise read the present default.
    materialized: list[str] = field(default_factory=list)
    items: list[ItemChange] = field(default_factory=list)
