"""Writes rows that are not loaded to the staging area, one JSON object a line."""

from collections.abc import Mapping
from typing import Literal

from migration_assets.clickhouse.node import Node, QuerySettings
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.staged_files import StagingSql
from migration_assets.clickhouse.transforms import REJECTED_ROWS_FORMAT, TRANSFORM_SETTINGS
from migration_assets.model.checksum import Checksum
from migration_assets.model.transforms import RejectedRows
from migration_assets.targets.clickhouse.parcel import SPILL_SETTINGS

_REASONS_SHOWN = 10
_SETTINGS: QuerySettings = {
    **SPILL_SETTINGS,
    "s3_truncate_on_insert": 1,
    "output_format_json_named_tuples_as_objects": 1,
    "output_format_json_quote_denormals": 1,
    "output_format_json_quote_decimals": 1,
    "output_format_json_quote_64bit_integers": 1,
    "output_format_json_escape_forward_slashes": 0,
    "date_time_output_format": "iso",
}


def write_rows(
    node: Node,
    staging: StagingSql,
    key: str,
    columns: Mapping[str, tuple[str, str]],
    rows: str,
    settings: QuerySettings,
) -> None:
    """`rows` has a `_reason` and a `_digest`. `columns` gives each column's SQL and type."""
    members = ", ".join(f"{identifier(name)} {kind}" for name, (_, kind) in columns.items())
    file = staging.files(
        [key], REJECTED_ROWS_FORMAT, f"reason String, digest UInt64, row Tuple({members})"
    )
    row = ", ".join(sql for sql, _ in columns.values())
    node.execute(
        f"INSERT INTO FUNCTION {file} SELECT _reason, _digest, tuple({row}) FROM {rows}",
        {**settings, **_SETTINGS},
        heavy=True,
    )


def read_back(
    node: Node, staging: StagingSql, keys: list[str], kind: Literal["rejected", "conflicting"]
) -> RejectedRows:
    """The checks count what the files hold, not what was meant to be written."""
    files = staging.files(keys, REJECTED_ROWS_FORMAT, "reason String, digest UInt64")
    settings = {**TRANSFORM_SETTINGS, **SPILL_SETTINGS}
    [sums] = node.rows(f"SELECT count(), sum(digest) FROM {files}", settings, heavy=True)
    reasons = node.rows(
        f"SELECT toValidUTF8(reason), count() AS n FROM {files} GROUP BY reason "
        f"ORDER BY n DESC, reason LIMIT {_REASONS_SHOWN}",
        settings,
        heavy=True,
    )
    return RejectedRows(
        kind=kind,
        checksum=Checksum(*sums),
        files=tuple(keys),
        reasons=tuple(text if n == 1 else f"{text} ({n:,} rows)" for text, n in reasons),
    )
