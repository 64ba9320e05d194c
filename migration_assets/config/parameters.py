"""DataWorks' scheduling parameters, such as `${bizdate}`, `${yyyymm-1}` and `$[hh24-1/24]`.

Braces count from the business date, which is the day before the scheduled time. Square brackets
count from the scheduled time itself. A value holds only digits, spaces and `-/:._`.
"""

import calendar
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from fractions import Fraction
from math import prod
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field

from migration_assets.config.values import Section
from migration_assets.model.errors import UsageError

MAX_BUSINESS_DATES = 3660

_DAY = timedelta(days=1)
_FIELDS = {
    "yyyy": "%Y",
    "yy": "%y",
    "mm": "%m",
    "dd": "%d",
    "hh24": "%H",
    "hh12": "%I",
    "hh": "%I",
    "mi": "%M",
    "ss": "%S",
}
_NAMED = {
    "bizdate": "${yyyymmdd}",
    "bizmonth": "$[add_months(yyyymm,-1)]",
    "cyctime": "$[yyyymmddhh24miss]",
    "gmtdate": "$[yyyymmdd]",
}
_FIELD = "|".join(_FIELDS)
_FORMAT = rf"(?P<format>(?:{_FIELD})(?:[-/:._ ]?(?:{_FIELD}))*)"
_PRODUCT = r"\d{1,5}(?:\*\d{1,5})?"
_SHIFTED = re.compile(
    rf"{_FORMAT} *(?P<offset>(?:[+-] *{_PRODUCT}(?:/[1-9]\d{{0,4}}){{0,3}} *){{0,4}})"
)
_ADD_MONTHS = re.compile(rf"add_months\( *{_FORMAT} *, *(?P<offset>[+-]?{_PRODUCT}) *\)")
# `$[0]` is a JSON path, so square brackets count only if a format follows. `$${` is a plain `${`.
_REFERENCE = re.compile(
    r"\$(?:\$(?=[{\[])|\{[^{}]*\}?"
    rf"|\[ *(?:{_FIELD}|add_months)[^\[\]]*\]?|(?:{'|'.join(_NAMED)})\b)",
    re.IGNORECASE,
)
_ESCAPE = "$$"


@dataclass(frozen=True)
class _Parameter:
    format: str  # for strftime
    from_business_date: bool
    months: int
    days: Fraction

    @property
    def has_time(self) -> bool:
        return self.days.denominator > 1 or bool(re.search("%[HIMS]", self.format))

    def value(self, scheduled: datetime) -> str:
        moment = _add_months(scheduled - _DAY * self.from_business_date, self.months)
        # Days follow the wall clock, and hours the time that has passed.
        moment += timedelta(days=int(self.days))
        rest = timedelta(seconds=round((self.days - int(self.days)) * 86400))
        return (moment.astimezone(UTC) + rest).astimezone(scheduled.tzinfo).strftime(self.format)


def _add_months(moment: datetime, months: int) -> datetime:
    year, month = divmod(moment.year * 12 + moment.month - 1 + months, 12)
    last_day = calendar.monthrange(year, month + 1)[1]
    return moment.replace(year=year, month=month + 1, day=min(moment.day, last_day))


def _amount(offset: str) -> Fraction:
    total = Fraction()
    for term in re.findall(r"[+-]?[\d*/]+", offset.replace(" ", "")):
        factors, *divisors = term.split("/")
        total += Fraction(prod(map(int, factors.split("*"))), prod(map(int, divisors)))
    return total


def _name(reference: str) -> str:
    is_closed = reference.startswith("${") and reference.endswith("}")
    return (reference[2:-1] if is_closed else reference[1:]).strip().lower()


def _parse(reference: str) -> _Parameter:
    text = _NAMED.get(_name(reference), reference.lower())
    body, has_braces = text[2:-1].strip(), text[1] == "{"
    match = _SHIFTED.fullmatch(body) or _ADD_MONTHS.fullmatch(body)
    if not match or text[1] + text[-1] not in ("{}", "[]"):
        raise ValueError(
            f"{reference[:60]} is not a scheduling parameter. Write ${{bizdate}}, a format such as "
            "${yyyy-mm-dd-1} or $[hh24-1/24], or $${ for a plain ${"
        )
    layout = re.sub(_FIELD, lambda field: _FIELDS[field[0]], match["format"])
    amount = _amount(match["offset"])
    parameter = _Parameter(layout, has_braces, 0, amount)
    if has_braces and parameter.has_time:
        raise ValueError(f"{reference} counts in whole days; for times write $[{body}]")
    if match.re is _ADD_MONTHS or (has_braces and "%d" not in layout):
        in_years = match.re is _SHIFTED and "%m" not in layout
        parameter = _Parameter(
            layout, has_braces, int(amount) * (12 if in_years else 1), Fraction()
        )
    if abs(parameter.months) > 1200 or abs(parameter.days) > 36525:
        raise ValueError(f"{reference} reaches more than 100 years away")
    return parameter


def _parameters(text: str) -> list[_Parameter]:
    return [_parse(found) for found in _REFERENCE.findall(text) if found != _ESCAPE]


def has_parameters(text: str) -> bool:
    """Says whether the text has a scheduling parameter. Raises ValueError for a bad one."""
    return bool(_parameters(text))


def depends_on_time_of_day(text: str) -> bool:
    """Says whether a parameter in the text changes within a day."""
    return any(parameter.has_time for parameter in _parameters(text))


def expand(text: str, scheduled: datetime, others: Mapping[str, str] | None = None) -> str:
    """Fills in the parameters. `others` gives further `${name}`s, already quoted."""

    def value(match: re.Match[str]) -> str:
        if others and _name(match[0]) in others:
            return others[_name(match[0])]
        return "$" if match[0] == _ESCAPE else _parse(match[0]).value(scheduled)

    return _REFERENCE.sub(value, text)


def as_regex(text: str, plain: Callable[[str], str] = re.escape) -> str:
    """Returns a regular expression for the text on any date, with a group for each parameter."""
    first, *between = map(plain, _REFERENCE.split(text))
    for reference, after in zip(_REFERENCE.findall(text), between, strict=True):
        if reference == _ESCAPE:
            first += r"\$" + after
        else:
            layout = re.escape(_parse(reference).format).replace("%Y", "[0-9]{4}")
            first += f"({re.sub('%.', '[0-9]{2}', layout)}){after}"
    return first


def business_date_in(
    text: str, expanded: str, plain: Callable[[str], str] = re.escape
) -> date | None:
    """Returns the business date on which the text reads as `expanded`, if a parameter tells."""
    match = re.fullmatch(as_regex(text, plain), expanded, re.DOTALL)
    for parameter, value in zip(_parameters(text), match.groups(), strict=True) if match else ():
        is_date = re.search("%[Yy]", parameter.format) and {"%m", "%d"} <= set(
            re.findall("%.", parameter.format)
        )
        if is_date and not parameter.months and parameter.days.denominator == 1:
            try:
                day = datetime.strptime(value, parameter.format).replace(tzinfo=UTC).date()
                return day - _DAY * (int(parameter.days) + (not parameter.from_business_date))
            except (ValueError, OverflowError):
                return None
    return None


def business_dates(text: str) -> list[date]:
    """Parses 20240131 or 2024-01-31, or two of them with `..` between."""
    ends = text.split("..", 1)
    try:
        first, last = (date.fromisoformat(end.strip()) for end in (ends[0], ends[-1]))
    except ValueError:
        raise UsageError(
            f"bizdate {text[:40]!r} is not a date. Write 20240131, or 20240101..20240131."
        ) from None
    if not (
        0 <= (last - first).days < MAX_BUSINESS_DATES and 1900 <= first.year <= last.year < 9000
    ):
        raise UsageError(
            f"bizdate {text} must run forwards, from 1900 on, over at most "
            f"{MAX_BUSINESS_DATES:,} days."
        )
    return [first + _DAY * n for n in range((last - first).days + 1)]


def _valid_template(text: str) -> str:
    _parameters(text)
    return text


def _valid_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("expected a time zone such as Asia/Shanghai or UTC") from None
    return name


Template = Annotated[str, AfterValidator(_valid_template)]
TimeZone = Annotated[str, AfterValidator(_valid_zone)]


class ScheduleSettings(Section):
    """The `schedule` section."""

    cron: str | None = Field(
        default=None, description="From MaxCompute: load on this schedule while `up` runs."
    )
    time_zone: TimeZone = Field(
        default="UTC", description="Of `cron`, and of scheduling parameters."
    )
    bizdate: str = Field(
        default="",
        description=(
            "The business date, or `FIRST..LAST`. Usually left to `--bizdate`. Unset: yesterday."
        ),
    )
    scheduled_at: str = Field(
        default="", description="The time that parameters count from. Unset: the start of the run."
    )

    def scheduled_times(self) -> list[datetime]:
        """Returns what this run's parameters count from: one time for each business date."""
        zone = ZoneInfo(self.time_zone)
        try:
            at = datetime.fromisoformat(self.scheduled_at) if self.scheduled_at else None
        except ValueError:
            raise UsageError("scheduled_at must be a time such as 2024-01-31T02:00.") from None
        if at:
            at = at.astimezone(zone) if at.tzinfo else at.replace(tzinfo=zone)
        if not self.bizdate:
            return [at or datetime.now(zone)]
        clock = at.time() if at else time()
        return [self.scheduled_time_of(day, clock) for day in business_dates(self.bizdate)]

    def scheduled_time_of(self, business_date: date, clock: time = time()) -> datetime:
        """Returns the time at which a business date is loaded, which is on the next day."""
        return datetime.combine(business_date + _DAY, clock, ZoneInfo(self.time_zone))
