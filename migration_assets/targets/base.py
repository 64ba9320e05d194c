"""What every target does: create a table; load, check and publish its partitions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.row_sets import RowSet
from migration_assets.clickhouse.staged_files import StagingSql
from migration_assets.clickhouse.system_tables import ContentHashes
from migration_assets.config.staging import StagingSettings
from migration_assets.config.tables import TableSettings
from migration_assets.model.cdc import ChangedKeys, Sums
from migration_assets.model.checksum import Checksum, ColumnSum
from migration_assets.model.cutover import Finding
from migration_assets.model.definitions import Item
from migration_assets.model.errors import UsageError
from migration_assets.model.manifest import Field, Manifest
from migration_assets.model.partition import PartitionState, Parts, ShardPartition
from migration_assets.model.plan import Conversion, Design, ServerFacts, TablePlan
from migration_assets.model.table import Column, Table, TableName
from migration_assets.model.transforms import RejectedRows, TransformedExport
from migration_assets.targets.seal_tables import SealTables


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


@dataclass(frozen=True)
class Present:
    # Each different text that the nodes have.
    texts: frozenset[str]
    is_everywhere: bool
    # It is a queue, or stands for data on another server.
    is_external: bool = False


class ObjectHost(ABC):
    # Whether objects go to every node of a cluster.
    spans_cluster: bool

    @abstractmethod
    def find(self, names: Collection[TableName]) -> dict[TableName, Present]:
        """The CREATE statements of those that exist, of any kind."""

    @abstractmethod
    def functions(self) -> dict[str, Present]:
        """What follows AS in each SQL function."""

    @abstractmethod
    def materialized_views(self) -> dict[TableName, str]: ...

    @abstractmethod
    def loaded_dictionaries(self, names: Collection[TableName]) -> set[TableName]:
        """Returns the dictionaries among these names, less those known to hold nothing yet."""

    @abstractmethod
    def reload_dictionary(self, name: TableName, *, dry_run: bool) -> None:
        """Has every node read its rows again. A dry run only raises if the grant is missing."""

    @abstractmethod
    def is_same(self, wanted: str, found: str) -> bool:
        """Whether two statements differ only in how servers print them."""

    @abstractmethod
    def create(self, database: str, statements: Sequence[str]) -> None:
        """Safe to repeat."""


class Transformer(ABC):
    @abstractmethod
    def result_type(self, name: str, sql: str, inputs: Sequence[Field], table: TableName) -> str:
        """Raises if the expression cannot run, or could not be checked."""

    @abstractmethod
    def check(self, plan: TablePlan, probe_key: str) -> None:
        """Raises if it cannot keep the plan's batch size, or write rows that it sets aside."""

    @abstractmethod
    def reject(
        self, plan: TablePlan, lock: "PartitionLock", transformed: TransformedExport, key: str
    ) -> RejectedRows | None:
        """Writes the rows that would not load to the file `key`.

        It may stop looking once it has found more than the limit.
        """

    @abstractmethod
    def checksums(
        self, plan: TablePlan, transformed: TransformedExport
    ) -> tuple[Checksum, Checksum]:
        """Of the files' rows that are not rejected: as exported, and as they will be written."""

    @abstractmethod
    def landing(
        self, plan: TablePlan, export: Manifest, instant: int | None
    ) -> dict[str, Checksum]:
        """What each target partition should hold of these rows at the instant."""

    @abstractmethod
    def settle_conflicts(
        self,
        plan: TablePlan,
        lock: "PartitionLock",
        scratch: "Scratch",
        ids: Collection[str],
        prefix: str,
    ) -> dict[str, RejectedRows]:
        """Leaves one row of each key in these partitions, and writes the rest under the prefix.

        Under `mode: append` the live rows count too. Those that are to be replaced are written,
        and stay where they are.
        """

    @abstractmethod
    def merge(self, plan: TablePlan, merged: "Scratch", pending_append: "PendingAppend") -> None:
        """Fills a scratch table with the parcel's rows, and the live rows that have other keys."""


class PendingAppend(ABC):
    """Checked rows that are bound to be appended, by this run or by the next."""

    token: str

    @abstractmethod
    def shard_partitions(self) -> dict[ShardPartition, PartitionState]:
        """Lists the non-empty slots that it still holds."""

    @abstractmethod
    def deliver(self, skipping: Collection[ShardPartition] = ()) -> None: ...

    @abstractmethod
    def arrived(
        self, before: Mapping[ShardPartition, int], manifest: Manifest | None
    ) -> set[ShardPartition]:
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
    def link_live(self, shard_partitions: Mapping[ShardPartition, PartitionState]) -> None:
        """Adds the rows of these live slots. Called only for a table that has parts."""

    @abstractmethod
    def load_additions(self, manifest: Manifest, previous: Manifest) -> None:
        """Loads the rows that the previous export lacks, counting duplicates."""

    @abstractmethod
    def checksums(
        self, fields: Sequence[Field], *, final: bool, instant: int | None = None
    ) -> dict[ShardPartition, Checksum]: ...

    @abstractmethod
    def shard_partitions(
        self, ids: Collection[str] | None = None
    ) -> dict[ShardPartition, PartitionState]:
        """Lists the non-empty slots. Raises if it no longer shows rows that it has shown."""

    @abstractmethod
    def absorb(self, other: "Scratch") -> None:
        """Takes the other's rows, and drops it."""

    @abstractmethod
    def publish(
        self,
        staged: Mapping[ShardPartition, PartitionState],
        live: Mapping[ShardPartition, PartitionState],
    ) -> None:
        """Replaces each staged slot atomically, and empties the other live ones.

        Both are as last seen. Loaders go through `load/publish.py`.
        """

    @abstractmethod
    def seal(self) -> PendingAppend: ...


class PartitionLock(ABC):
    """The right to publish some partitions. A newer run takes it by dropping our scratch tables."""

    scratch: Scratch

    @abstractmethod
    def another_scratch(self) -> Scratch: ...

    @abstractmethod
    def pending_appends(self) -> list[PendingAppend]:
        """What earlier claims sealed and did not finish delivering, now ours."""


class LiveTable(ABC):
    @abstractmethod
    def lock(self, names: Collection[str] | None) -> AbstractContextManager[PartitionLock]:
        """Taken before the source is read, so a slow run cannot publish last. None is all."""

    @abstractmethod
    def shard_partitions(
        self, ids: Collection[str] | None = None
    ) -> dict[ShardPartition, PartitionState]:
        """Non-empty slots, from metadata."""

    @abstractmethod
    def checksums(
        self, fields: Sequence[Field], ids: Collection[str], *, instant: int | None = None
    ) -> dict[ShardPartition, Checksum]: ...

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
    def displaced_rows(self, partition: str, sets: Sequence[RejectedRows]) -> RowSet:
        """Rows that lost a conflict, of which only the digests are read."""

    @abstractmethod
    def partitions_for(self, manifest: Manifest) -> set[str]:
        """Where the export's rows would land."""

    @abstractmethod
    def rows_present(
        self, manifest: Manifest, ids: Collection[str], *, instant: int | None
    ) -> tuple[Checksum, Checksum]:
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
    def shard_partitions(
        self, tables: Collection[Table]
    ) -> dict[TableName, dict[ShardPartition, PartitionState]]: ...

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

    def change_applier(self) -> "ChangeApplier":
        raise UsageError("`sync: rows` needs a ClickHouse target.")

    def transformer(self) -> Transformer:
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


class ChangeApplier(ABC):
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
    ) -> dict[ShardPartition, Sums]:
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
    ) -> dict[ShardPartition, Sums]:
        """Adds a tombstone for each live row that has one of these keys, or a loaded row's."""

    @abstractmethod
    def deleted_rows(self, plan: TablePlan, scratch: Scratch) -> dict[str, int]:
        """Counts, by partition, the tombstones of a batch whose keys have no new row."""

    @abstractmethod
    def attach(
        self, plan: TablePlan, scratch: Scratch, shard_partitions: Collection[ShardPartition]
    ) -> None:
        """Adds the scratch table's rows to the live one, atomically in each slot."""


class Publisher(ABC):
    """For one live table."""

    # False where rows are copied and not linked, so that only a scan can read them back.
    has_part_hashes: bool
    # What to try if a write keeps reading back wrong.
    read_back_remedy: str

    @abstractmethod
    def parts(
        self, ids: Collection[str], staged: Scratch | PendingAppend | None = None
    ) -> tuple[Parts, Parts]:
        """Lists the parts of the live table and of the staged one, if they have hashes."""

    @abstractmethod
    def has_stable_default(self, column: Column) -> bool:
        """Returns whether the value that a load gives this column follows from the row alone."""

    @abstractmethod
    def filled_columns(
        self, columns: Sequence[Column], ids: Collection[str], batch: Scratch | None
    ) -> dict[str, list[str]]:
        """Names, by partition, the columns in which a live row differs from the default.

        With a batch of changes, only the rows that it supersedes are read.
        """

    @abstractmethod
    def keep_copy(self, ids: Collection[str], until: float) -> tuple[TableName, Checksum]:
        """Copies live partitions into a new table, which a sweep drops after `until`."""

    @abstractmethod
    def load_copy(self, scratch: Scratch, copy: TableName, columns: Collection[str]) -> None:
        """Loads these columns of a copy's rows."""

    @abstractmethod
    def overlay_live(self, scratch: Scratch, partition: str) -> None:
        """Under `sync: rows`, adds the live rows, which replace any that have their keys."""

    @abstractmethod
    def drop_copy(self, copy: TableName) -> None:
        """Drops a copy ahead of its time."""
