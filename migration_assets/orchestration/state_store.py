"""Progress, as Dagster's event log records it. There is no other record.

Versions ride in the data version tag, the one part of an event that can be read by partition
without loading the event.
"""

import json
import time
from collections.abc import Collection, Iterable
from dataclasses import replace

import dagster as dg

from migration_assets.model.outcome import Exported, Imported
from migration_assets.model.partition import Partition
from migration_assets.model.table import TableName
from migration_assets.orchestration.event_log import keep_connections_open
from migration_assets.orchestration.keys import Keys
from migration_assets.plan.survey import Record

DATA_VERSION_TAG = "dagster/data_version"

_FORMAT = "1"
_FOLLOWED = f"migration-assets/{_FORMAT}/followed/"


def import_version(imported: Imported) -> str:
    """Returns the data version of an import's materialization."""
    return _version(imported.source_version, imported.target_version, imported.partition.id)


def export_version(exported: Exported) -> str:
    """Returns an export's data version. With no target, it records progress as an import's does."""
    manifest = exported.manifest
    if not exported.target_version:
        return f"{_FORMAT}:{manifest.attempt}"
    return _version(manifest.source_version, exported.target_version, manifest.partition)


def _version(source: str, target: str, partition: str) -> str:
    return f"{_FORMAT}:{source}:{target}:{int(time.time())}:{partition}"


class DagsterStateStore:
    """A migration's progress, read from materializations, checks and dynamic partitions."""

    def __init__(self, instance: dg.DagsterInstance, keys: Keys) -> None:
        keep_connections_open(instance)
        self._instance, self._keys = instance, keys
        self._imports = keys.settings.imports

    def records(self, tables: Collection[TableName]) -> dict[TableName, dict[str, Record]]:
        """Returns what was last recorded of each table's partitions, by key."""
        return {table: self._records(table) for table in tables}

    def exports(self, table: TableName) -> dict[str, str]:
        """Returns the attempt of each partition's last export, by key."""
        versions = self._versions(self._keys.export_key(table))
        return {key: attempt for key, attempt in versions.items() if ":" not in attempt}

    def register(self, table: TableName, partitions: Iterable[Partition]) -> None:
        """Adds the partitions that Dagster does not know yet."""
        known = set(self.registered(table))
        if new := [partition.key for partition in partitions if partition.key not in known]:
            self._instance.add_dynamic_partitions(self._keys.table_id(table), new)

    def registered(self, table: TableName) -> list[str]:
        """Lists the keys of the partitions that Dagster knows."""
        return list(self._instance.get_dynamic_partitions(self._keys.table_id(table)))

    def forget(self, table: TableName, key: str) -> None:
        """Removes a pruned partition from Dagster."""
        self._instance.delete_dynamic_partition(self._keys.table_id(table), key)

    def followed(self, project_id: str) -> list[str]:
        """Lists the patterns that were loaded whole, whose tables the sensor keeps complete."""
        key = _FOLLOWED + project_id
        return list(json.loads(self._instance.run_storage.get_cursor_values({key}).get(key, "[]")))

    def follow(self, project_id: str, patterns: Iterable[str]) -> None:
        """Has the sensor keep the tables of these patterns complete from now on."""
        known = self.followed(project_id)
        if new := sorted(set(patterns) - set(known)):
            key = _FOLLOWED + project_id
            self._instance.run_storage.set_cursor_values({key: json.dumps(known + new)})

    def _records(self, table: TableName) -> dict[str, Record]:
        # A pruned partition's events stay in the log.
        if not (registered := set(self.registered(table))):
            return {}
        asset = self._keys.import_key(table) if self._imports else self._keys.export_key(table)
        records = {}
        for key, version in self._versions(asset).items():
            if ":" in version:
                source, target, at, partition = version.split(":", 3)
                records[key] = Record(partition, source, target, int(at), passed=not self._imports)
        # Every failure turns this check red, and every load or verification ends with it.
        for check in self._instance.event_log_storage.get_asset_check_partition_info(
            [dg.AssetCheckKey(asset, "checksum")]
        ):
            if check.partition_key is not None:
                status = check.latest_execution_status.value
                records[check.partition_key] = replace(
                    records.get(check.partition_key, Record()),
                    passed=status == "SUCCEEDED" and check.is_current,
                    failed=status == "FAILED",
                )
        return {key: record for key, record in records.items() if key in registered}

    def _versions(self, asset: dg.AssetKey) -> dict[str, str]:
        tags = self._instance.event_log_storage.get_latest_tags_by_partition(
            asset, dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION_TAG]
        )
        split = {key: found[DATA_VERSION_TAG].partition(":") for key, found in tags.items()}
        return {key: rest for key, (version, _, rest) in split.items() if version == _FORMAT}
