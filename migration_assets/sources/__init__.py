"""Where tables come from. A new source is one folder and one line in `_SOURCES`."""

from importlib import import_module

from migration_assets.config.settings import MigrationSettings
from migration_assets.model.errors import UsageError
from migration_assets.sources.base import Source, TargetReader
from migration_assets.staging.bucket import Bucket

# Imported on use, because each has its own optional packages.
_SOURCES = {
    "clickhouse": "ClickHouseSource",
    "maxcompute": "MaxComputeSource",
    "mysql": "MySqlSource",
    "staged": "StagedSource",
}


def open_source(
    settings: MigrationSettings, bucket: Bucket, reader: TargetReader | None = None
) -> Source:
    kind = settings.source.type
    lent = (reader,) if settings.source.reads_staged_files else ()
    try:
        module = import_module(f"{__name__}.{kind}.source")
    except ModuleNotFoundError as error:
        raise UsageError(
            f'A {kind} source needs {error.name}. In the clone, run: pip install ".[{kind}]"'
        ) from None
    source: Source = getattr(module, _SOURCES[kind])(settings.source, settings, bucket, *lent)
    return source
