"""All that the core knows of the toy source. This module needs no optional package."""

from pathlib import Path
from typing import Literal
from urllib.parse import SplitResult

from pydantic import Field

from migration_assets.config.servers import Limits, ServerLimits
from migration_assets.config.settings import SourceSettings
from migration_assets.config.values import Secret, TableOptions


class ToyTableOptions(TableOptions):
    """From the toy source."""

    exclusive_keys = ("month_column",)

    month_column: str = Field(default="day", description="The date whose months are partitions.")


class ToySettings(SourceSettings):
    """The `source` section for a JSON file."""

    implementation = "migration_assets_tests.contracts.toy.source:ToySource"
    table_options = ToyTableOptions
    url_schemes = ("toy",)
    url_example = "toy://NAME?folder=PATH"
    table_hints = ("month_column: day",)

    type: Literal["toy"]
    name: str = Field(description="The file's name, without .json.")
    folder: Path = Field(description="Where the file is.")
    password: Secret = Field(description="Must equal the one in the file.")
    limits: ServerLimits = Limits()

    @classmethod
    def keys_from_url(cls, url: SplitResult) -> dict[str, str]:
        """Takes the URL's host for the file's name."""
        return {"name": url.netloc}
