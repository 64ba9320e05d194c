"""What each of ClickHouse's engines becomes, and what behaves otherwise afterwards."""

from dataclasses import dataclass

from migration_assets.clickhouse.definition import ttl_rules
from migration_assets.clickhouse.sql_text import columns_in, unquote
from migration_assets.config.tables import TableSettings
from migration_assets.model.table import Engine, Table
from migration_assets.targets.bytehouse.definition import ENGINE, unique_key


@dataclass(frozen=True)
class Counterpart:
    is_unique: bool = False
    # Positions among the engine's arguments.
    version: int | None = None
    marker: int | None = None
    # The marker's value in a row that deletes.
    deleting: int = 0
    # What is lost in a table with no unique key.
    difference: str = ""


_KEEPS_ALL = "Rows inserted later with an existing key are kept beside the old ones."
_COUNTERPARTS = {
    "ReplacingMergeTree": Counterpart(True, 0, 1, 1, _KEEPS_ALL),
    "CollapsingMergeTree": Counterpart(True, None, 0, -1, _KEEPS_ALL),
    "VersionedCollapsingMergeTree": Counterpart(True, 1, 0, -1, _KEEPS_ALL),
    "SummingMergeTree": Counterpart(
        difference="ByteHouse does not sum rows as it merges: query with sum() and GROUP BY."
    ),
    "AggregatingMergeTree": Counterpart(
        difference="ByteHouse does not aggregate rows as it merges: query with GROUP BY, or "
        "define a materialized view."
    ),
    "CoalescingMergeTree": Counterpart(
        difference="ByteHouse does not coalesce rows as it merges: query with GROUP BY."
    ),
    "GraphiteMergeTree": Counterpart(difference="ByteHouse does not roll old rows up."),
    "Join": Counterpart(difference="It is an ordinary table here: joinGet() cannot read it."),
    "EmbeddedRocksDB": Counterpart(difference=_KEEPS_ALL),
}


def counterpart(engine: Engine) -> Counterpart:
    if engine.name == ENGINE and engine.arguments:
        return Counterpart(is_unique=True, version=0)
    return _COUNTERPARTS.get(engine.name, Counterpart())


def argument(engine: Engine, position: int | None) -> str:
    return "" if position is None else "".join(engine.arguments[position : position + 1])


def replaced_marker(source: Table, entry: TableSettings, existing: Table | None) -> set[str]:
    """The sign or is_deleted column, where a unique table's `_delete_flag_` does its job."""
    name = unquote(argument(source.engine, counterpart(source.engine).marker))
    if not name:
        return set()
    if existing:
        is_stored = existing.column(entry.rename.get(name, name))
        return {name} if unique_key(existing) and not is_stored else set()
    clauses = (source.partition_by, source.order_by, source.ttl)
    overrides = (entry.partition_by, entry.order_by, entry.primary_key, entry.ttl)
    uses = [*clauses, *map(str, overrides), *(column.default for column in source.columns)]
    return set() if entry.engine or columns_in(", ".join(uses), [name]) else {name}


def differences(source: Table, target: Table) -> list[str]:
    becomes, notes = counterpart(source.engine), []
    if key := unique_key(target):
        notes.append(f"An INSERT replaces the row of its partition that has the same {key}.")
        if marker := argument(source.engine, becomes.marker):
            notes.append(
                f"To delete a row, insert it with _delete_flag_ = 1, not {marker} = "
                f"{becomes.deleting}. Rows that the source has deleted are not copied."
            )
    elif becomes.difference:
        notes.append(becomes.difference)
    if any(rule.removes_rows for rule in ttl_rules(source.ttl)) or target.ttl:
        effect = f"A partition goes whole, at {target.ttl}" if target.ttl else "No row expires here"
        notes.append(f"ByteHouse has no TTL for single rows. {effect}.")
    if blanked := [column.name for column in source.columns if column.ttl]:
        notes.append(f"ByteHouse has no TTL for columns, so {', '.join(blanked)} never expires.")
    has_times = any("DateTime" in column.type for column in target.columns)
    if has_times and source.time_zone != target.time_zone:
        notes.append(
            f"The tenant's time zone is {target.time_zone} and the source's is {source.time_zone}. "
            "Every instant is kept, but today() and columns that name no zone follow the tenant's."
        )
    return notes
