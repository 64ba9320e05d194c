"""What a target does if it can hold ClickHouse's views, dictionaries and functions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from migration_assets.model.table import TableName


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
