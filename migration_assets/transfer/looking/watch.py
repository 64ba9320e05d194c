"""Decides what one look at both sides should set going."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from migration_assets.model.table import TableName
from migration_assets.transfer.planning.survey import Record, Survey

_FIRST_RETRY_SECONDS = 15
_LONGEST_RETRY_SECONDS = 3600
# Stands for work on the table itself: creating it, altering it, or reporting its problem.
TABLE_ITSELF = ""


def retry_pause(tries: int) -> float:
    """In seconds, after so many failures in a row."""
    return min(_FIRST_RETRY_SECONDS * 2.0 ** min(tries - 1, 20), _LONGEST_RETRY_SECONDS)


@dataclass(frozen=True)
class Timer:
    asked_at: int
    tries: int
    # When the partition had last been loaded then. If that is still so, the try failed.
    loaded_at: int


@dataclass(frozen=True)
class Timers:
    """They only ever delay work: losing them forgets no change."""

    format: Literal[1] = 1
    tables: dict[str, dict[str, Timer]] = field(default_factory=dict)


@dataclass
class Due:
    whole: list[TableName] = field(default_factory=list)
    keys: dict[TableName, list[str]] = field(default_factory=dict)
    timers: Timers = field(default_factory=Timers)


@dataclass(frozen=True)
class Watch:
    records: Mapping[TableName, Mapping[str, Record]]
    # Whether the user has asked for the whole table, and so for its new partitions.
    is_followed: Callable[[TableName], bool]
    # Tables that a live run is working on.
    busy: Collection[TableName]
    timers: Timers
    min_interval: float
    now: int
    # Tables whose refresh costs too little to wait for `min_interval`.
    is_eager: Callable[[TableName], bool] = lambda _: False

    def due(self, found: Survey, objects: Collection[TableName] = ()) -> Due:
        wanted = {table: [TABLE_ITSELF] for table in found.problems if self.is_followed(table)}
        for state in found.targets:
            for plan in state.plans:
                records, is_followed = self.records[plan.name], self.is_followed(plan.name)
                keys = [partition.key for partition in state.stale(plan, self.records)]
                keys = [key for key in keys if is_followed or records.get(key, Record()).partition]
                wanted[plan.name] = keys or [TABLE_ITSELF] * bool(plan.statements and is_followed)
                if any(other.name in self.busy for other in state.plans):
                    wanted[plan.name] = []
        wanted |= {name: [TABLE_ITSELF] for name in objects if not wanted.get(name)}
        due = Due()
        for table, keys in wanted.items():
            timers = self.timers.tables.get(str(table), {})
            if table not in self.busy:
                timers = self._schedule(table, keys, timers, due)
            if timers:
                due.timers.tables[str(table)] = timers
        return due

    def _schedule(
        self, table: TableName, keys: list[str], old: Mapping[str, Timer], due: Due
    ) -> dict[str, Timer]:
        timers, ready = {}, []
        for key in keys:
            loaded_at = self.records.get(table, {}).get(key, Record()).loaded_at
            last = old.get(key)
            tries = last.tries if last and last.loaded_at == loaded_at else 0
            pause = max(retry_pause(tries), self.min_interval)
            if last and tries and self.now < last.asked_at + pause:
                timers[key] = last
            elif self.now >= loaded_at + self.min_interval or self.is_eager(table):
                timers[key] = Timer(self.now, tries + 1, loaded_at)
                ready.append(key)
        if ready and len(ready) == len(keys) and self.is_followed(table):
            due.whole.append(table)
        elif ready:
            due.keys[table] = ready
        return timers
