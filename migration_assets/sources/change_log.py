"""What a source offers if it can tell which rows changed. Positions are `Partition.position`s."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from migration_assets.model.fingerprint import Fingerprint
from migration_assets.model.manifest import Snapshot
from migration_assets.model.outcome import Comparison
from migration_assets.model.plan import TablePlan
from migration_assets.model.row_sync import ChangedKeys, Departure
from migration_assets.model.table import TableName


class ChangeLog(ABC):
    """As of the source's last listing of the table's partitions."""

    @abstractmethod
    def pending(self, plan: TablePlan, partition: str, position: str) -> int | None:
        """How many changed keys lie past the position. None if keys cannot tell all that changed.

        An empty position asks for the partition's whole life.
        """

    @abstractmethod
    def export(
        self, plan: TablePlan, positions: Mapping[str, str], prefix: str
    ) -> tuple[ChangedKeys, Mapping[str, Snapshot]]:
        """Stages the changed keys, and in a folder for each partition the rows that have them."""

    @abstractmethod
    def compare_unchanged(
        self,
        plan: TablePlan,
        partition: str,
        position: str,
        prefix: str,
        on_target: Callable[[ChangedKeys], Fingerprint],
    ) -> Comparison | None:
        """Of the rows with no change past the position. None if that is all, or is unknown."""

    @abstractmethod
    def forget(self, plan: TablePlan) -> None:
        """Every partition has had every batch."""

    @abstractmethod
    def departures(self) -> Sequence[Departure]:
        """Of the tables that were synchronized row by row and are no longer there."""

    @abstractmethod
    def bequeath(self, table: TableName, heir: TableName) -> None:
        """The heir lists that table's partitions too, so that those now empty are emptied."""

    @abstractmethod
    def dismiss(self, table: TableName) -> None:
        """Its departure has been dealt with."""
