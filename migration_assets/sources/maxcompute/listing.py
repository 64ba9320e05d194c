"""A table's partitions, with the ids that ClickHouse will give them."""

import json
import re
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from migration_assets.model.hashing import short_hash
from migration_assets.model.partition import WHOLE_TABLE, Partition
from migration_assets.sources.engine import Engine
from migration_assets.sources.maxcompute.catalogue import Layout
from migration_assets.sources.maxcompute.filters import is_deterministic

# Times count whole seconds, so a write in the same second as our look would leave no trace.
_SETTLING_SECONDS = 2
_UNNAMEABLE = re.compile(r"""[,='"]|^\s|\s$|^$""")


@dataclass(frozen=True)
class Listed:
    partition: Partition
    # By level.
    values: dict[str, str]
    # Why it cannot move; empty if it can.
    obstacle: str = ""


def list_partitions(
    layout: Layout, engine: Engine, now: float, config_hash: str
) -> dict[str, Listed]:
    """`recipe` stands for the settings that shape the values, which versions must follow."""
    remote = layout.remote
    if not layout.levels:
        remote.reload()
        return {
            WHOLE_TABLE: Listed(_partition(layout, remote, WHOLE_TABLE, {}, now, config_hash), {})
        }
    found = sorted(
        ((dict(item.partition_spec.items()), item) for item in remote.iterate_partitions()),
        key=lambda pair: _order(layout, pair[0]),
    )
    listed: dict[str, Listed] = {}
    twins: dict[str, list[str]] = defaultdict(list)
    for (values, item), wanted in zip(
        found, _ids(layout, engine, [v for v, _ in found]), strict=True
    ):
        key = wanted if wanted and wanted not in listed else f"x{short_hash(*values.values())}"
        partition = _partition(layout, item, key, values, now, config_hash)
        listed[key] = Listed(partition, values, _obstacle(layout, values, has_id=bool(wanted)))
        twins[wanted or key].append(key)
    for keys in (keys for keys in twins.values() if len(keys) > 1):
        labels = " and ".join(listed[key].partition.label for key in keys)
        obstacle = f"{labels} are the same number. Merge them in MaxCompute."
        listed |= {key: replace(listed[key], obstacle=obstacle) for key in keys}
    return listed


def _order(layout: Layout, values: dict[str, str]) -> list[tuple[int, str]]:
    """The UI takes ranges in this order."""
    return [(len(v) * layout.is_number(k), v) for k, v in values.items()]


def _obstacle(layout: Layout, values: dict[str, str], *, has_id: bool) -> str:
    if not has_id:
        return "Its value does not fit its column's type. Leave it out with `partitions`."
    if not layout.is_read_by_sql and any(map(_UNNAMEABLE.search, values.values())):
        return "Tunnel cannot name a partition with such a value. Set `read_by_sql: true`."
    return ""


def _ids(layout: Layout, engine: Engine, specs: list[dict[str, str]]) -> list[str]:
    """Empty for one with a value that its column cannot hold."""
    if not specs:
        return []
    values = [
        f"accurateCastOrNull(spec[{position}], '{layout.type_of(level)}')"
        for position, level in enumerate(layout.levels, 1)
    ]
    fits = " AND ".join(f"isNotNull({value})" for value in values)
    key = ", ".join(f"assumeNotNull({value})" for value in values)
    lines = "\n".join(
        json.dumps([n, list(spec.values())], ensure_ascii=False) for n, spec in enumerate(specs)
    )
    with engine.spool("n UInt32, spec Array(String)") as spool:
        spool.fill(iter([f"{lines}\n".encode()]), "JSONCompactEachRow")
        rows = spool.rows(
            f"SELECT if({fits}, partitionId({key}), '') FROM {spool.table} ORDER BY n"
        )
    return [key for (key,) in rows]


def _partition(
    layout: Layout, item: Any, key: str, values: dict[str, str], now: float, config_hash: str
) -> Partition:
    # pyodps gives naive times in the host's zone.
    created, modified = (
        int(moment.timestamp()) if moment else 0
        for moment in (item.creation_time, item.last_data_modified_time)
    )
    # A listing may lack these, and asking for them would then cost a request for each partition.
    rows, size = (max(item._getattr(figure) or 0, 0) for figure in ("record_num", "size"))
    is_settled = modified <= now - _SETTLING_SECONDS
    is_stable = is_deterministic(layout.entry.where, [*layout.columns, *layout.levels])
    is_plain = all(re.fullmatch(r"[A-Za-z0-9-]+", value) for value in values.values())
    return Partition(
        id=key,
        label=",".join(f"{level}={value}" for level, value in values.items()) or WHOLE_TABLE,
        short_name="_".join(values.values()) if is_plain else "",
        rows=rows,
        bytes=size,
        version=short_hash(created, modified, size, is_settled or time.time_ns(), config_hash),
        has_exact_rows=False,
        written_at=(modified,),
        is_versioned=bool(modified) and not layout.virtual_kind and is_stable,
        # Comparing is a download too. The core leaves the target alone if the rows are the same.
        has_changed_for_sure=True,
    )
