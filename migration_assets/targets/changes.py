"""What is to be altered in a target table."""

from dataclasses import dataclass, field

from migration_assets.model.table import Column


@dataclass
class ColumnChanges:
    renamed: dict[str, str] = field(default_factory=dict)
    added: list[Column] = field(default_factory=list)
    widened: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    # New ones: each column's, and the table's.
    comments: dict[str, str] = field(default_factory=dict)
    comment: str | None = None
