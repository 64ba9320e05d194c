"""Outcomes as Dagster events, each with its partition, at the moment that it finishes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData as LatestMaterialization,
)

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
from migration_assets.model.shaping import SetAside
from migration_assets.model.table import TableName
from migration_assets.orchestration.keys import CHECKS, Keys
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.record.memory import (
    DATA_VERSION_TAG,
    export_version,
    import_version,
)
from migration_assets.orchestration.record.metadata import (
    CONTENT,
    VERSIONS,
    Metadata,
    export_metadata,
    import_metadata,
    sample_metadata,
    set_aside_metadata,
)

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
    keys = project.keys
    checks: dict[TableName, dict[str, list[_Check]]] = defaultdict(dict)
    for outcome in outcomes:
        match outcome:
            case Exported(plan=plan, partition=partition):
                version = export_version(outcome)
                yield _materialization(
                    keys.export_key(plan.name),
                    partition.key,
                    export_metadata(outcome, keys),
                    version,
                )
            case Imported(plan=plan, partition=partition):
                yield _materialization(
                    keys.import_key(plan.name),
                    partition.key,
                    import_metadata(outcome, keys),
                    import_version(outcome),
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
                project.memory(context.instance).forget(outcome.table, outcome.partition)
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


def _materialization(asset: dg.AssetKey, key: str, metadata: Metadata, version: str) -> Event:
    return dg.AssetMaterialization(
        asset, partition=key, metadata=metadata, tags={DATA_VERSION_TAG: version}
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
    set_aside: Sequence[SetAside] = (),
) -> list[_Check]:
    expected, found = comparison.expected, comparison.found
    description += "".join(f" {rows}." for rows in set_aside)
    counts = {
        "source_rows": expected.rows,
        "target_rows": found.rows,
        **set_aside_metadata(set_aside),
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
        *_value_checks(imported.comparison, description, set_aside=imported.set_aside),
    ]


def _verify_checks(verified: Verified) -> list[_Check]:
    lead = _VERDICTS.get(verified.verdict)
    description = f"{lead}: {verified.comparison}." if lead else f"{verified.comparison}."
    has_moved = verified.verdict == "source moved on"
    severity = dg.AssetCheckSeverity.WARN if has_moved else dg.AssetCheckSeverity.ERROR
    rows, checksum = _value_checks(verified.comparison, description, severity, verified.set_aside)
    checksum.metadata.update(sample_metadata(verified.sample))
    stamps = {VERSIONS: verified.versions, CONTENT: verified.content}
    checksum.metadata.update({name: stamp for name, stamp in stamps.items() if stamp})
    return [_schema_check(verified), rows, checksum]


def _failed_checks(failed: Failed) -> list[_Check]:
    if failed.comparison:
        return _value_checks(failed.comparison, failed.message)
    names = CHECKS if failed.cause == "schema" else ("row_count", "checksum")
    return [_Check(name, False, failed.message) for name in names]
