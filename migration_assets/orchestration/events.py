"""Reports outcomes as Dagster events, with the metadata that the UI shows."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData as LatestMaterialization,
)

from migration_assets.model.difference import RowDifference
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import (
    Comparison,
    Exported,
    Failed,
    Imported,
    Notice,
    Outcome,
    Pruned,
    Verified,
)
from migration_assets.model.secrets import redact
from migration_assets.model.table import Column, TableName
from migration_assets.model.transforms import RejectedRows
from migration_assets.orchestration.keys import CHECKS, Keys
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.snapshot import ColumnEntry
from migration_assets.orchestration.state_store import (
    DATA_VERSION_TAG,
    export_version,
    import_version,
)

Metadata = dict[str, Any]

SUBSTITUTIONS = "values_changed"
VERSIONS = "holds_for_versions"
CONTENT = "holds_for_content"

Event = dg.AssetMaterialization | dg.AssetCheckEvaluation

_VERDICTS = {
    "source moved on": "The source has moved on since this partition was copied",
    "copy is wrong": "The copy is wrong",
    "not loaded": "This partition has not been loaded",
    "in flight": "Apart from the rows whose changes are on their way",
    "settings changed": "This partition was loaded under other write controls",
}


@dataclass(frozen=True)
class _Check:
    name: str
    passed: bool
    description: str
    metadata: Metadata = field(default_factory=dict)
    severity: dg.AssetCheckSeverity = dg.AssetCheckSeverity.ERROR


def events_of(
    context: dg.OpExecutionContext, project: Project, outcomes: Sequence[Outcome]
) -> Iterator[Event]:
    """Turns outcomes into materializations and check results, and logs the others."""
    keys = project.keys
    checks: dict[TableName, dict[str, list[_Check]]] = defaultdict(dict)
    for outcome in outcomes:
        match outcome:
            case Exported(plan=plan, partition=partition):
                yield dg.AssetMaterialization(
                    keys.export_key(plan.name),
                    partition=partition.key,
                    metadata=_export_metadata(outcome, keys),
                    tags={DATA_VERSION_TAG: export_version(outcome)},
                )
            case Imported(plan=plan, partition=partition):
                yield dg.AssetMaterialization(
                    keys.import_key(plan.name),
                    partition=partition.key,
                    metadata=_import_metadata(outcome, keys),
                    tags={DATA_VERSION_TAG: import_version(outcome)},
                )
                checks[plan.name][partition.key] = _import_checks(outcome)
            case Verified(plan=plan, partition=partition):
                checks[plan.name][partition.key] = _verify_checks(outcome)
            case Failed():
                context.log.error(f"{outcome.subject}: {outcome.message}")
                for partition in outcome.partitions if outcome.cause != "newer run" else ():
                    checks[outcome.table][partition.key] = _failed_checks(outcome)
            case Pruned():
                context.log.info(f"{outcome.table}: pruned partition {outcome.partition}.")
                project.state_store(context.instance).forget(outcome.table, outcome.partition)
            case Notice():
                context.log.warning(f"{outcome.table}: {outcome.message}")
    if project.settings.imports:
        yield from _evaluations(context.instance, keys, checks)


def _evaluations(
    instance: dg.DagsterInstance, keys: Keys, checks: dict[TableName, dict[str, list[_Check]]]
) -> Iterator[Event]:
    for table, by_key in checks.items():
        latest = _latest_materializations(instance, keys.import_key(table), list(by_key))
        for key, results in by_key.items():
            for check in results:
                yield dg.AssetCheckEvaluation(
                    asset_key=keys.import_key(table),
                    check_name=check.name,
                    partition=key,
                    passed=check.passed,
                    description=check.description,
                    metadata=check.metadata,
                    severity=check.severity,
                    target_materialization_data=latest.get(key),
                )


def _latest_materializations(
    instance: dg.DagsterInstance, asset: dg.AssetKey, keys: list[str]
) -> dict[str | None, LatestMaterialization]:
    """A check counts for a partition only while it points at the latest materialization."""
    kind = dg.DagsterEventType.ASSET_MATERIALIZATION
    ids = list(instance.get_latest_storage_id_by_partition(asset, kind, set(keys)).values())
    if not ids:
        return {}
    found = instance.fetch_materializations(dg.AssetRecordsFilter(asset, storage_ids=ids), len(ids))
    return {
        r.partition_key: LatestMaterialization(
            storage_id=r.storage_id, run_id=r.run_id, timestamp=r.timestamp
        )
        for r in found.records
    }


def _value_checks(
    comparison: Comparison,
    description: str,
    severity: dg.AssetCheckSeverity = dg.AssetCheckSeverity.ERROR,
    rejected_rows: Sequence[RejectedRows] = (),
) -> list[_Check]:
    expected, found = comparison.expected, comparison.found
    description += "".join(f" {rows}." for rows in rejected_rows)
    counts = {
        "source_rows": expected.rows,
        "target_rows": found.rows,
        **_rejected_rows_metadata(rejected_rows),
    }
    sums = {"source_checksum": expected.hex, "target_checksum": found.hex}
    return [
        _Check("row_count", expected.rows == found.rows, description, counts, severity),
        _Check("checksum", comparison.equal, description, sums, severity),
    ]


def _schema_check(outcome: Imported | Verified) -> _Check:
    """Planning compared the types, and would have stopped the table at one that does not fit."""
    plan = outcome.plan
    if not plan.target.uuid:
        return _Check("schema", False, f"{plan.target.name} does not exist.")
    if plan.definition_differences:
        return _Check("schema", False, " ".join(d.message for d in plan.definition_differences))
    return _Check("schema", True, CHECKS["schema"], {"columns": len(plan.written)})


def _import_checks(imported: Imported) -> list[_Check]:
    description = f"{imported.comparison}."
    if imported.patch:
        description = f"Of the rows that changed: {description}"
    if imported.manifest and imported.manifest.source_moved:
        description += " The source has moved on since this snapshot."
    return [
        _schema_check(imported),
        *_value_checks(imported.comparison, description, rejected_rows=imported.rejected_rows),
    ]


def _verify_checks(verified: Verified) -> list[_Check]:
    lead = _VERDICTS.get(verified.verdict)
    description = f"{lead}: {verified.comparison}." if lead else f"{verified.comparison}."
    has_moved = verified.verdict == "source moved on"
    severity = dg.AssetCheckSeverity.WARN if has_moved else dg.AssetCheckSeverity.ERROR
    rows, checksum = _value_checks(
        verified.comparison, description, severity, verified.rejected_rows
    )
    checksum.metadata.update(_sample_metadata(verified.sample))
    stamps = {VERSIONS: verified.versions, CONTENT: verified.content}
    checksum.metadata.update({name: stamp for name, stamp in stamps.items() if stamp})
    return [_schema_check(verified), rows, checksum]


def _failed_checks(failed: Failed) -> list[_Check]:
    if failed.comparison:
        return _value_checks(failed.comparison, failed.message)
    names = CHECKS if failed.cause == "schema" else ("row_count", "checksum")
    return [_Check(name, False, failed.message) for name in names]


def as_text(text: str) -> str:
    """Escapes text for the UI, which reads descriptions as Markdown."""
    return re.sub(r"[\\`*\[\]<>&#|~!:@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def column_schema(columns: Iterable[Column | ColumnEntry]) -> dg.TableSchema:
    """Describes columns for the UI."""
    return dg.TableSchema(
        [dg.TableColumn(c.name, c.type, as_text(c.comment) or None) for c in columns]
    )


def _column_lineage(
    upstream: dg.AssetKey, names: Iterable[tuple[str, str]]
) -> dg.TableColumnLineage:
    """Builds lineage from each column's name here and upstream."""
    return dg.TableColumnLineage({name: [dg.TableColumnDep(upstream, old)] for name, old in names})


def _export_metadata(exported: Exported, keys: Keys) -> Metadata:
    plan, manifest = exported.plan, exported.manifest
    names = [(column.target_name, column.source_name) for column in plan.columns]
    return {
        **_transfer(manifest, manifest.seconds),
        "partition": exported.partition.label,
        "dagster/uri": exported.url,
        **({SUBSTITUTIONS: manifest.substitutions} if manifest.substitutions else {}),
        "dagster/column_schema": column_schema(Column(*field) for field in manifest.fields),
        "dagster/column_lineage": _column_lineage(keys.source_key(plan.name), names),
    }


def _import_metadata(imported: Imported, keys: Keys) -> Metadata:
    plan, rows = imported.plan, imported.comparison.found.rows
    unmoved = {"rows": rows, "bytes": 0, "files": 0, "route": "none: equal already"}
    moved = _transfer(imported.manifest, imported.seconds) if imported.manifest else unmoved
    if imported.manifest and (written_at := imported.partition.written_at):
        moved["lag_seconds"] = max(int(time.time()) - max(written_at), 0)
    return {
        **moved,
        **_rejected_rows_metadata(imported.rejected_rows),
        "duration_seconds": round(imported.seconds, 3),
        "partition": imported.partition.label,
        "dagster/partition_row_count": rows,
        "dagster/table_name": str(plan.target.name),
        **_row_sync(imported),
        "dagster/column_schema": column_schema(plan.target.columns),
        "dagster/column_lineage": _column_lineage(
            keys.export_key(plan.name), ((f.name, f.name) for f in plan.fields)
        ),
    }


def _rejected_rows_metadata(sets: Iterable[RejectedRows]) -> Metadata:
    found: Metadata = {}
    for rows in sets:
        found[f"{rows.kind}_rows"] = found.get(f"{rows.kind}_rows", 0) + rows.checksum.rows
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


def _sample_metadata(rows: Sequence[RowDifference]) -> Metadata:
    """Lists rows that differ in a table, whose cells the UI shows as text."""
    records = []
    for row in rows:
        sides = dict(zip(("row", "source", "target"), map(redact, row.side_by_side()), strict=True))
        summary = {"difference": row.kind, "copies": row.copies, "columns": ", ".join(row.columns)}
        records.append(dg.TableRecord({**summary, **sides}))
    return {"rows_that_differ": dg.MetadataValue.table(records)} if records else {}


def _transfer(manifest: Manifest, seconds: float) -> Metadata:
    rows, seconds = manifest.checksum.rows, max(seconds, 0.001)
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
