"""Reads earlier checks and loads from Dagster's event log, for a report."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from migration_assets.cutover.readiness import Stamps
from migration_assets.cutover.verdict import moment
from migration_assets.model.report import Load, PartitionReport, Report
from migration_assets.model.table import TableName
from migration_assets.orchestration.events import CONTENT, SUBSTITUTIONS, VERSIONS
from migration_assets.orchestration.keys import Keys

_FIGURES = (
    *("source_rows", "target_rows", "source_checksum", "target_checksum"),
    *("rejected_rows", "rejected_files", "conflicting_rows", "conflicting_files"),
)
_VERIFIED_AT = "verified_in_full_at"
# Others may observe the asset too.
_LATEST_OBSERVATIONS = 20
_PAGE = 1000
# Of each table, for the plots.
_LATEST_LOADS = 1000


@dataclass(frozen=True)
class DagsterCheckHistory:
    """Earlier comparisons: the checks of each partition, and an observation for a whole table."""

    instance: dg.DagsterInstance
    keys: Keys

    def stamps(self, table: TableName, keys: Collection[str]) -> dict[str, Stamps]:
        """Returns the hashes that each partition's last checksum check recorded."""
        check = dg.AssetCheckKey(self.keys.import_key(table), "checksum")
        return {
            key: Stamps(*(found[n].value if n in found else "" for n in (VERSIONS, CONTENT)))
            for key, _, found in (_last_checks(self.instance, check, set(keys)) if keys else ())
        }

    def verified_in_full_at(self, table: TableName) -> float | None:
        """Returns when the table's last full verification began, if it had one."""
        found = self.instance.fetch_observations(self.keys.import_key(table), _LATEST_OBSERVATIONS)
        for record in found.records:
            if (event := record.asset_observation) and _VERIFIED_AT in event.metadata:
                return float(str(event.metadata[_VERIFIED_AT].value))
        return None

    def record_full_verification(self, tables: Iterable[TableName], began_at: float) -> None:
        """Notes that every partition was compared. Those that differed now have failed checks."""
        metadata = {_VERIFIED_AT: dg.MetadataValue.timestamp(began_at)}
        for table in tables:
            self.instance.report_runless_asset_event(
                dg.AssetObservation(self.keys.import_key(table), metadata=metadata)
            )


def add_history(
    instance: dg.DagsterInstance, keys: Keys, report: Report, names: Mapping[str, TableName]
) -> None:
    """Adds to a report each partition's last check, and each table's latest loads."""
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
