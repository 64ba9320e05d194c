"""Ways to cut a table, each said three times: to ClickHouse, to MySQL, and for one value."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from migration_assets.clickhouse import quoting as clickhouse
from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.sources.mysql.columns import MySqlColumn
from migration_assets.sources.mysql.quoting import identifier

NO_VALUE = "0"

_SIGNED = ("Int8", "Int16", "Int32")


class Partitioning(ABC):
    """A partition's id is the one that ClickHouse gives it under `key`."""

    column: MySqlColumn | None
    # Whether an index on the column narrows a scan to about one partition.
    has_ranges: ClassVar[bool] = True

    @abstractmethod
    def key(self, value: str = "") -> str:
        """In ClickHouse's SQL, over the column or over another expression for its value."""

    @abstractmethod
    def condition(self, ids: Collection[str]) -> str:
        """In MySQL's SQL, so that an index can serve it."""

    @property
    @abstractmethod
    def group(self) -> str:
        """MySQL's SQL for a value that only rows of one partition share."""

    @abstractmethod
    def id_of_group(self, group: Any) -> str: ...

    @abstractmethod
    def id_of(self, value: Any) -> str:
        """For a stored value: None, an integer, bytes, or a date's text."""

    @abstractmethod
    def has_id(self, text: str) -> bool: ...

    def label(self, partition: str) -> str:
        return partition

    def after(self, partition: str) -> str:
        """A MySQL literal for the start of the next range. Empty after the last."""
        return ""

    @property
    def is_ranged(self) -> bool:
        """Whether each partition is one range of the column."""
        return False


@dataclass(frozen=True)
class Whole(Partitioning):
    column: None = None

    def key(self, value: str = "") -> str:
        return ""

    def condition(self, ids: Collection[str]) -> str:
        return "TRUE"

    @property
    def group(self) -> str:
        return "''"

    def id_of_group(self, group: Any) -> str:
        return WHOLE_TABLE

    def id_of(self, value: Any) -> str:
        return WHOLE_TABLE

    def has_id(self, text: str) -> bool:
        return text == WHOLE_TABLE


@dataclass(frozen=True)
class ByColumn(Partitioning):
    column: MySqlColumn

    @abstractmethod
    def _key_of(self, value: str) -> str: ...

    def key(self, value: str = "") -> str:
        key = self._key_of(value or clickhouse.identifier(self.column.name))
        return f"ifNull({key}, {NO_VALUE})" if self.column.may_be_null else key

    def id_of_group(self, group: Any) -> str:
        return NO_VALUE if group is None else str(group)

    def has_id(self, text: str) -> bool:
        return re.fullmatch(r"-?\d+", text) is not None

    @property
    def _name(self) -> str:
        return identifier(self.column.name)


@dataclass(frozen=True)
class ByRange(ByColumn):
    """Division rounds towards zero on both sides. NULL counts as zero."""

    width: int

    def _key_of(self, value: str) -> str:
        # ClickHouse reads such a literal as negative when it divides a signed column by it.
        bits = self.width.bit_length()
        wraps = bits in (8, 16, 32) and self.column.plain_type in _SIGNED[: bits // 16 + 1]
        return f"intDiv({value}, {f'toInt64({self.width})' if wraps else self.width})"

    def condition(self, ids: Collection[str]) -> str:
        ranges = [
            f"{self._name} BETWEEN {self._ends(int(first))[0]} AND {self._ends(int(last))[1]}"
            for first, last in runs_of(ids, lambda key, later: int(key) + 1 == int(later))
        ]
        nulls = [f"{self._name} IS NULL"] * (NO_VALUE in ids and self.column.is_nullable)
        return " OR ".join([*ranges, *nulls])

    @property
    def group(self) -> str:
        return f"{self._name} DIV {self.width}"

    def id_of(self, value: int | None) -> str:
        quotient = abs(value or 0) // self.width
        return str(-quotient if value and value < 0 else quotient)

    def after(self, partition: str) -> str:
        return str(self._ends(int(partition))[1] + 1)

    @property
    def is_ranged(self) -> bool:
        return True

    def _ends(self, quotient: int) -> tuple[int, int]:
        start, reach = quotient * self.width, self.width - 1
        return start - reach * (quotient <= 0), start + reach * (quotient >= 0)


@dataclass(frozen=True)
class ByHash(ByColumn):
    """For text or bytes. A refresh scans the table, but moves only a share of it."""

    count: int
    has_ranges: ClassVar[bool] = False

    def _key_of(self, value: str) -> str:
        return f"modulo(CRC32({value}), {self.count})"

    def condition(self, ids: Collection[str]) -> str:
        return f"{self.group} IN ({', '.join(str(int(key)) for key in ids)})"

    @property
    def group(self) -> str:
        return f"CRC32({self._name}) % {self.count}"

    def id_of(self, value: bytes) -> str:
        if self.column.data_type == "binary":  # The log leaves the padding out.
            value = value.ljust(self.column.sizes[0], b"\0")
        return str(zlib.crc32(value) % self.count)


def runs_of(ids: Collection[str], adjoins: Callable[[str, str], bool]) -> list[tuple[str, str]]:
    """The first and last of each run of neighbours: a scan tests each range on every row."""
    runs: list[tuple[str, str]] = []
    for key in sorted(ids, key=int):
        runs.append((runs.pop()[0] if runs and adjoins(runs[-1][1], key) else key, key))
    return runs
