"""Ways to cut a table into partitions, and the listing of those that hold rows.

Each way is said three times: in ClickHouse's SQL, in the source's SQL, and for a single value.
"""

import calendar
import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from migration_assets.clickhouse.sql.quoting import identifier
from migration_assets.config.tables import Period
from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.sources.sql.database import (
    EARLIEST,
    EPOCH,
    LATEST,
    UTC_ZONE,
    AnyTable,
    DatePolicy,
    Server,
    Session,
    SqlColumn,
    Trait,
    is_real_day,
)

NO_VALUE = "0"

_SIGNED = ("Int8", "Int16", "Int32")
_PERIOD_KEYS = {
    "day": "toYYYYMMDD({0})",
    # toMonday() gives the same ids, but only for the years 1970 to 2149.
    "week": "toYYYYMMDD(subtractDays({0}, toDayOfWeek({0}) - 1))",
    "month": "toYYYYMM({0})",
}


class Partitioning(ABC):
    """A way to cut a table. A partition's id is the one that ClickHouse gives it under `key`."""

    column: SqlColumn | None

    @abstractmethod
    def key(self, value: str = "") -> str:
        """Returns ClickHouse's partition key, over the column or over another expression for it."""

    @abstractmethod
    def condition(self, ids: Collection[str]) -> str:
        """Returns the source's condition for these partitions, in a form that an index serves."""

    @property
    @abstractmethod
    def group(self) -> str:
        """The source's SQL for a value that only rows of one partition have."""

    @abstractmethod
    def id_of(self, value: Any) -> str:
        """Returns the partition of a stored value: None, an integer, bytes, or a date's text."""

    def id_of_group(self, group: Any) -> str:
        """Returns the partition of a value of `group`."""
        return NO_VALUE if group is None else str(group)

    def has_id(self, text: str) -> bool:
        """Returns whether this partitioning can give that id."""
        return re.fullmatch(r"-?\d+", text) is not None

    def label(self, partition: str) -> str:
        """Returns the partition's name for people."""
        return partition

    def after(self, partition: str) -> str:
        """Returns a literal for the start of the next range, or nothing after the last."""
        return ""

    @property
    def is_ranged(self) -> bool:
        """Whether each partition is one range of the column."""
        return False

    def is_indexed(self, table: AnyTable) -> bool:
        """Returns whether one partition can be read without scanning the others."""
        return self.column is None or self.column.name in table.indexed


@dataclass(frozen=True)
class Whole(Partitioning):
    """One partition for the whole table."""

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
class _ByColumn(Partitioning):
    column: SqlColumn

    @abstractmethod
    def _key_of(self, value: str) -> str: ...

    def key(self, value: str = "") -> str:
        key = self._key_of(value or identifier(self.column.name))
        return f"ifNull({key}, {NO_VALUE})" if self.column.may_be_null else key


@dataclass(frozen=True)
class ByRange(_ByColumn):
    """Ranges of an integer. Division rounds towards zero on both sides, and NULL counts as zero."""

    width: int

    def _key_of(self, value: str) -> str:
        # ClickHouse reads such a literal as negative when it divides a signed column by it.
        bits = self.width.bit_length()
        wraps = bits in (8, 16, 32) and self.column.plain_type in _SIGNED[: bits // 16 + 1]
        return f"intDiv({value}, {f'toInt64({self.width})' if wraps else self.width})"

    def condition(self, ids: Collection[str]) -> str:
        name = self.column.sql
        ranges = [
            f"{name} BETWEEN {self._ends(int(first))[0]} AND {self._ends(int(last))[1]}"
            for first, last in _runs(ids, lambda key, later: int(key) + 1 == int(later))
        ]
        nulls = [f"{name} IS NULL"] * (NO_VALUE in ids and self.column.is_nullable)
        return " OR ".join([*ranges, *nulls])

    @property
    def group(self) -> str:
        return self.column.quotient_sql(self.width)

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
class ByHash(_ByColumn):
    """Buckets of a string's hash. A refresh scans the table, but moves only part of it."""

    count: int

    def _key_of(self, value: str) -> str:
        return f"modulo(CRC32({value}), {self.count})"

    def condition(self, ids: Collection[str]) -> str:
        return f"{self.group} IN ({', '.join(str(int(key)) for key in ids)})"

    @property
    def group(self) -> str:
        return self.column.bucket_sql(self.count)

    def id_of(self, value: bytes) -> str:
        return str(zlib.crc32(self.column.stored_bytes(value)) % self.count)

    def is_indexed(self, table: AnyTable) -> bool:
        return False


@dataclass(frozen=True)
class ByPeriod(_ByColumn):
    """Days, weeks or months in UTC.

    Unless a policy moves it, a day that does not exist stays where the source sorts it.
    """

    every: Period

    def _key_of(self, value: str) -> str:
        return _PERIOD_KEYS[self.every].format(value)

    def condition(self, ids: Collection[str]) -> str:
        policy, name = self.column.dates, self.column.sql
        tests = [self._range(*run) for run in _runs(ids, self._adjoins)]
        if policy.zero != "stop":
            is_zero = self.column.is_zero_date_sql()
            tests = [f"({' OR '.join(tests)}) AND NOT {is_zero}"]
            tests += [is_zero] * (self.id_of("0000-00-00") in ids)
        if policy.out_of_range == "clamp":
            is_outside = self.column.is_out_of_range_sql()
            tests = [f"({' OR '.join(tests)}) AND NOT {is_outside}"]
            for end, side in ((EARLIEST, "<"), (LATEST, ">")):
                tests += [f"{name} {side} '{end}' AND {is_outside}"] * (self.id_of(end) in ids)
        return " OR ".join(tests)

    @property
    def group(self) -> str:
        return self.column.day_sql()

    def id_of_group(self, group: str | None) -> str:
        return self.id_of(group)

    def id_of(self, value: str | None) -> str:
        day = _day(value, self.column.dates) if value else None
        if day is None:
            return NO_VALUE
        if self.every == "month":
            return str(day.year * 100 + day.month)
        day -= timedelta(day.weekday() if self.every == "week" else 0)
        return str(day.year * 10_000 + day.month * 100 + day.day)

    def has_id(self, text: str) -> bool:
        try:
            return text == NO_VALUE or self.id_of(str(self._first_day(text))) == text
        except ValueError:
            return False

    def label(self, partition: str) -> str:
        if partition == NO_VALUE:
            return "no-date"
        return partition if self.every == "month" else str(self._first_day(partition))

    def after(self, partition: str) -> str:
        if partition == NO_VALUE:
            return f"'{date.min}'"
        first = self._first_day(partition)
        days = {"day": 1, "week": 7, "month": calendar.monthrange(first.year, first.month)[1]}
        is_last = (date.max - first).days < days[self.every]
        return "" if is_last else f"'{first + timedelta(days[self.every])}'"

    @property
    def is_ranged(self) -> bool:
        return self.column.dates == DatePolicy() and Trait.LOCALLY_ORDERED not in self.column.traits

    def _first_day(self, partition: str) -> date:
        number = int(partition) * 100 + 1 if self.every == "month" else int(partition)
        return date(number // 10_000, number // 100 % 100, number % 100)

    def _adjoins(self, partition: str, later: str) -> bool:
        return self.after(partition) == f"'{self._first_day(later)}'"

    def _range(self, first: str, last: str) -> str:
        column, end = self.column, self.after(last)
        before = column.compare_day_sql("<", end)
        if first == NO_VALUE:
            return f"{column.sql} IS NULL OR {before}" if end else "TRUE"
        start = column.compare_day_sql(">=", f"'{self._first_day(first)}'")
        return f"{start} AND {before}" if end else start


def list_partitions(
    server: Server, table: AnyTable, cut: Partitioning, most: int = 2**32
) -> dict[str, int]:
    """Returns each partition's estimated rows. Gives up once it has found more than `most`."""
    if cut.column is None:
        return {WHOLE_TABLE: table.rows}
    zone = table.time_zone if Trait.VIRTUAL in cut.column.traits else UTC_ZONE
    if cut.is_indexed(table) and cut.is_ranged:
        with server.session(zone) as session:
            ids = _hop(session, table.sql, cut.column.sql, cut, most)
        return dict.fromkeys(ids, table.rows // max(len(ids), 1))
    # A month has up to 32 groups.
    sql = f"SELECT {cut.group}, COUNT(*) FROM {table.sql} GROUP BY 1 LIMIT {32 * most + 1}"
    rows: Counter[str] = Counter()
    for group, count in server.rows(sql, zone):
        rows[cut.id_of_group(group)] += count
    return dict(rows)


def _hop(session: Session, source: str, column: str, cut: Partitioning, most: int) -> set[str]:
    """Finds the partitions with one index look-up for each."""
    ids = {NO_VALUE for _ in session.rows(f"SELECT 1 FROM {source} WHERE {column} IS NULL LIMIT 1")}
    condition = "TRUE"
    while len(ids) <= most:
        first = f"SELECT {cut.group} FROM {source} WHERE {column} IS NOT NULL AND {condition}"
        found = session.rows(f"{first} ORDER BY {column} LIMIT 1")
        if not found:
            break
        ids.add(key := cut.id_of_group(found[0][0]))
        if not (start := cut.after(key)):
            break
        condition = f"{column} >= {start}"
    return ids


def _runs(ids: Collection[str], adjoins: Callable[[str, str], bool]) -> list[tuple[str, str]]:
    """Returns the ends of each run of neighbours, since a scan tests each range on every row."""
    runs: list[tuple[str, str]] = []
    for key in sorted(ids, key=int):
        runs.append((runs.pop()[0] if runs and adjoins(runs[-1][1], key) else key, key))
    return runs


def _day(text: str, policy: DatePolicy) -> date | None:
    """Returns the day that decides a value's partition, after the table's policies."""
    if is_real_day(text):
        is_clamped = policy.out_of_range == "clamp"
        return date.fromisoformat(
            min(max(text[:10], EARLIEST), LATEST) if is_clamped else text[:10]
        )
    if policy.zero != "stop":
        return None if policy.zero == "nullify" else date.fromisoformat(EPOCH)
    year, month, day = map(int, text[:10].split("-"))
    if (year, month, day) < (1, 1, 1):
        return None
    if not month:
        return date(year - 1, 12, 31)
    return date(year, month, 1) + timedelta(min(day, calendar.monthrange(year, month)[1]) - 1)
