"""A migration as a Dagster Component, for `defs.yaml`."""

import dagster as dg
from pydantic import Field

from migration_assets.orchestration.build import build_migration_defs


class MigrationComponent(dg.Component, dg.Model, dg.Resolvable):
    """Moves tables into ClickHouse through object storage, checks them, and keeps them fresh."""

    config: str | list[str] = Field(
        description="A migration's YAML file, a folder of them, or a list of INI files. "
        "Relative to this folder."
    )

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        """Builds the definitions of the migration that `config` names."""
        folder = context.path if context.path.is_dir() else context.path.parent
        names = [self.config] if isinstance(self.config, str) else self.config
        return build_migration_defs(config=[folder / name for name in names])
