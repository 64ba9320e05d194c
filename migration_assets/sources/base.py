"""What every source does. A source never knows the target's kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from migration_assets.clickhouse.row_sets import RowSet
from migration_assets.clickhouse.system_tables import ContentHashes
from migration_assets.config.patterns import Pattern
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.cdc import ChangedKeys, Departure
from migration_assets.model.checksum import Checksum, ColumnSum
from migration_assets.model.cutover import Finding
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Manifest, Route, Snapshot
from migration_assets.model.outcome import Comparison, Failed, Notice
from migration_assets.model.partition import Partition
from migration_assets.model.plan import ServerFacts, TablePlan
from migration_assets.model.table import Table, TableName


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
        on_target: Callable[[ChangedKeys], Checksum],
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


@dataclass(frozen=True)
class ExportOrder:
    partition: Partition
    route: Route
    # An empty folder in the staging area. Files load in the order of their names.
    prefix: str
    # An earlier export under the same plan. If the rows up to its mark are provably untouched,
    # the source may write only those past it, and return their fingerprints as a tail.
    base: Manifest | None = None


@dataclass(frozen=True)
class Choice:
    """The partitions that a table's `partitions` setting can mean, on any date."""

    partitions: dict[str, Partition]
    # Ids that belong to other runs' dates. They count once they are loaded, or asked for by name.
    on_request: frozenset[str] = frozenset()
    # What this run should find and the source lacks. The other partitions still move.
    missing: tuple[Failed | Notice, ...] = ()


class Source(ABC):
    """Built from the settings and the bucket, without connecting. Safe across threads."""

    @abstractmethod
    def facts(self) -> ServerFacts: ...

    @abstractmethod
    def precheck(self, probe_prefix: str) -> list[str]:
        """Tests access, and returns the keys of the files that it wrote under the prefix."""

    @abstractmethod
    def list_tables(self, patterns: Sequence[Pattern]) -> list[TableName]:
        """Every name in the databases that the patterns cover."""

    @abstractmethod
    def describe(self, names: Collection[TableName]) -> Catalogue:
        """Names that do not exist are left out."""

    @abstractmethod
    def partitions(self, tables: Collection[Table]) -> dict[TableName, dict[str, Partition]]:
        """Each table's partitions by id, without reading rows."""

    @abstractmethod
    def check(self, plan: TablePlan) -> None:
        """Raises if the plan's filter or expressions cannot run, or a grant is missing."""

    @abstractmethod
    def checksums(
        self, plan: TablePlan, ids: Collection[str], *, instant: int | None = None
    ) -> dict[str, Checksum]:
        """Of the rows as they are now, less those expired by `instant`. Leaves out empty ones."""

    @abstractmethod
    def export(
        self, plan: TablePlan, orders: Sequence[ExportOrder], *, cautious: bool
    ) -> Mapping[str, Snapshot | MigrationError]:
        """Writes a consistent snapshot of each partition that still exists, or says what stops it.

        `cautious` follows a failed load: assume that the rows change while they are read.
        """

    @abstractmethod
    def cancel(self) -> None:
        """Stops the statements under way, and refuses further heavy ones."""

    def choose(self, table: TableName, listed: dict[str, Partition]) -> Choice | None:
        """None unless the source reads the `partitions` setting in a language of its own."""
        return None

    def business_date(self, plan: TablePlan, partition: Partition) -> date | None:
        """The date on which the table's settings choose this partition, if they tell."""
        return None

    def change_log(self) -> ChangeLog:
        raise MigrationError("`sync: rows` needs a MySQL source.")

    def reads_together(self, plan: TablePlan) -> bool:
        """Whether reading one partition costs a scan of all, so all should come in one call."""
        return False

    def parts_obstacle(self, table: Table) -> str:
        """Why this table cannot leave as parts; empty if it can."""
        return "the source has no parts"

    def expired_rows(self, plan: TablePlan, ids: Collection[str], instant: int) -> int:
        """How many of the rows that it stores either side's TTL has no further use for."""
        return 0

    def column_sum(
        self, plan: TablePlan, ids: Collection[str], column: str, *, instant: int | None
    ) -> ColumnSum:
        """Over the rows that `fingerprints` reads. The column has its name on the target."""
        raise MigrationError("sum_columns needs a ClickHouse source.")

    def statements(self, plan: TablePlan, partition: Partition) -> list[str]:
        """For a dry run: SQL that shows how the partition's rows would be read."""
        return []

    def row_sets(
        self, plan: TablePlan, ids: Collection[str], *, instant: int | None
    ) -> list[RowSet] | None:
        """The rows that `fingerprints` reads, for `diff`. With None, an export stands in."""
        return None

    def position(self, table: TableName) -> str:
        """The place in its log that the last listing of partitions reached, if it has a log."""
        return ""

    def content_hashes(self, tables: Collection[Table]) -> ContentHashes:
        """Hashes the stored bytes of each partition for which metadata can."""
        return {}

    def find_unlogged_partitions(self, tables: Collection[Table]) -> None:
        """Reads the tables for partitions that no log shows, so that later listings have them."""
        return

    def preflight(self, catalogue: Catalogue, names: Collection[TableName]) -> list[Finding]:
        """Looks for writes to these tables that were accepted, and that reads do not show yet."""
        return []

    def replica_lag(self, tables: Collection[Table]) -> dict[TableName, int]:
        """Returns how many seconds each table that is read from a lagging replica is behind."""
        return {}

    def knows_setting(self, name: str) -> bool:
        return False

    def renamed_columns(self, table: Table) -> list[tuple[str, str]]:
        """Recent renames as (old, new), oldest first."""
        return []
