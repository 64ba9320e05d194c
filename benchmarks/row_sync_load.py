"""A table of orders, and the changes that the row sync benchmarks make to it."""

import random
from collections.abc import Iterator

DATABASE, TABLE = "shop", "shop.orders"
# How many changes each has.
TRANSACTION = 100
# The same in both dialects, and none of the product's own verification code.
# The rival stores a decimal as a float, so amounts are rounded.
SUMMARY = "SELECT count(*), sum(id), sum(tick), sum(ROUND(amount * 100)), sum(CRC32(note)) FROM {}"

_CREATE = (
    f"CREATE TABLE {TABLE} (id int PRIMARY KEY, customer int NOT NULL, tick int NOT NULL, "
    "amount decimal(12, 2) NOT NULL, state varchar(16) NOT NULL, note varchar(100) NOT NULL, "
    "placed_at datetime NOT NULL)"
)


def creation(rows: int) -> list[str]:
    return [f"CREATE OR REPLACE DATABASE {DATABASE}", _CREATE, _insert(1, rows, 0)]


def inserts(rows: int) -> Iterator[list[str]]:
    """Transactions of new rows."""
    for tick in range(1, 2**31):
        yield [_insert(rows + (tick - 1) * TRANSACTION + 1, TRANSACTION, tick)]


def mixed(rows: int) -> Iterator[list[str]]:
    """In each transaction, half update random rows, a fifth delete, and the rest insert."""
    rng, ids, newest = random.Random(1), list(range(1, rows + 1)), rows  # noqa: S311
    for tick in range(1, 2**31):
        updated = [ids[place] for place in rng.sample(range(len(ids)), TRANSACTION // 2)]
        deleted = []
        for _ in range(TRANSACTION // 5):
            place = rng.randrange(len(ids))
            deleted.append(ids[place])
            ids[place] = ids[-1]
            ids.pop()
        new = TRANSACTION - len(updated) - len(deleted)
        yield [
            f"UPDATE {TABLE} SET tick = {tick}, amount = amount + 1 WHERE id IN {(*updated,)}",
            f"DELETE FROM {TABLE} WHERE id IN {(*deleted,)}",
            _insert(newest + 1, new, tick),
        ]
        ids += range(newest + 1, newest + new + 1)
        newest += new


def _insert(first: int, count: int, tick: int) -> str:
    return (
        f"INSERT INTO {TABLE} SELECT seq, seq * 7919 % 100000, {tick}, seq % 99991 / 100, "
        "ELT(1 + seq % 3, 'new', 'paid', 'shipped'), MD5(seq), '2024-01-01' + INTERVAL seq SECOND "
        f"FROM {DATABASE}.seq_{first}_to_{first + count - 1}"
    )
