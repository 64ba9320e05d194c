"""FROM and WHERE clauses that give the rows of a batch, a few at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from migration_assets.sources.mysql.columns import MySqlColumn
from migration_assets.sources.mysql.quoting import identifier
from migration_assets.sources.mysql.reading import Reading
from migration_assets.sources.mysql.rows.arrays import numbers_in
from migration_assets.sources.mysql.rows.batches import IS_LIVE, field
from migration_assets.sources.mysql.rows.values import equals_sql, key_sql, local_sql, value_sql

# From 1,000 on, MariaDB turns a list into a join.
_TERMS = 900
# Alternatives, unlike a list, are tried on a row one by one.
_ALTERNATIVES = 100
# Well under the smallest default of max_allowed_packet.
_STATEMENT_BYTES = 2**20
# Passing over this many rows costs what one look-up does, and this many look-ups a statement.
_WIDEST_GAP, _SHORTEST_RUN = 16, 200
_LONGEST_MASK = _STATEMENT_BYTES // 2


def key_conditions(columns: Sequence[MySqlColumn], keys: Any) -> Iterator[str]:
    """Together they hold for each key once."""
    names = ", ".join(identifier(column.name) for column in columns)
    if len(columns) == 1 and columns[0].is_integer:
        yield from _integer_conditions(names, numbers_in(keys[0]))
        return
    rows = zip(*(keys[field(column)].to_pylist() for column in columns), strict=True)
    if any(column.is_local for column in columns):
        tests = (" AND ".join(map(equals_sql, columns, row)) for row in rows)
        yield from map(" OR ".join, _chunks(tests, _ALTERNATIVES))
        return
    for terms in _chunks(f"({', '.join(map(key_sql, columns, row))})" for row in rows):
        yield f"({names}) IN ({', '.join(terms)})"


def _integer_conditions(name: str, keys: Any) -> Iterator[str]:
    """Keys that lie close together are read as a range, with a character for each number in it."""
    keys = np.sort(keys)
    distances = (keys - keys[:1]).view(np.uint64)
    is_apart = (np.diff(distances) > _WIDEST_GAP) | (np.diff(distances // _LONGEST_MASK) > 0)
    starts = np.concatenate(([0], np.flatnonzero(is_apart) + 1))
    sizes = np.diff(starts, append=len(keys))
    is_run = sizes >= _SHORTEST_RUN
    for start, size in zip(starts[is_run], sizes[is_run], strict=True):
        run = keys[start : start + size]
        mask = np.full(int(run[-1] - run[0]) + 1, ord("0"), np.uint8)
        mask[run - run[0]] = ord("1")
        is_marked = (
            f"SUBSTRING(_binary '{mask.tobytes().decode()}', {name} - ({run[0]}) + 1, 1) = '1'"
        )
        between = f"{name} BETWEEN {run[0]} AND {run[-1]}"
        # Outside the range, the subtraction could overflow.
        yield between if len(mask) == size else f"{between} AND IF({between}, {is_marked}, FALSE)"
    singles = map(str, keys[np.repeat(~is_run, sizes)].tolist())
    while terms := list(islice(singles, _TERMS)):
        yield f"{name} IN ({', '.join(terms)})"


def of_images(reading: Reading) -> Reading:
    """For the rows of `from_images`, whose times are in UTC whatever the session's zone."""
    table = reading.layout.table
    table = replace(table, columns=tuple(replace(c, is_local=False) for c in table.columns))
    return replace(reading, layout=replace(reading.layout, table=table))


def from_images(reading: Reading, batches: Iterable[Any]) -> Iterator[str]:
    """The last image of each key, if that left a row. The newest batch comes first."""
    layout, seen = reading.layout, set[tuple[Any, ...]]()
    for images in batches:
        keys = [images[field(column)].to_pylist() for column in layout.locator]
        last = {key: n for n, key in enumerate(zip(*keys, strict=True)) if key not in seen}
        seen.update(last)
        latest = images.take(np.fromiter(last.values(), np.int64))
        yield from _as_tables(reading, latest.filter(latest[IS_LIVE]))


def _as_tables(reading: Reading, images: Any) -> Iterator[str]:
    """Each has the real table's name. `where` sees local times, and the export those in UTC."""
    layout = reading.layout
    columns, alias = layout.copied, identifier(layout.name.table)
    in_utc = {c.name: f"_migration_utc_{c.position}" for c in columns if c.is_local}
    # A first branch with no rows lends the names, and each text column's collation.
    head = [
        *(
            f"{identifier(c.name) if c.charset else 'NULL'} AS {identifier(c.name)}"
            for c in columns
        ),
        *(f"NULL AS {name}" for name in in_utc.values()),
    ]
    shown = [f"{in_utc.get(c.name, identifier(c.name))} AS {identifier(c.name)}" for c in columns]

    def branch(row: Sequence[Any]) -> str:
        times = (value_sql(c, value) for c, value in zip(columns, row, strict=True) if c.is_local)
        return f"SELECT {', '.join([*map(local_sql, columns, row), *times])}"

    rows = zip(*(images[field(column)].to_pylist() for column in columns), strict=True)
    for terms in _chunks(map(branch, rows)):
        chosen = (
            f"FROM (SELECT {', '.join(head)} FROM {identifier(*layout.name)} WHERE FALSE UNION ALL "
            f"{' UNION ALL '.join(terms)}) AS {alias} WHERE ({reading.plan.where or 'TRUE'}\n)"
        )
        yield f"FROM (SELECT {', '.join(shown)} {chosen}) AS {alias}" if in_utc else chosen


def _chunks(terms: Iterator[str], most: int = _TERMS) -> Iterator[list[str]]:
    chunk, size = list[str](), 0
    for term in terms:
        if chunk and (len(chunk) == most or size + len(term) > _STATEMENT_BYTES):
            yield chunk
            chunk, size = [], 0
        chunk.append(term)
        size += len(term)
    if chunk:
        yield chunk
