"""Cuts a table by day, week or month."""

import calendar
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, timedelta

from migration_assets.config.mysql import Period
from migration_assets.sources.mysql import lines, timestamps
from migration_assets.sources.mysql.columns import DatePolicy
from migration_assets.sources.mysql.partitioning import NO_VALUE, ByColumn, runs_of

_PERIOD_KEYS = {
    "day": "toYYYYMMDD({0})",
    # toMonday() gives the same ids, but only for the years 1970 to 2149.
    "week": "toYYYYMMDD(subtractDays({0}, toDayOfWeek({0}) - 1))",
    "month": "toYYYYMM({0})",
}


@dataclass(frozen=True)
class ByPeriod(ByColumn):
    """In UTC. Unless a policy moves it, a day that does not exist stays where MySQL sorts it."""

    every: Period

    def _key_of(self, value: str) -> str:
        return _PERIOD_KEYS[self.every].format(value)

    def condition(self, ids: Collection[str]) -> str:
        policy, name = self.column.dates, self._name
        tests = [self._range(*run) for run in runs_of(ids, self._adjoins)]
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
        text = timestamps.utc_text(self.column) if self.column.is_local else self._name
        return f"LEFT({text}, 10)"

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
        column = self.column
        return column.dates == DatePolicy() and not (column.is_local and column.is_virtual)

    def _first_day(self, partition: str) -> date:
        number = int(partition) * 100 + 1 if self.every == "month" else int(partition)
        return date(number // 10_000, number // 100 % 100, number % 100)

    def _adjoins(self, partition: str, later: str) -> bool:
        return self.after(partition) == f"'{self._first_day(later)}'"

    def _range(self, first: str, last: str) -> str:
        column, name, end = self.column, self._name, self.after(last)
        before = timestamps.is_before(column, end) if column.is_local else f"{name} < {end}"
        if first == NO_VALUE:
            return f"{name} IS NULL OR {before}" if end else "TRUE"
        day = f"'{self._first_day(first)}'"
        start = timestamps.is_from(column, day) if column.is_local else f"{name} >= {day}"
        return f"{start} AND {before}" if end else start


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
