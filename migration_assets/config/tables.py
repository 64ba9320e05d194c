"""Which tables move, and how."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from migration_assets.config.bytehouse import ByteHouseTableOptions
from migration_assets.config.maxcompute import MaxComputeTableOptions
from migration_assets.config.mysql import MySqlTableOptions
from migration_assets.config.mysql import PartitionBy as PartitionBy  # noqa: PLC0414
from migration_assets.config.mysql import Period as Period  # noqa: PLC0414
from migration_assets.config.patterns import Pattern, parse_pattern
from migration_assets.config.row_sync import RowSyncOptions
from migration_assets.config.staged import FileOptions
from migration_assets.config.values import AnyCase, OneOrMany, Section, Settings, normal_key
from migration_assets.config.write_controls import WriteControls
from migration_assets.model.manifest import Route
from migration_assets.model.plan import Conversion, Mode
from migration_assets.model.table import TableName


def _valid_pattern(text: str) -> str:
    parse_pattern(text)
    return text


def _route(value: object) -> str | None:
    name = normal_key(value)
    return {"auto": None, "json": Route.JSON.value}.get(name, name)


PatternText = Annotated[str, AfterValidator(_valid_pattern)]
Names = Annotated[tuple[str, ...], OneOrMany]
# A key may be written as a list of its expressions.
Key = Annotated[
    str,
    BeforeValidator(
        lambda v: f"({', '.join(map(str, v))})" if isinstance(v, list) else v,
        json_schema_input_type=str | list[str],
    ),
]
RouteName = Annotated[
    Route | None, BeforeValidator(_route, json_schema_input_type=Literal["auto", "json"] | Route)
]


class NewTableOptions(Section):
    """For a table that the migration creates.

    Columns go by their names on the target. A table that exists keeps its own design.
    """

    engine: str | None = Field(default=None, description="Such as `ReplacingMergeTree(version)`.")
    partition_by: Key | PartitionBy | None = Field(
        default=None,
        description=(
            "An expression such as `toYYYYMM(day)`, or `none`. From MySQL: a column, a mapping "
            "with `column`, or `none`."
        ),
    )
    order_by: Key | None = Field(
        default=None,
        description=(
            "Such as `[country, id]`, or `none`. From MySQL the default is the primary key, else "
            "a unique key with no NULLs."
        ),
    )
    primary_key: Key | None = Field(default=None, description="A prefix of `order_by`.")
    ttl: str | None = Field(default=None, description="Such as `day + INTERVAL 2 YEAR`, or `none`.")
    storage_policy: str | None = Field(default=None, description="One of the target's.")
    table_settings: Settings = Field(default={}, description="Such as `{index_granularity: 4096}`.")
    shard_by: Key | None = Field(
        default=None,
        description=(
            "On a cluster: an expression such as `cityHash64(user_id)`, or column names. From "
            "MySQL the default is the primary key."
        ),
    )


class TableSettings(
    RowSyncOptions,
    WriteControls,
    FileOptions,
    MySqlTableOptions,
    MaxComputeTableOptions,
    ByteHouseTableOptions,
    NewTableOptions,
):
    """For any source and target."""

    shorthand = "name"

    name: PatternText = Field(
        description=(
            "`database.table`. `*` and `?` are wildcards in both parts, and backticks make a part "
            "literal."
        )
    )
    exclude: Names = Field(default=(), description="Patterns to leave out of this entry.")
    to: PatternText | None = Field(
        default=None,
        description=(
            "The name on the target, in which `*` stands for the source's: `archive.*`, "
            "`*.old_*`. Several tables with the same columns may share one."
        ),
    )
    where: str = Field(
        default="",
        description=(
            "A filter in the source's SQL, applied after the engine's merge rules. MySQL runs it "
            "in its default time zone, with an empty `sql_mode`. MaxCompute bills it."
        ),
    )
    columns: Annotated[Names, Field(min_length=1)] | None = Field(
        default=None,
        description="Copy only these. Indexes and defaults that need the others are left out.",
    )
    exclude_columns: Names = Field(default=(), description="Columns to leave out.")
    rename: dict[str, str] = Field(
        default={}, description="`{old: new}`, also within keys, TTLs and defaults."
    )
    partitions: Annotated[Names, Field(min_length=1)] | None = Field(
        default=None,
        description=(
            "Only these, by value or id. From MaxCompute, expressions such as `ds=${bizdate}`."
        ),
    )
    mode: Annotated[Mode, AnyCase] = Field(
        default=Mode.MIRROR,
        description=(
            "Rows that others wrote stop their partition under `mirror`, are replaced under "
            "`overwrite`, and stay under `append`."
        ),
    )
    route: RouteName = Field(
        default=None,
        description="The form of the staged files. Unset or `auto`: the fastest that is exact.",
    )
    query_settings: Settings = Field(
        default={},
        description=(
            "ClickHouse settings for this table's statements, on whichever side knows them."
        ),
    )
    create_external: bool = Field(
        default=False,
        description="Create an object that would touch production, such as a Kafka table.",
    )

    @property
    def pattern(self) -> Pattern:
        return parse_pattern(self.name)

    def covers(self, name: TableName) -> bool:
        return self.pattern.matches(name) and not is_excluded(name, self.exclude)

    def copies(self, column: str) -> bool:
        """Naming a Nested column chooses all its members."""
        spellings = {column, column.split(".", maxsplit=1)[0]}
        listed = self.columns is None or not spellings.isdisjoint(self.columns)
        return listed and spellings.isdisjoint(self.exclude_columns)

    def target_of(self, name: TableName) -> TableName:
        return parse_pattern(self.to).applied_to(name) if self.to else name


def is_excluded(name: TableName, excludes: tuple[str, ...]) -> bool:
    """An exclude with no database applies to every database."""
    return any(
        parse_pattern(text if "." in text else f"*.{text}").matches(name) for text in excludes
    )


class ConversionSettings(Section):
    type: str = Field(description="The source's type.")
    encode: str = Field(
        pattern=r"\$value",
        description="SQL for the new value, in which `$value` stands for the column.",
    )
    to: str = Field(description="The type that `encode` gives.")
    decode: str = Field(
        default="",
        pattern=r"^$|\$value",
        description=(
            "SQL that turns `$value` back. With it, only the staged files have the new type; "
            "without it, the target has."
        ),
    )

    @property
    def rule(self) -> Conversion:
        return Conversion(self.type, self.encode, self.to, self.decode)
