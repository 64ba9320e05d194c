"""Faults in someone else's files that would load without an error."""

import json
import zlib
from collections.abc import Sequence

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.plain_files import PlainLayout
from migration_assets.clickhouse.staged_files import StagingSql
from migration_assets.model.errors import MigrationError
from migration_assets.model.files import PlainFiles
from migration_assets.model.manifest import StagedFile
from migration_assets.model.plan import TablePlan
from migration_assets.staging.vendor_layout import VendorFolder

IF_MISSING = (
    "If the files lack a column on purpose, list it in exclude_columns (missing_columns in an INI "
    "file), and it takes its default."
)

_HEAD_BYTES = 2**20
# The usual names of the columns by which ClickHouse's engines delete, and the value that does.
_MARKERS = {"sign": -1, "Sign": -1, "_sign": -1, "is_deleted": 1, "_is_deleted": 1}
_OPTIONAL = {"input_format_parquet_allow_missing_columns": 1}


def refuse_absent_keys(
    folder: VendorFolder, plan: TablePlan, kind: PlainFiles, file: StagedFile
) -> None:
    """A JSON reader fills in what a row lacks, so a misnamed column would load as blanks."""
    if kind.format != "JSONEachRow" or kind.compression not in ("none", "gzip"):
        return
    head = folder.head(file, _HEAD_BYTES)
    try:
        if kind.compression == "gzip":
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
        row = dict(json.loads(head.partition(b"\n")[0].decode(errors="replace")))
    except (TypeError, ValueError, zlib.error):
        return  # The server's reading says what is wrong.
    if absent := {field.name for field in plan.fields} - {*row, *dict(kind.constants)}:
        raise MigrationError(f"{file.key} has no column {min(absent)}. {IF_MISSING}")


def refuse_deleted_rows(
    node: Node, plan: TablePlan, kind: PlainFiles, staging: StagingSql, keys: Sequence[str]
) -> None:
    """In a table with a unique key and no such column, they would be alive again."""
    markers = {name: value for name, value in _MARKERS.items() if not plan.target.column(name)}
    if not plan.target.replacing_key or kind.format not in ("Parquet", "JSONEachRow"):
        return
    layout = PlainLayout(kind, (), ())
    structure = ", ".join(f"{name} Nullable(Int8)" for name in markers)
    counts = ", ".join(f"countIf(ifNull({name}, 0) = {value})" for name, value in markers.items())
    sql = f"SELECT {counts} FROM {staging.files(keys, layout.format, structure)}"
    [found] = node.rows(sql, {**layout.settings, **_OPTIONAL}, heavy=True)
    for name, rows in zip(markers, found, strict=True):
        if rows:
            raise MigrationError(
                f"The files hold {rows:,} rows marked as deleted by {name}, a column that "
                f"{plan.target.name} lacks. Run the export's file with this tool, which leaves "
                "such rows out, or add the column."
            )
