"""A migration file for local servers."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.sandbox.s3 import S3Server

_SECRET_KEYS = ("password", "access_key", "secret_key")


def write_migration_file(
    path: Path,
    *,
    source: ClickHouseServer,
    staging: S3Server,
    target: ClickHouseServer,
    tables: Sequence[str],
) -> dict[str, str]:
    """Writes a file without secrets, and returns the environment variables that it refers to."""
    sections = {"source": source.config(), "staging": staging.config(), "target": target.config()}
    variables = {}
    for name, section in sections.items():
        for key in section.keys() & _SECRET_KEYS:
            variable = f"SANDBOX_{name}_{key}".upper()
            variables[variable] = section[key]
            section[key] = "{{ env." + variable + " }}"
    path.write_text(yaml.safe_dump({**sections, "tables": list(tables)}, sort_keys=False))
    return variables
