"""Ways to cut a table, each said three times: to ClickHouse, to MySQL, and for one value."""

import calendar
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, ClassVar

from migration_assets.clickhouse import quoting as clickhouse
from migration_assets.config.mysql import Period
from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.sources.mysql import lines
from migration_assets.sources.mysql.columns import DatePolicy, MySqlColumn
from migration_assets.sources.mysql.quoting import identifier

NO_VALUE = "0"

_SIGNED = ("Int8", "Int16", "Int32")
_PERIOD_KEYS = {
    "day": "toYYYYMMDD({0})",
    # toMonday() gives the same ids, but only for the years 1970 to 2149.
    "week": "toYYYYMMDD(subtractDays({0}, toDayOfWeek({0}) - 1))",
    "month": "toYYYYMM({0})",
}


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
class _ByColumn(Partitioning):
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
class ByRange(_ByColumn):
    """Division rounds towards zero on both sides. NULL counts as zero."""

    width: int

    def _key_of(self, value: str) -> str:
        # ClickHouse reads such a literal as negative when it divides a signed column by it.
        bits = self.width.bit_length()
        wraps = bits in (8, 16, 32) and self.column.plain_type in _SIGNED[: bits // 16 + 1]
        return f"intDiv({value}, {f'toInt64({self.width})' if wraps else self.width})"

    def condition(self, ids: Collection[str]) -> str:
        ranges = ["{} BETWEEN {} AND {}".format(self._name, *self._ends(int(key))) for key in ids]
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
class ByHash(_ByColumn):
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


@dataclass(frozen=True)
class ByPeriod(_ByColumn):
    """In UTC. Unless a policy moves it, a day that does not exist stays where MySQL sorts it."""

    every: Period

    def _key_of(self, value: str) -> str:
        return _PERIOD_KEYS[self.every].format(value)

    def condition(self, ids: Collection[str]) -> str:
        policy, name = self.column.dates, self._name
        tests = [self._range(key) for key in ids]
        if policy.zero != "stop":
            is_zero = lines.is_zero_date(self.column)
            tests = [f"({' OR '.join(tests)}) AND NOT {is_zero}"]
            tests += [is_zero] * (self.id_of("0000-00-00") in ids)
        if policy.out_of_range == "clamp":
            is_outside = lines.is_out_of_range(self.column)
            tests = [f"({' OR '.join(tests)}) AND NOT {is_outside}"]
            for end, side in ((lines.EARLIEST, "<"), (lines.LATEST, ">")):
                tests += [f"{name} {side} '{end}' AND {is_outside}"] * (self.id_of(end) in ids)
        return " OR ".join(tests)

    @property
    def group(self) -> str:
        return f"LEFT({self._name}, 10)"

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
        return self.column.dates == DatePolicy()

    def _first_day(self, partition: str) -> date:
        number = int(partition) * 100 + 1 if self.every == "month" else int(partition)
        return date(number // 10_000, number // 100 % 100, number % 100)

    def _range(self, partition: str) -> str:
        end = self.after(partition)
        if partition == NO_VALUE:
            return f"{self._name} IS NULL OR {self._name} < {end}"
        start = f"{self._name} >= '{self._first_day(partition)}'"
        return f"{start} AND {self._name} < {end}" if end else start


def _day(text: str, policy: DatePolicy) -> date | None:
    year, month, day = map(int, text[:10].split("-"))
    if not (year and month and 0 < day <= calendar.monthrange(year, month)[1]):
        if policy.zero != "stop":
            return None if policy.zero == "nullify" else date.fromisoformat(lines.EPOCH)
        if (year, month, day) < (1, 1, 1):
            return None
        if not month:
            return date(year - 1, 12, 31)
        return date(year, month, 1) + timedelta(min(day, calendar.monthrange(year, month)[1]) - 1)
    if policy.out_of_range == "clamp":
        return date.fromisoformat(min(max(text[:10], lines.EARLIEST), lines.LATEST))
    return date(year, month, day)
