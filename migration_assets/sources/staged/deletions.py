"""Finds rows that files mark as deleted, which a unique table would bring back to life."""

from collections.abc import Collection, Mapping, Sequence

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.plain_files import PlainLayout
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.staged_files import StagingSql
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import PlainFiles
from migration_assets.model.table import TableName

# The usual names of the columns by which ClickHouse's engines delete, and the value that does.
MARKERS = {"sign": "-1", "Sign": "-1", "_sign": "-1", "is_deleted": "1", "_is_deleted": "1"}

_OPTIONAL = {f"input_format_{name}_allow_missing_columns": 1 for name in ("parquet", "orc")}


def read_flags(
    node: Node, kind: PlainFiles, staging: StagingSql, keys: Sequence[str], names: Sequence[str]
) -> dict[str, set[str]]:
    """Returns a few of the values in each of these columns, which the files need not have."""
    layout = PlainLayout(kind, (), ())
    structure = ", ".join(f"{identifier(name)} Nullable(Int64)" for name in names)
    values = ", ".join(f"groupUniqArray(4)({identifier(name)})" for name in names)
    sql = f"SELECT {values} FROM {staging.files(keys, layout.format, structure)}"
    settings = {**layout.settings, **_OPTIONAL, "input_format_json_read_bools_as_numbers": 1}
    [found] = node.rows(sql, settings, heavy=True)
    return {name: set(map(str, own)) for name, own in zip(names, found, strict=True)}


def refuse_deleted_rows(target: TableName, flags: Mapping[str, Collection[str]]) -> None:
    """Raises if a column that a unique table lacks may mark rows as deleted, whatever its name."""
    for name, values in flags.items():
        is_flag = {*values} in ({"-1"}, {"-1", "1"}, {"0", "1"})
        if MARKERS[name] in values if name in MARKERS else is_flag:
            raise MigrationError(
                f"The files may hold rows marked as deleted by {name}, a column that {target} "
                "lacks. Run the export's file with this tool, which leaves such rows out, or add "
                "the column. If it deletes nothing, list it in exclude_columns (missing_columns "
                "in an INI file)."
            )
