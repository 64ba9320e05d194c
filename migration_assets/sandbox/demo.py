"""A whole migration, ready to run on local servers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.sandbox.environment import LOCAL_ONLY
from migration_assets.sandbox.migration_file import write_migration_file
from migration_assets.sandbox.s3 import S3Server
from migration_assets.sandbox.sample_data import load_sample_data
from migration_assets.sandbox.server import running


@contextmanager
def demo_migration(folder: Path) -> Iterator[Path]:
    """Yields the migration file of a filled source and an empty target, kept in a new `folder`.

    Meanwhile, the secrets that the file refers to are in `os.environ`.
    """
    source, target = ClickHouseServer(folder / "source"), ClickHouseServer(folder / "target")
    staging = S3Server()
    with running(source, target, staging):
        file = folder / "demo.yaml"
        variables = write_migration_file(
            file, source=source, staging=staging, target=target, tables=load_sample_data(source)
        )
        with patch.dict(os.environ, {**LOCAL_ONLY, **variables}):
            yield file
