"""Partition expressions, as DataWorks writes them: `ds=${bizdate},region=eu-*`."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import cached_property
from typing import Any

from migration_assets.config import parameters
from migration_assets.config.patterns import NamePart

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_SIGN = "==|!=|<>|>=|<=|=|>|<"
_SEPARATOR = re.compile(rf"(?:[,/]|\sand\s)(?=\s*\w+\s*(?:{_SIGN}))", re.IGNORECASE)
_CONDITION = re.compile(rf"(\w+)\s*({_SIGN})\s*(?:'([^']*)'|\"([^\"]*)\"|([^'\"=<>,]+))")
_INTEGER = re.compile(r"-?[0-9]{1,20}")


def _wildcards(text: str) -> str:
    return NamePart(text, is_wild=True).regex


@dataclass(frozen=True)
class Condition:
    level: str
    sign: str
    text: str
    is_number: bool

    @cached_property
    def is_dated(self) -> bool:
        return parameters.has_parameters(self.text)

    @property
    def is_equality(self) -> bool:
        return self.sign in ("=", "==")

    def at(self, scheduled: datetime) -> "Condition":
        return (
            replace(self, text=parameters.expand(self.text, scheduled)) if self.is_dated else self
        )

    def holds(self, value: str) -> bool:
        """With parameters: whether it may on some date."""
        if self.is_dated and (self.is_number or not self.is_equality):
            return True
        is_numeric = self.is_number and _INTEGER.fullmatch(value) and _INTEGER.fullmatch(self.text)
        ours, theirs = (int(value), int(self.text)) if is_numeric else (value, self.text)
        if compare := _COMPARISONS.get(self.sign):
            return compare(ours, theirs)
        return (ours == theirs or bool(self._regex.fullmatch(value))) == self.is_equality

    def business_date(self, value: str) -> date | None:
        return (
            parameters.business_date_in(self.text, value, _wildcards) if self.is_equality else None
        )

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(parameters.as_regex(self.text, _wildcards), re.DOTALL)


@dataclass(frozen=True)
class Expression:
    """Levels that it does not mention may have any value."""

    conditions: tuple[Condition, ...]

    def at(self, scheduled: datetime) -> "Expression":
        return Expression(tuple(condition.at(scheduled) for condition in self.conditions))

    def matches(self, values: Mapping[str, str]) -> bool:
        return all(condition.holds(values[condition.level]) for condition in self.conditions)

    def __str__(self) -> str:
        return ",".join(f"{c.level}{c.sign}{c.text}" for c in self.conditions)


def parse_expression(text: str, is_number: Mapping[str, bool]) -> Expression:
    """`is_number` has the table's levels in order. A bare value is one of the first."""
    body = text.removeprefix("/*query*/").strip()
    if not re.search(_SIGN, body):
        body = f"{next(iter(is_number))}={body}"
    conditions = []
    for part in _SEPARATOR.split(body):
        if not (match := _CONDITION.fullmatch(part.strip())):
            raise ValueError("expected something like ds=20240101, ds=2024*,h=01 or ds>=${bizdate}")
        level, value = match[1].lower(), match[3] or match[4] or match[5] or ""
        if level not in is_number:
            raise ValueError(f"the partition columns are {', '.join(is_number)}, not {match[1]}")
        if match[2] in _COMPARISONS and set(value) & set("*?"):
            raise ValueError(f"wildcards go with = and !=, not with {match[2]}")
        if parameters.has_parameters(value) and "$$" in value:
            raise ValueError("expected a value with either parameters or $$, not both")
        conditions.append(Condition(level, match[2], value, is_number[level]))
    return Expression(tuple(conditions))
