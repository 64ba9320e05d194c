"""What a table's settings select, once their scheduling parameters have values."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from functools import cached_property

from migration_assets.config import parameters
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.hashing import short_hash
from migration_assets.model.outcome import Failed, Notice
from migration_assets.model.plan import Mode
from migration_assets.sources.base import Choice
from migration_assets.sources.maxcompute.catalogue import Layout
from migration_assets.sources.maxcompute.expressions import Condition, Expression, parse_expression
from migration_assets.sources.maxcompute.listing import Listed

_MOST_NAMED = 10


class Chooser:
    """Raises UsageError on use, if the settings do not suit the table."""

    def __init__(
        self, layout: Layout, schedule: parameters.ScheduleSettings, times: Sequence[datetime]
    ) -> None:
        self._layout, self._entry = layout, layout.entry
        self._schedule, self._times = schedule, times
        self._templates = [self._entry.where, *(c.value for c in self._entry.constants.values())]

    def choose(self, listed: Mapping[str, Listed]) -> Choice:
        self._check_templates()
        if not self._expressions:
            return Choice({key: item.partition for key, item in listed.items()})
        possible = {
            key: item
            for key, item in listed.items()
            if any(expression.matches(item.values) for expression in self._expressions)
        }
        wanted, absent = set[str](), []
        for expression in dict.fromkeys(e.at(t) for t in self._times for e in self._expressions):
            found = {key for key, item in possible.items() if expression.matches(item.values)}
            wanted |= found
            absent += [] if found else [str(expression)]
        return Choice(
            {key: item.partition for key, item in possible.items()},
            frozenset(possible.keys() - wanted),
            (self._missing(absent),) if absent else (),
        )

    def business_date(self, values: Mapping[str, str]) -> date | None:
        days = (condition.business_date(values[condition.level]) for condition in self._dating)
        return next(filter(None, days), None)

    def expand(self, template: str, values: Mapping[str, str] | None) -> str:
        """`where` or a constant, for the partition with these values, or else for this run."""
        if values is None or not (self._dating and parameters.has_parameters(template)):
            return parameters.expand(template, self._times[-1])
        if day := self.business_date(values):
            return parameters.expand(template, self._schedule.scheduled_time_of(day))
        raise MigrationError(
            f"`partitions` gives this partition no business date, which {template} needs."
        )

    @property
    def config_hash(self) -> str:
        """Of what shapes the values beyond the plan's own recipe."""
        entry = self._entry
        try:
            dating = [condition.text for condition in self._dating] * self._has_parameters
            texts = self._templates if dating else [self.expand(t, None) for t in self._templates]
        except UsageError:
            return ""  # `choose` reports it, and stops only this table
        zone = self._layout.time_zone if entry.where else ""
        return short_hash(dating, texts, entry.null_collections, zone)

    @cached_property
    def _expressions(self) -> list[Expression]:
        name, levels = self._layout.name, self._layout.levels
        if self._entry.partitions and not levels and self._entry.pattern.exact_name:
            raise UsageError(f"{name} is not partitioned. Remove `partitions`, or use `where`.")
        is_number = {level: self._layout.is_number(level) for level in levels}
        expressions = []
        for text in (self._entry.partitions or ()) if levels else ():
            try:
                expressions.append(parse_expression(text, is_number))
            except ValueError as error:
                raise UsageError(f"`partitions` of {name}, in {text!r}: {error}.") from None
        return expressions

    @cached_property
    def _dating(self) -> list[Condition]:
        """The conditions from which a partition's own business date can be read."""
        conditions = (c for expression in self._expressions for c in expression.conditions)
        return [c for c in conditions if c.business_date(c.at(self._times[-1]).text)]

    @cached_property
    def _has_parameters(self) -> bool:
        try:
            return any(map(parameters.has_parameters, self._templates))
        except ValueError as error:
            raise UsageError(f"`where` of {self._layout.name}: {error}.") from None

    def _check_templates(self) -> None:
        subject = f"In `where` and `constants` of {self._layout.name}, parameters"
        if not self._has_parameters:
            return
        if any(map(parameters.depends_on_time_of_day, self._templates)):
            raise UsageError(f"{subject} count in whole days. Select hours with `partitions`.")
        if not self._dating and self._entry.mode is not Mode.OVERWRITE:
            raise UsageError(
                f"{subject} would make each day's rows replace those of the day before. Add "
                "`partitions: ds=${bizdate}`, so that each partition keeps its own date, or "
                "accept that with `mode: overwrite`."
            )
        if not self._dating and len(self._times) > 1:
            raise UsageError(f"{subject} take one business date a run.")

    def _missing(self, absent: Sequence[str]) -> Failed | Notice:
        more = f" and {len(absent) - _MOST_NAMED:,} more" if absent[_MOST_NAMED:] else ""
        text = f"No partition matches {'; '.join(absent[:_MOST_NAMED])}{more}."
        if self._entry.missing_partitions == "ignore":
            return Notice(self._layout.name, text)
        remedy = "Wait for it, correct `partitions`, or set `missing_partitions: ignore`."
        return Failed(self._layout.name, (), f"{text} {remedy}")
