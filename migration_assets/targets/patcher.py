"""What a target does to apply changed rows: it only ever adds rows, with higher versions."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from migration_assets.model.partition import Slot
from migration_assets.model.plan import TablePlan
from migration_assets.model.row_sync import ChangedKeys, Sums
from migration_assets.model.table import Table, TableName
from migration_assets.targets.base import Scratch


class Patcher(ABC):
    @abstractmethod
    def view_statements(self, table: Table) -> tuple[str, ...]:
        """DDL for the view of its live rows, if that is missing or out of date."""

    @abstractmethod
    def drop(self, table: Table) -> None:
        """With its view. Safe to repeat. It seems gone before any shard has lost rows."""

    @abstractmethod
    def can_rename(self, table: Table) -> bool:
        """Whether it can change its name in one step, and keep its UUID."""

    @abstractmethod
    def rename(self, table: Table, name: TableName) -> None:
        """Drops its view."""

    @abstractmethod
    def copy(self, plan: TablePlan, scratch: Scratch) -> Table:
        """Makes the scratch table as the plan's target will be, with the live table's rows."""

    @abstractmethod
    def exchange(self, plan: TablePlan, scratch: Scratch) -> None:
        """Puts that copy in the live table's place."""

    @abstractmethod
    def sums(
        self, plan: TablePlan, ids: Collection[str], without: ChangedKeys | None = None
    ) -> dict[Slot, Sums]:
        """Of the live rows."""

    @abstractmethod
    def newest_version(self, plan: TablePlan, ids: Collection[str] | None) -> int:
        """In these partitions, or with None in all. Tombstones count."""

    @abstractmethod
    def let_inserts_win(self, table: Table) -> None:
        """Gives rows that are inserted with no version a higher one than any that it holds."""

    @abstractmethod
    def stamp(self, plan: TablePlan, scratch: Scratch, version: int) -> None:
        """Gives this version to the rows that it will load, and one less to its tombstones."""

    @abstractmethod
    def supersede(
        self, plan: TablePlan, scratch: Scratch, ids: Collection[str], keys: ChangedKeys
    ) -> dict[Slot, Sums]:
        """Adds a tombstone for each live row that has one of these keys, or a loaded row's."""

    @abstractmethod
    def deleted_rows(self, plan: TablePlan, scratch: Scratch) -> dict[str, int]:
        """Counts, by partition, the tombstones of a batch whose keys have no new row."""

    @abstractmethod
    def attach(self, plan: TablePlan, scratch: Scratch, slots: Collection[Slot]) -> None:
        """Adds the scratch table's rows to the live one, atomically in each slot."""
