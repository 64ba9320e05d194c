"""Finds the digests of the rows that differ, from sums alone.

Both sides sum their rows' digests into buckets. Where a bucket differs by one row, the difference
of the sums is that row's digest, so a few differences take one scan. Other buckets are split again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from migration_assets.clickhouse.row_sets import DIGEST_RANGE, Place, RowSet, Sums

T = TypeVar("T")

# How many buckets the first scan returns, over all partitions, and how many a later one may.
_FIRST_BUCKETS = 2**13
_LATER_BUCKETS = 2**16
# Each server's own limit is kept by its connection.
_MOST_STATEMENTS = 16


@dataclass(frozen=True)
class Sides:
    source: Sequence[RowSet]
    target: Sequence[RowSet]

    def ask(self, question: Callable[[RowSet], T]) -> tuple[list[T], list[T]]:
        """Both at once."""
        with (
            ThreadPoolExecutor(_MOST_STATEMENTS) as left,
            ThreadPoolExecutor(_MOST_STATEMENTS) as right,
        ):
            source, target = left.map(question, self.source), right.map(question, self.target)
            return list(source), list(target)


@dataclass
class Bisection:
    source_rows: Counter[str] = field(default_factory=Counter)
    target_rows: Counter[str] = field(default_factory=Counter)
    differing: set[str] = field(default_factory=set)
    # How many more copies of a row the source has than the target.
    surplus: dict[Place, int] = field(default_factory=dict)
    is_complete: bool = True


def bisect(sides: Sides, wanted: int) -> Bisection:
    """Stops splitting once it has `wanted` digests."""
    partitions = {
        key for rows in (*sides.source, *sides.target) for key in ({rows.label} - {""} or rows.ids)
    }
    # Odd, because the low bits of some digests are not uniform.
    modulus = _FIRST_BUCKETS // max(len(partitions), 1) | 1
    source, target = _sums(sides, modulus)
    found = Bisection()
    for counts, buckets in ((found.source_rows, source), (found.target_rows, target)):
        for place, sums in buckets.items():
            counts[place.partition] += sums.rows
    while True:
        mixed = []
        for place in sorted(source.keys() | target.keys()):
            ours, theirs = source.get(place, Sums()), target.get(place, Sums())
            if ours[:3] != theirs[:3]:
                found.differing.add(place.partition)
                surplus = explain(ours, theirs)
                found.surplus |= {Place(place.partition, d): n for d, n in surplus.items()}
                mixed += [] if surplus else [place]
        parents = mixed[: max(wanted - len(found.surplus), 0)]
        found.is_complete &= parents == mixed
        if not parents:
            return found
        finer = modulus * (_LATER_BUCKETS // len(parents) | 1)
        source, target = _sums(sides, finer, parents, modulus)
        modulus = finer


def explain(source: Sums, target: Sums) -> dict[int, int]:
    """The source's surplus of each digest. Empty if the sums of this bucket cannot tell."""
    if abs(sign := source.rows - target.rows) == 1:
        digest = sign * (source.total - target.total) % DIGEST_RANGE
        if (sign * (source.squares - target.squares) - digest**2) % DIGEST_RANGE == 0:
            return {digest: sign}
    if source.lowest < source.highest or target.lowest < target.highest:
        return {}
    surplus = Counter({source.lowest: source.rows})
    surplus.subtract({target.lowest: target.rows})
    return {digest: copies for digest, copies in surplus.items() if copies}


def _sums(
    sides: Sides, modulus: int, parents: Collection[Place] = (), of: int = 1
) -> tuple[dict[Place, Sums], dict[Place, Sums]]:
    source, target = sides.ask(lambda rows: rows.sums(modulus, parents, of))
    return _merged(source), _merged(target)


def _merged(shares: Sequence[dict[Place, Sums]]) -> dict[Place, Sums]:
    if len(shares) == 1:
        return shares[0]
    merged: dict[Place, Sums] = defaultdict(Sums)
    for share in shares:
        for place, sums in share.items():
            merged[place] = merged[place].merged(sums)
    return merged
