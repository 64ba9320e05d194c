"""Fetches the rows that differ, and pairs the two versions of a changed one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from migration_assets.clickhouse.row_sets import PickedRow, Place
from migration_assets.model.difference import RowDifference
from migration_assets.verify.bisection import Bisection, Sides

# A sorting key need not be unique, so looking one up may find any number of rows.
_MOST_PICKED = 5000


def differing_rows(
    sides: Sides, found: Bisection, key: Sequence[str], limit: int
) -> tuple[list[RowDifference], bool]:
    """Up to `limit` of them, and whether that is all."""
    surplus = dict(islice(found.surplus.items(), 2 * limit))
    source, target = sides.ask(
        lambda rows: rows.pick(
            {place.partition for place in surplus},
            {place.number for place in surplus},
            key,
            limit=_MOST_PICKED,
        )
    )
    rows = {r.place: r for share in (*source, *target) for r in share if r.place in surplus}
    is_complete = found.is_complete and len(rows) == len(found.surplus)
    if key and not is_complete:
        rows, surplus = _with_counterparts(sides, found, key, rows) or (rows, surplus)
    differences = sorted(_paired(rows, surplus, key), key=_natural_order)
    return differences[:limit], is_complete and len(differences) <= limit


def _with_counterparts(
    sides: Sides, found: Bisection, key: Sequence[str], sample: Mapping[Place, PickedRow]
) -> tuple[dict[Place, PickedRow], dict[Place, int]] | None:
    """A sample by digest seldom holds both versions of a row, so its keys are looked up."""
    keys = {row.key_digest for row in sample.values()}
    source, target = sides.ask(
        lambda rows: rows.pick(found.differing, keys, key, by_key=True, limit=_MOST_PICKED)
    )
    if any(len(share) == _MOST_PICKED for share in (*source, *target)):
        return None
    rows, surplus = {}, Counter[Place]()
    for sign, shares in ((1, source), (-1, target)):
        for row in (row for share in shares for row in share):
            rows[row.place] = row
            surplus[row.place] += sign * row.copies
    return rows, surplus


def _paired(
    rows: Mapping[Place, PickedRow], surplus: Mapping[Place, int], key: Sequence[str]
) -> Iterator[RowDifference]:
    """Rows pair if their keys are equal or, with no key, at least half of their columns."""
    left = {place: abs(surplus[place]) for place in rows}
    extra = defaultdict(list)
    for place, row in rows.items():
        if surplus[place] < 0:
            extra[row.key_digest].append(row)
    candidates = [
        (tuple(name for name, d in old.digests.items() if new.digests[name] != d), old, new)
        for place, old in rows.items()
        if surplus[place] > 0
        for new in extra[old.key_digest]
    ]
    for columns, old, new in sorted(candidates, key=lambda candidate: len(candidate[0])):
        copies = min(left[old.place], left[new.place])
        if copies and columns and (key or 2 * len(columns) <= len(old.digests)):
            left[old.place] -= copies
            left[new.place] -= copies
            yield RowDifference(
                kind="changed",
                partition=old.place.partition,
                copies=copies,
                columns=columns,
                key={name: old.texts[name] for name in key},
                source=old.texts,
                target=new.texts,
            )
    for place, row in rows.items():
        if left[place]:
            is_missing = surplus[place] > 0
            yield RowDifference(
                kind="only on source" if is_missing else "only on target",
                partition=place.partition,
                copies=left[place],
                key={name: row.texts[name] for name in key},
                source=row.texts if is_missing else {},
                target={} if is_missing else row.texts,
            )


def _natural_order(row: RowDifference) -> tuple[str, list[tuple[int, str]]]:
    texts = (text or "" for text in (row.key or row.source or row.target).values())
    return row.partition, [(len(text) * text.isdigit(), text) for text in texts]
