"""Reads a migration from whichever kind of file holds it."""

from collections.abc import Sequence
from pathlib import Path

from migration_assets.config.ini_file import is_ini, read_ini
from migration_assets.config.settings import MigrationSettings
from migration_assets.config.yaml_file import read_yaml


def read_settings(files: Sequence[Path]) -> MigrationSettings:
    """Reads one YAML file, or the INI files that together make a migration."""
    return read_ini(files) if files[1:] or is_ini(files[0]) else read_yaml(files[0])
