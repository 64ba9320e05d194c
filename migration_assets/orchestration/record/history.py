"""What a report takes from Dagster's event log."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import dagster as dg

from migration_assets.model.report import Load, PartitionReport, Report
from migration_assets.model.table import TableName
from migration_assets.orchestration.keys import Keys
from migration_assets.orchestration.record.metadata import SUBSTITUTIONS, VERSIONS
from migration_assets.transfer.cutover.readiness import Look
from migration_assets.transfer.cutover.reporting import moment
from migration_assets.transfer.looking.stamps import stamp

_FIGURES = (
    *("source_rows", "target_rows", "source_checksum", "target_checksum"),
    *("rejected_rows", "rejected_files", "conflicting_rows", "conflicting_files"),
)
_PAGE = 1000
# Of each table, for the plots.
_LATEST_LOADS = 1000


def add_history(
    instance: dg.DagsterInstance, keys: Keys, report: Report, names: Mapping[str, TableName]
) -> None:
    for table in report.tables:
        name, by_key = names[table.table], {p.partition: p for p in table.partitions}
        _add_checks(instance, keys.import_key(name), by_key)
        exports = {
            r.partition_key: r for r in _latest(instance, keys.export_key(name), set(by_key))
        }
        for key, partition in by_key.items():
            if key in exports:
                partition.substitutions = _values(exports[key]).get(SUBSTITUTIONS, {})
        if unknown := sum(bool(p.target_rows) for k, p in by_key.items() if k not in exports):
            table.notes.append(
                f"Dagster has no export on record for {unknown:,} of its partitions, so any "
                "values that a policy changed there are not counted."
            )
        for record in instance.fetch_materializations(keys.import_key(name), _LATEST_LOADS).records:
            if (values := _values(record)).get("files"):
                figures = values["rows"], values["duration_seconds"], values.get("lag_seconds")
                report.loads.append(Load(table.table, record.timestamp, *figures))
    report.loads.sort(key=lambda load: load.at)


def credit_verifications(instance: dg.DagsterInstance, keys: Keys, look: Look) -> None:
    """A look knows only the versions of each partition's last load, not of a later `verify`."""
    for state in look.found.targets:
        for plan in state.plans:
            stamps = {
                key: stamp(state, plan, own.partition)
                for key, record in look.records[plan.name].items()
                if record.passed and (own := look.standings.get((plan.name, key))) and not own.holds
            }
            check = dg.AssetCheckKey(keys.import_key(plan.name), "checksum")
            for key, _, metadata in _last_checks(instance, check, set(stamps)) if stamps else ():
                if VERSIONS in metadata and metadata[VERSIONS].value == stamps[key]:
                    name = plan.name, key
                    look.standings[name] = replace(look.standings[name], holds=True)


def _add_checks(
    instance: dg.DagsterInstance, asset: dg.AssetKey, by_key: Mapping[str, PartitionReport]
) -> None:
    """Each check's metadata is named like the report's fields."""
    for check in ("row_count", "checksum"):
        for key, at, metadata in _last_checks(
            instance, dg.AssetCheckKey(asset, check), set(by_key)
        ):
            by_key[key].checked_at = moment(at)
            for figure in _FIGURES:
                if figure in metadata:
                    setattr(by_key[key], figure, metadata[figure].value)


def _last_checks(
    instance: dg.DagsterInstance, check: dg.AssetCheckKey, keys: set[str]
) -> Iterator[tuple[str, float, Mapping[str, Any]]]:
    storage, cursor = instance.event_log_storage, None
    keys &= {info.partition_key for info in storage.get_asset_check_partition_info([check])}
    while keys and (page := storage.get_asset_check_execution_history(check, _PAGE, cursor)):
        for record in page:
            if record.partition in keys and record.event and (found := record.evaluation):
                keys.remove(record.partition)
                yield record.partition, record.event.timestamp, found.metadata
        cursor = page[-1].id


def _latest(
    instance: dg.DagsterInstance, asset: dg.AssetKey, keys: set[str]
) -> Iterator[dg.EventLogRecord]:
    kind = dg.DagsterEventType.ASSET_MATERIALIZATION
    latest = instance.get_latest_storage_id_by_partition(asset, kind)
    ids = [number for key, number in latest.items() if key in keys]
    for start in range(0, len(ids), _PAGE):
        chosen = dg.AssetRecordsFilter(asset, storage_ids=ids[start : start + _PAGE])
        yield from instance.fetch_materializations(chosen, _PAGE).records


def _values(record: dg.EventLogRecord) -> dict[str, Any]:
    event = record.asset_materialization
    return {name: entry.value for name, entry in event.metadata.items()} if event else {}
