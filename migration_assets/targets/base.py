"""What every target does: create a table; load, check and publish its partitions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from migration_assets.clickhouse.content_hashes import ContentHashes
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.row_sets import RowSet
from migration_assets.clickhouse.staged_files import StagingSql
from migration_assets.config.staging import StagingSettings
from migration_assets.config.tables import TableSettings
from migration_assets.model.column_sum import ColumnSum
from migration_assets.model.errors import UsageError
from migration_assets.model.fingerprint import Fingerprint
from migration_assets.model.manifest import Field, Manifest
from migration_assets.model.partition import Slot, SlotState
from migration_assets.model.plan import Conversion, Design, ServerFacts, TablePlan
from migration_assets.model.preflight import Finding
from migration_assets.model.shaping import SetAside
from migration_assets.model.table import Table, TableName
from migration_assets.targets.changes import ColumnChanges
from migration_assets.targets.objects import ObjectHost
from migration_assets.targets.seal_tables import SealTables
from migration_assets.targets.shaper import Shaper

if TYPE_CHECKING:
    from migration_assets.targets.patcher import Patcher
    from migration_assets.targets.publisher import Publisher


class Parcel(ABC):
    """Checked rows that are bound to be appended, by this run or by the next."""

    token: str

    @abstractmethod
    def slots(self) -> dict[Slot, SlotState]:
        """Lists the non-empty slots that it still holds."""

    @abstractmethod
    def deliver(self, skipping: Collection[Slot] = ()) -> None: ...

    @abstractmethod
    def arrived(self, before: Mapping[Slot, int], manifest: Manifest | None) -> set[Slot]:
        """The slots that an earlier try delivered, though the parcel still holds their rows.

        `before` is each slot's highest insert number ahead of that try. The manifest has all
        the partition's rows, so it tells how often each should now be there.
        """

    @abstractmethod
    def drop(self) -> None: ...


class Scratch(ABC):
    """A private table shaped like the live one, in which nothing merges or expires."""

    token: str

    @abstractmethod
    def load(self, manifests: Sequence[Manifest]) -> None:
        """Each one's own files, without those of its base."""

    @abstractmethod
    def link_live(self, slots: Mapping[Slot, SlotState]) -> None:
        """Adds the rows of these live slots. Called only for a table that has parts."""

    @abstractmethod
    def load_additions(self, manifest: Manifest, previous: Manifest) -> None:
        """Loads the rows that the previous export lacks, counting duplicates."""

    @abstractmethod
    def fingerprints(
        self, fields: Sequence[Field], *, settled: bool, instant: int | None = None
    ) -> dict[Slot, Fingerprint]: ...

    @abstractmethod
    def slots(self, ids: Collection[str] | None = None) -> dict[Slot, SlotState]:
        """Lists the non-empty slots. Raises if it no longer shows rows that it has shown."""

    @abstractmethod
    def absorb(self, other: "Scratch") -> None:
        """Takes the other's rows, and drops it."""

    @abstractmethod
    def publish(self, staged: Mapping[Slot, SlotState], live: Mapping[Slot, SlotState]) -> None:
        """Replaces each staged slot atomically, and empties the other live ones.

        Both are as last seen. Loaders go through `transfer/moving/live_writes.py`.
        """

    @abstractmethod
    def seal(self) -> Parcel: ...


class Claim(ABC):
    """The right to publish some partitions. A newer run takes it by dropping our scratch tables."""

    scratch: Scratch

    @abstractmethod
    def another_scratch(self) -> Scratch: ...

    @abstractmethod
    def parcels(self) -> list[Parcel]:
        """What earlier claims sealed and did not finish delivering, now ours."""


class LiveTable(ABC):
    @abstractmethod
    def claim(self, names: Collection[str] | None) -> AbstractContextManager[Claim]:
        """Taken before the source is read, so a slow run cannot publish last. None is all."""

    @abstractmethod
    def slots(self, ids: Collection[str] | None = None) -> dict[Slot, SlotState]:
        """Non-empty slots, from metadata."""

    @abstractmethod
    def fingerprints(
        self, fields: Sequence[Field], ids: Collection[str], *, instant: int | None = None
    ) -> dict[Slot, Fingerprint]: ...

    @abstractmethod
    def column_sum(
        self, ids: Collection[str], column: str, *, instant: int | None
    ) -> ColumnSum: ...

    @abstractmethod
    def row_sets(self, ids: Collection[str], *, instant: int | None) -> list[RowSet]:
        """The rows that `fingerprints` reads, for `diff`."""

    @abstractmethod
    def staged_rows(self, manifest: Manifest, *, instant: int | None) -> RowSet:
        """An export's rows, as this server reads them."""

    @abstractmethod
    def displaced_rows(self, partition: str, sets: Sequence[SetAside]) -> RowSet:
        """Rows that lost a conflict, of which only the digests are read."""

    @abstractmethod
    def partitions_for(self, manifest: Manifest) -> set[str]:
        """Where the export's rows would land."""

    @abstractmethod
    def rows_present(
        self, manifest: Manifest, ids: Collection[str], *, instant: int | None
    ) -> tuple[Fingerprint, Fingerprint]:
        """The export's rows, and those of them that these partitions hold among others."""

    @abstractmethod
    def publisher(self) -> "Publisher":
        """Returns what checks, reads back and undoes the writes to this table."""


class Target(ABC):
    """Built from the settings, without connecting. Safe across threads."""

    @abstractmethod
    def facts(self) -> ServerFacts: ...

    @abstractmethod
    def precheck(self, probe_key: str) -> None:
        """Tests access, and that the worker's file can be read."""

    @abstractmethod
    def knows_setting(self, name: str) -> bool: ...

    @abstractmethod
    def free_bytes(self) -> int | None:
        """None where storage is not bounded by a disk."""

    @abstractmethod
    def describe(self, names: Collection[TableName]) -> dict[TableName, Table | str]:
        """Each table that exists, or why it cannot be loaded."""

    @abstractmethod
    def design(self, wanted: Table, entry: TableSettings) -> Design:
        """From the source's definition, with its names and the user's overrides applied."""

    @abstractmethod
    def alter(self, table: Table, changes: ColumnChanges) -> tuple[str, ...]: ...

    @abstractmethod
    def check(self, plan: TablePlan) -> None:
        """Raises if a grant is missing, or if the plan cannot be carried out here."""

    @abstractmethod
    def apply(self, plan: TablePlan) -> None:
        """Runs the plan's DDL. Safe to repeat."""

    @abstractmethod
    def slots(self, tables: Collection[Table]) -> dict[TableName, dict[Slot, SlotState]]: ...

    @abstractmethod
    def open(self, plan: TablePlan) -> LiveTable: ...

    @abstractmethod
    def sweep(self, tables: Collection[Table], *, copies: bool = False) -> None:
        """Drops the scratch tables of older runs. With `copies`, also rows kept to restore."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def file_reader(self, staging: StagingSettings) -> tuple[Node, StagingSql]:
        """A server and its way to that folder, for a source that has only files."""

    def patcher(self) -> "Patcher":
        raise UsageError("`sync: rows` needs a ClickHouse target.")

    def shaper(self) -> Shaper:
        raise UsageError(
            "transform, add_columns, unique_key, on_failed_batch, batch_rows and batch_bytes "
            "need a ClickHouse target: they rest on SQL that no other is known to run alike."
        )

    def run_sql(self, sql: str) -> None:
        """Runs a statement of the user's, and waits for its effect."""
        raise UsageError("before_sql and after_sql need a target.")

    def parse_sql(self, sql: str) -> None:
        """Raises if it can tell that the statement is not valid, without running it."""
        raise UsageError("before_sql and after_sql need a target.")

    def content_hashes(self, tables: Collection[Table]) -> ContentHashes:
        """Hashes the stored bytes of each partition for which metadata can."""
        return {}

    def preflight(self, tables: Collection[Table]) -> list[Finding]:
        """Looks for replicas of these tables that could not serve the application yet."""
        return []

    def seal_tables(self) -> SealTables:
        """Returns the place on the target where seals are kept."""
        raise UsageError("This migration only exports, so it has no target to seal.")

    def objects(self) -> ObjectHost | None:
        """None if it cannot hold ClickHouse's views and dictionaries."""
        return None

    def conversions(self, source: Table) -> tuple[Conversion, ...]:
        """For types that it holds in another form. The user's own rules come first."""
        return ()

    def omits(self, source: Table, entry: TableSettings, existing: Table | None) -> set[str]:
        """Source columns whose job its engine does, so that it does not store them."""
        return set()

    def differences(self, source: Table, target: Table) -> list[str]:
        """For `plan`: how the table behaves otherwise here."""
        return []
