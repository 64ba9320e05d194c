"""A whole migration."""

from collections import Counter
from functools import cached_property
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from migration_assets.config.bytehouse import ByteHouseSettings
from migration_assets.config.maxcompute import MaxComputeSettings, MaxComputeTableOptions
from migration_assets.config.mysql import MySqlSettings
from migration_assets.config.orchestration import (
    DagsterSettings,
    DeploymentSettings,
    NotifySettings,
)
from migration_assets.config.parameters import ScheduleSettings
from migration_assets.config.servers import ClickHouseSettings, ClickHouseTargetSettings
from migration_assets.config.staged import NoTargetSettings, StagedSettings
from migration_assets.config.staging import StagingSettings
from migration_assets.config.tables import ConversionSettings, Names, TableSettings, is_excluded
from migration_assets.config.values import OneOrMany, Seconds, Section, TableOptions, normal_key
from migration_assets.model.table import TableName


def _with_normal_type(data: object) -> object:
    if not isinstance(data, dict):
        return data
    is_type = {key: normal_key(key) == "type" for key in data}
    return dict(("type", normal_key(v)) if is_type[k] else (k, v) for k, v in data.items())


# The daemon looks at its sensors every 5 s, and would often skip one that asked for just that.
_EAGER_SECONDS = 3
_BY_TYPE = Field(discriminator="type")
_AnySource = Annotated[
    ClickHouseSettings | MySqlSettings | StagedSettings | MaxComputeSettings,
    _BY_TYPE,
    BeforeValidator(_with_normal_type),
]
TargetSettings = Annotated[
    ClickHouseTargetSettings | ByteHouseSettings | NoTargetSettings,
    _BY_TYPE,
    BeforeValidator(_with_normal_type),
]


class SourceSettings(Section):
    """The `source` section. Its subclass describes one kind of source to the core."""

    implementation: ClassVar[str]
    table_options: ClassVar[type[TableOptions] | None] = None
    url_schemes: ClassVar[tuple[str, ...]] = ()
    url_example: ClassVar[str] = ""
    table_hints: ClassVar[tuple[str, ...]] = ()
    supports_cdc: ClassVar[bool] = False
    supports_vendor_layout: ClassVar[bool] = False
    has_estimates: ClassVar[bool] = False
    address_index: ClassVar[int] = 0


class RetrySettings(Section):
    attempts: int = Field(
        default=6,
        ge=1,
        le=100,
        description="Tries at a partition after passing faults: network, overload, a newer run.",
    )
    delay: Seconds = Field(default=1.0, description="The first pause. It doubles, up to a minute.")


class RefreshSettings(Section):
    every: Seconds = Field(
        default=15.0,
        ge=1,
        description="How often the sensor looks. With `sync: rows` the default is 5s.",
    )
    min_interval: Seconds = Field(
        default=30.0,
        description="The least time between two refreshes of one partition by the sensor.",
    )
    verify_cron: str | None = Field(
        default=None,
        description="Verify everything on this schedule, in UTC. The sensor repairs it.",
    )


class MigrationSettings(Section):
    source: _AnySource = Field(description="Where the tables are.")
    staging: StagingSettings = Field(description="The S3 folder that the files pass through.")
    target: TargetSettings = Field(description="Where the tables go.")
    tables: Annotated[tuple[TableSettings, ...], OneOrMany, Field(min_length=1)] = Field(
        description="What moves. An entry is a name or pattern, or a mapping with `name`."
    )
    exclude: Names = Field(default=(), description="Patterns to leave out of every pattern.")
    conversions: tuple[ConversionSettings, ...] = Field(
        default=(), description="Rules for one type each, from a ClickHouse source."
    )
    accept_source: str = Field(
        default="",
        description="Confirms a new source server, by the ID that a stopped run prints for it.",
    )
    retries: RetrySettings = Field(default=RetrySettings(), description="After passing faults.")
    refresh: RefreshSettings = Field(
        default=RefreshSettings(), description="How the sensor keeps the target fresh."
    )
    dry_run: bool = Field(
        default=False, description="`run` shows the plan and its statements, and moves nothing."
    )
    resume: bool = Field(
        default=True, description="If false, `run` works on every partition, whatever is recorded."
    )
    show_values: bool = Field(
        default=True,
        description="If false, `diff` and failed checks name columns but show no values.",
    )
    schedule: ScheduleSettings = Field(
        default=ScheduleSettings(), description="When to load, and what `${bizdate}` counts from."
    )
    dagster: DagsterSettings = Field(
        default=DagsterSettings(), description="Asset keys, names and concurrency pools."
    )
    notify: NotifySettings = Field(default=NotifySettings(), description="Who hears of failures.")
    deployment: DeploymentSettings | None = Field(
        default=None, description="For a migration that several machines work on."
    )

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
        reading = {"header", "encoding", "ambiguous_times"}
        reading |= set() if kind == "maxcompute" else {"null_collections"}
        if kind != "staged" and (keys := given & reading):
            raise ValueError(f"{min(keys)} has no effect on a source of type {kind}; remove it")
        if any(entry.is_whole and entry.sum_columns for entry in self.tables):
            raise ValueError("sum_columns cannot go with limit or `split_by_partition: false`")
        if self.syncs_rows and (kind, self.target.type) != ("mysql", "clickhouse"):
            raise ValueError("`sync: rows` needs a MySQL source and a ClickHouse target")
        return self

    @property
    def poll_every(self) -> float:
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
