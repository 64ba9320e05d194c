"""What workspace.yaml loads: the migration that MIGRATION_CONFIG names."""

import os
from pathlib import Path

import dagster as dg

from migration_assets.model.errors import UsageError
from migration_assets.orchestration.build import build_definitions
from migration_assets.orchestration.project import Project


@dg.definitions
def defs() -> dg.Definitions:
    if not (file := os.environ.get("MIGRATION_CONFIG")):
        raise UsageError("Set MIGRATION_CONFIG to the path of a migration file.")
    return build_definitions(Project.load(*map(Path, file.split(os.pathsep))))
