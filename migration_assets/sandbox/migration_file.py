"""A migration file for local servers."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.sandbox.s3 import S3Server

if TYPE_CHECKING:
    from migration_assets.sandbox.mariadb import MariaDbServer

_SECRET_KEYS = ("password", "access_key", "secret_key")


def write_migration_file(
    path: Path,
    *,
    source: "ClickHouseServer | MariaDbServer",
    staging: S3Server,
    target: ClickHouseServer,
    tables: Sequence[object],
    directory: str = "migration",
) -> dict[str, str]:
    """Writes a file without secrets, and returns the environment variables that it refers to."""
    sections = {
        "source": source.config(),
        "staging": staging.config(directory),
        "target": target.config(),
    }
    variables = {}
    for name, section in sections.items():
        for key in section.keys() & _SECRET_KEYS:
            owner = "mysql" if section.get("type") == "mysql" else name
            variable = f"SANDBOX_{owner}_{key}".upper()
            variables[variable] = section[key]
            section[key] = "{{ env." + variable + " }}"
    path.write_text(yaml.safe_dump({**sections, "tables": list(tables)}, sort_keys=False))
    return variables
