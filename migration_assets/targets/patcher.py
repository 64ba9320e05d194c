"""What a target does to apply changed rows: it only ever adds rows, with higher versions."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from migration_assets.model.partition import Slot
from migration_assets.model.plan import TablePlan
from migration_assets.model.row_sync import ChangedKeys, Sums
from migration_assets.model.table import Table
from migration_assets.targets.base import Scratch


class Patcher(ABC):
    @abstractmethod
    def view_statements(self, table: Table, *, is_versioned: bool) -> tuple[str, ...]:
        """DDL for the view of its live rows, if that is missing or out of date."""

    @abstractmethod
    def drop(self, table: Table) -> None:
        """With its view. Safe to repeat."""

    @abstractmethod
    def sums(
        self, plan: TablePlan, ids: Collection[str], without: ChangedKeys | None = None
    ) -> dict[Slot, Sums]:
        """Of the live rows."""

    @abstractmethod
    def outrank(self, plan: TablePlan, scratch: Scratch, ids: Collection[str]) -> int:
        """Gives what the scratch table loads a version above any in these partitions."""

    @abstractmethod
    def supersede(
        self,
        plan: TablePlan,
        scratch: Scratch,
        ids: Collection[str],
        keys: ChangedKeys,
        version: int,
    ) -> dict[Slot, Sums]:
        """Adds a tombstone for each live row that has one of these keys, or a loaded row's."""

    @abstractmethod
    def attach(self, plan: TablePlan, scratch: Scratch, slots: Collection[Slot]) -> None:
        """Adds the scratch table's rows to the live one, atomically in each slot."""
