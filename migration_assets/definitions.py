"""What workspace.yaml loads: the migration, or the folder of them, that MIGRATION_CONFIG names."""

import os
from pathlib import Path

import dagster as dg

from migration_assets.model.errors import UsageError
from migration_assets.orchestration.build import build_location
from migration_assets.orchestration.folder import load_projects


@dg.definitions
def defs() -> dg.Definitions:
    """Builds the definitions of the code location."""
    if not (paths := os.environ.get("MIGRATION_CONFIG")):
        raise UsageError("Set MIGRATION_CONFIG to the path of a migration file, or of a folder.")
    migrations = build_location(load_projects([*map(Path, paths.split(os.pathsep))]))
    # The servers do the work, so a process for each step would only add its start-up.
    return dg.Definitions.merge(migrations, dg.Definitions(executor=dg.in_process_executor))
