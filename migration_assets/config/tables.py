"""Which tables move, and how."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from migration_assets.config.bytehouse import ByteHouseTableOptions
from migration_assets.config.maxcompute import MaxComputeTableOptions
from migration_assets.config.mysql import MySqlTableOptions, PartitionBy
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
    str, BeforeValidator(lambda v: f"({', '.join(map(str, v))})" if isinstance(v, list) else v)
]


class TableSettings(
    RowSyncOptions,
    WriteControls,
    FileOptions,
    MySqlTableOptions,
    MaxComputeTableOptions,
    ByteHouseTableOptions,
):
    name: PatternText
    exclude: Names = ()
    to: PatternText | None = None
    where: str = ""
    columns: Annotated[Names, Field(min_length=1)] | None = None
    exclude_columns: Names = ()
    rename: dict[str, str] = {}
    partitions: Annotated[Names, Field(min_length=1)] | None = None
    mode: Annotated[Mode, AnyCase] = Mode.MIRROR
    route: Annotated[Route | None, BeforeValidator(_route)] = None
    query_settings: Settings = {}
    create_external: bool = False

    # These shape a target table that the migration creates.
    engine: str | None = None
    partition_by: Key | PartitionBy | None = None
    order_by: Key | None = None
    primary_key: Key | None = None
    ttl: str | None = None
    storage_policy: str | None = None
    table_settings: Settings = {}
    shard_by: Key | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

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
    type: str
    encode: str = Field(pattern=r"\$value")
    to: str
    decode: str = Field(default="", pattern=r"^$|\$value")

    @property
    def rule(self) -> Conversion:
        return Conversion(self.type, self.encode, self.to, self.decode)
