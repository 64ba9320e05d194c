"""The rows that differ between a source and its target."""

from dataclasses import dataclass, field, replace
from typing import Literal

# As the server prints it, or None for NULL.
Text = str | None


@dataclass(frozen=True, kw_only=True)
class RowDifference:
    """A row that only one side has, or that has other values on each side."""

    kind: Literal["changed", "only on source", "only on target"]
    partition: str
    copies: int = 1
    # The columns that differ in a changed row.
    columns: tuple[str, ...] = ()
    # By target column name. Empty where that side lacks the row, or values are turned off.
    key: dict[str, Text] = field(default_factory=dict)
    source: dict[str, Text] = field(default_factory=dict)
    target: dict[str, Text] = field(default_factory=dict)

    def without_values(self) -> "RowDifference":
        """Returns it with column names only, for `show_values: false`."""
        return replace(self, key={}, source={}, target={})

    def side_by_side(self) -> tuple[str, str, str]:
        """Spells what identifies the row, and what each side has beyond that."""
        if self.kind == "changed":
            same = {name: text for name, text in self.source.items() if name not in self.columns}
            sides = [
                _listed({name: side[name] for name in self.columns}) if side else ""
                for side in (self.source, self.target)
            ]
            return _listed(self.key or same), sides[0], sides[1]
        source, target = (
            _listed({name: text for name, text in side.items() if name not in self.key})
            for side in (self.source, self.target)
        )
        return _listed(self.key), source, target


@dataclass(frozen=True)
class DifferingPartition:
    """A partition whose checksums differ."""

    partition: str
    source_rows: int
    target_rows: int


@dataclass
class TableDifference:
    """What `diff` found in one table."""

    table: str
    target: str
    # Those compared, on the source.
    source_rows: int = 0
    partitions: list[DifferingPartition] = field(default_factory=list)
    rows: list[RowDifference] = field(default_factory=list)
    # False if more rows differ than were asked for.
    is_complete: bool = True
    notes: list[str] = field(default_factory=list)

    @property
    def is_equal(self) -> bool:
        return not self.partitions


def _listed(values: dict[str, Text]) -> str:
    return ", ".join(
        f"{name}={'NULL' if text is None else repr(text)}" for name, text in values.items()
    )
