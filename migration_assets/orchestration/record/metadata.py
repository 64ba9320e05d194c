"""What the UI shows beside a materialization."""

import re
import time
from collections.abc import Iterable, Sequence
from typing import Any

import dagster as dg

from migration_assets.model.difference import RowDifference
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Exported, Imported
from migration_assets.model.secrets import redact
from migration_assets.model.shaping import SetAside
from migration_assets.model.table import Column
from migration_assets.orchestration.keys import Keys

Metadata = dict[str, Any]

SUBSTITUTIONS = "values_changed"
VERSIONS = "holds_for_versions"
CONTENT = "holds_for_content"


def as_text(text: str) -> str:
    """The UI reads descriptions as Markdown."""
    return re.sub(r"[\\`*\[\]<>&#|~!:@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def column_schema(columns: Iterable[tuple[str, str, str]]) -> dg.TableSchema:
    """From each column's name, type and comment."""
    return dg.TableSchema(
        [dg.TableColumn(name, kind, as_text(comment) or None) for name, kind, comment in columns]
    )


def column_lineage(
    upstream: dg.AssetKey, names: Iterable[tuple[str, str]]
) -> dg.TableColumnLineage:
    """From each column's name here and upstream."""
    return dg.TableColumnLineage({name: [dg.TableColumnDep(upstream, old)] for name, old in names})


def export_metadata(exported: Exported, keys: Keys) -> Metadata:
    plan, manifest = exported.plan, exported.manifest
    names = [(column.target_name, column.source_name) for column in plan.columns]
    return {
        **_transfer(manifest, manifest.seconds),
        "partition": exported.partition.label,
        "dagster/uri": exported.url,
        **({SUBSTITUTIONS: manifest.substitutions} if manifest.substitutions else {}),
        "dagster/column_schema": column_schema((*field, "") for field in manifest.fields),
        "dagster/column_lineage": column_lineage(keys.source_key(plan.name), names),
    }


def import_metadata(imported: Imported, keys: Keys) -> Metadata:
    plan, rows = imported.plan, imported.comparison.found.rows
    unmoved = {"rows": rows, "bytes": 0, "files": 0, "route": "none: equal already"}
    moved = _transfer(imported.manifest, imported.seconds) if imported.manifest else unmoved
    if imported.manifest and (written_at := imported.partition.written_at):
        moved["lag_seconds"] = max(int(time.time()) - max(written_at), 0)
    return {
        **moved,
        **set_aside_metadata(imported.set_aside),
        "duration_seconds": round(imported.seconds, 3),
        "partition": imported.partition.label,
        "dagster/partition_row_count": rows,
        "dagster/table_name": str(plan.target.name),
        **_row_sync(imported),
        "dagster/column_schema": column_schema(map(_described, plan.target.columns)),
        "dagster/column_lineage": column_lineage(
            keys.export_key(plan.name),
            ((f.name, f.name) for f in plan.fields),
        ),
    }


def set_aside_metadata(sets: Iterable[SetAside]) -> Metadata:
    found: Metadata = {}
    for rows in sets:
        found[f"{rows.kind}_rows"] = found.get(f"{rows.kind}_rows", 0) + rows.fingerprint.rows
        found.setdefault(f"{rows.kind}_files", []).append(rows.url)
        found.setdefault(f"{rows.kind}_reasons", []).extend(rows.reasons)
    return found


def _row_sync(imported: Imported) -> Metadata:
    if not (position := imported.partition.position):
        return {}
    if not (patch := imported.patch):
        return {"phase": "full", "position": position}
    return {
        "phase": "incremental",
        "position": position,
        "superseded_rows": patch.superseded_rows,
        "deleted_rows": patch.deleted_rows,
        "lag_seconds": patch.lag_seconds,
        "dagster/partition_row_count": patch.live_rows,
    }


def sample_metadata(rows: Sequence[RowDifference]) -> Metadata:
    """A table, whose cells the UI shows as text."""
    records = []
    for row in rows:
        sides = dict(zip(("row", "source", "target"), map(redact, row.side_by_side()), strict=True))
        summary = {"difference": row.kind, "copies": row.copies, "columns": ", ".join(row.columns)}
        records.append(dg.TableRecord({**summary, **sides}))
    return {"rows_that_differ": dg.MetadataValue.table(records)} if records else {}


def _described(column: Column) -> tuple[str, str, str]:
    return column.name, column.type, column.comment


def _transfer(manifest: Manifest, seconds: float) -> Metadata:
    rows, seconds = manifest.fingerprint.rows, max(seconds, 0.001)
    return {
        "rows": rows,
        "bytes": manifest.bytes,
        "files": len(manifest.files),
        "route": manifest.route.value,
        "duration_seconds": round(seconds, 3),
        "rows_per_second": round(rows / seconds),
        "bytes_per_second": round(manifest.bytes / seconds),
        "source_moved_on": manifest.source_moved,
        **manifest.substitutions,
    }
