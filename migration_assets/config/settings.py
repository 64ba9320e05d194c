"""A whole migration."""

from collections import Counter
from functools import cached_property
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from migration_assets.config.bytehouse import ByteHouseSettings
from migration_assets.config.maxcompute import MaxComputeSettings, MaxComputeTableOptions
from migration_assets.config.mysql import MySqlSettings
from migration_assets.config.parameters import ScheduleSettings
from migration_assets.config.servers import ClickHouseSettings, ClickHouseTargetSettings
from migration_assets.config.staged import NoTargetSettings, StagedSettings
from migration_assets.config.staging import StagingSettings
from migration_assets.config.tables import ConversionSettings, Names, TableSettings, is_excluded
from migration_assets.config.values import OneOrMany, Seconds, Section, normal_key
from migration_assets.model.table import TableName


def _with_normal_type(data: object) -> object:
    if not isinstance(data, dict):
        return data
    is_type = {key: normal_key(key) == "type" for key in data}
    return dict(("type", normal_key(v)) if is_type[k] else (k, v) for k, v in data.items())


_EAGER_SECONDS = 5
_BY_TYPE = Field(discriminator="type")
SourceSettings = Annotated[
    ClickHouseSettings | MySqlSettings | StagedSettings | MaxComputeSettings,
    _BY_TYPE,
    BeforeValidator(_with_normal_type),
]
TargetSettings = Annotated[
    ClickHouseTargetSettings | ByteHouseSettings | NoTargetSettings,
    _BY_TYPE,
    BeforeValidator(_with_normal_type),
]


class RetrySettings(Section):
    attempts: int = Field(default=6, ge=1, le=100)
    delay: Seconds = 1.0


class RefreshSettings(Section):
    every: Seconds = Field(default=15.0, ge=1)
    min_interval: Seconds = 30.0
    verify_cron: str | None = None


class MigrationSettings(Section):
    source: SourceSettings
    staging: StagingSettings
    target: TargetSettings
    tables: Annotated[tuple[TableSettings, ...], OneOrMany, Field(min_length=1)]
    exclude: Names = ()
    conversions: tuple[ConversionSettings, ...] = ()
    retries: RetrySettings = RetrySettings()
    refresh: RefreshSettings = RefreshSettings()
    # `run` shows the plan and its statements, and moves nothing.
    dry_run: bool = False
    # False: `run` works on every partition, whatever is recorded as done.
    resume: bool = True
    # False: `diff` and failed checks name the columns that differ, but show no row's values.
    show_values: bool = True

    @model_validator(mode="after")
    def _has_ends_that_fit(self) -> Self:
        kind, is_vendor = self.source.type, self.staging.layout == "vendor"
        if (kind == "staged" or not self.imports) and not is_vendor:
            raise ValueError("a staged source, or no target, needs `layout: vendor` under staging")
        if kind == "staged" and not self.imports:
            raise ValueError("a staged source needs a target")
        shaped = any(entry.is_whole or entry.split_count > 1 for entry in self.tables)
        if (is_vendor or shaped) and kind not in ("clickhouse", "staged"):
            raise ValueError("layout, limit and the split keys need a ClickHouse source")
        given = {key for entry in self.tables for key in entry.model_fields_set}
        if kind != "maxcompute" and (keys := given & MaxComputeTableOptions.model_fields.keys()):
            raise ValueError(f"{min(keys)} needs a MaxCompute source")
        if any(entry.is_whole and entry.sum_columns for entry in self.tables):
            raise ValueError("sum_columns cannot go with limit or `split_by_partition: false`")
        if self.syncs_rows and (kind, self.target.type) != ("mysql", "clickhouse"):
            raise ValueError("`sync: rows` needs a MySQL source and a ClickHouse target")
        return self

    @property
    def look_every(self) -> float:
        """In seconds. Unless the user says, the sensor looks more often for `sync: rows`."""
        is_eager = self.syncs_rows and "every" not in self.refresh.model_fields_set
        return _EAGER_SECONDS if is_eager else self.refresh.every

    @property
    def syncs_rows(self) -> bool:
        return any(entry.syncs_rows for entry in self.tables)

    @property
    def imports(self) -> bool:
        return self.target.type != "none"

    @property
    def hands_over(self) -> bool:
        """Whether finished exports are put where the vendor's import script looks for them."""
        return self.staging.layout == "vendor" and self.source.type != "staged"

    schedule: ScheduleSettings = ScheduleSettings()

    @model_validator(mode="after")
    def _names_each_table_once(self) -> Self:
        counts = Counter(entry.pattern.exact_name for entry in self.tables)
        for name, count in counts.items():
            if name and count > 1:
                raise ValueError(f"tables lists {name} {count} times; merge the entries")
        return self

    @cached_property
    def _named(self) -> dict[TableName, TableSettings]:
        return {name: entry for entry in self.tables if (name := entry.pattern.exact_name)}

    @cached_property
    def _patterned(self) -> list[TableSettings]:
        return [entry for entry in reversed(self.tables) if not entry.pattern.exact_name]

    def entry_for(self, name: TableName) -> TableSettings | None:
        """An entry that names the table wins; then the last pattern that covers it."""
        if name in self._named:
            return self._named[name]
        if is_excluded(name, self.exclude):
            return None
        return next((entry for entry in self._patterned if entry.covers(name)), None)

    def target_of(self, name: TableName) -> TableName:
        entry = self.entry_for(name)
        return entry.target_of(name) if entry else name
