"""Seeded properties of every checksum scheme: no rearrangement of a table keeps its checksum."""

import itertools
import random
from collections import Counter

import pytest

from migration_assets.clickhouse.row_hashes import mysql, native, portable
from migration_assets.clickhouse.row_hashes.schemes import ROW_HASHES

OLD_SCHEMES = sorted(mysql.REPLACED.values())
SCHEMES = sorted(ROW_HASHES.keys() - {*OLD_SCHEMES})
# Separators, escapes and spellings of NULL: ours, and those of common text formats.
PIECES = [b"a", b"1", b"\xff", b"\xfd", b"N", b"xFF", b"xFD", b"\0", b"\t", b",", b"\\", b"NULL"]
TABLES_PER_PROPERTY = 150


def digit_or_number(rng):
    return rng.choice([rng.randrange(10), rng.randrange(-(2**63), 2**63)])


def text(rng):
    return b"".join(rng.choices(PIECES, k=rng.choice([0, 1, 2, 3, 8, 30, 70])))


def optional(draw):
    return lambda rng: None if rng.random() < 0.2 else draw(rng)


def several(draw):
    return lambda rng: tuple(draw(rng) for _ in range(rng.randrange(4)))


SCALARS = {
    "Int64": digit_or_number,
    "Nullable(Int64)": optional(digit_or_number),
    "Float64": lambda rng: rng.randrange(-40, 40) / 4,
    "Decimal(9, 2)": lambda rng: rng.randrange(-40, 4000) / 4,
    "Date32": lambda rng: rng.randrange(30_000),
    "String": text,
    "Nullable(String)": optional(text),
}
# MySQL has no such types.
ARRAYS = {
    "Array(Int64)": several(digit_or_number),
    "Array(Nullable(String))": several(optional(text)),
    "Array(Array(Int64))": several(several(digit_or_number)),
}


def mirrored(rng, rows):
    """The row's text reads backwards, as (1, 2) does against (2, 1)."""
    return [tuple(v[::-1] if isinstance(v, bytes | tuple) else v for v in rows[0][::-1]), *rows[1:]]


def swapped_between_columns(rng, rows):
    return [tuple(rng.sample(rows[0], len(rows[0]))), *rows[1:]]


def whole_columns_swapped(rng, rows):
    return [(b, a, *rest) for a, b, *rest in rows]


def swapped_between_rows(rng, rows):
    cut = rng.randrange(1, len(rows[0]))
    first, second, *rest = rows
    return [first[:cut] + second[cut:], second[:cut] + first[cut:], *rest]


def moved_separator(rng, rows):
    a, b, *rest = rows[0]
    if not (isinstance(a, bytes | tuple) and isinstance(b, bytes | tuple)):
        return rows
    cut = rng.randrange(len(a + b) + 1)
    return [((a + b)[:cut], (a + b)[cut:], *rest), *rows[1:]]


def other_pair_duplicated(rng, rows):
    """A checksum that combines rows with XOR loses both copies."""
    return [*rows[:-2], rows[0], rows[0]]


def null_spelled_out(rng, rows):
    is_text = any(isinstance(value, bytes) for value in rows[0])
    is_number = any(isinstance(value, int) for value in rows[0])
    spellings = [b"", b"NULL", b"\\N", b"\xfdN", b"\0"] if is_text else [0 if is_number else None]
    return [tuple(rng.choice(spellings) if v is None else v for v in rows[0]), *rows[1:]]


CHANGES = (
    mirrored,
    swapped_between_columns,
    whole_columns_swapped,
    swapped_between_rows,
    moved_separator,
    other_pair_duplicated,
    null_spelled_out,
)


def changed_tables(draw, width):
    """Yields the name of a change, a table, and another table that the change made of it."""
    rng = random.Random(width)
    for change, _ in itertools.product(CHANGES, range(TABLES_PER_PROPERTY)):
        rows = [tuple(draw(rng) for _ in range(width)) for _ in range(3)]
        rows.append(rows[-1])
        if Counter(other := change(rng, rows)) != Counter(rows):
            yield change.__name__, rows, other


def spelled(value):
    if isinstance(value, bytes):
        return "'" + "".join(f"\\x{byte:02x}" for byte in value) + "'"
    if isinstance(value, tuple):
        return f"[{','.join(map(spelled, value))}]"
    return "NULL" if value is None else str(value)


def row_hashes(server, schemes, kind, rows):
    """By scheme, the server's hash of each row. Every column has the same type."""
    rows = list(dict.fromkeys(rows))
    names = [f"c{n}" for n in range(len(rows[0]))]
    stored = "Int32" if kind == "Date32" else kind
    columns = ", ".join(f"{name} {stored}" for name in names)
    data = ",".join(f"({n},{','.join(map(spelled, row))})" for n, row in enumerate(rows))
    server.execute(f"CREATE OR REPLACE TABLE collisions (n UInt32, {columns}) ENGINE = Memory")
    server.execute(f"INSERT INTO collisions VALUES {data}")
    values = [(f"CAST({name}, '{kind}')", kind, kind) for name in names]
    hashes = ", ".join(ROW_HASHES[scheme](values) for scheme in schemes)
    found = server.rows(f"SELECT {hashes} FROM collisions ORDER BY n")
    server.execute("DROP TABLE collisions")
    return {
        scheme: dict(zip(rows, column, strict=True))
        for scheme, column in zip(schemes, zip(*found, strict=True), strict=True)
    }


def unseen_changes(server, schemes, kind, draw, width):
    """The schemes and changes for which some table kept its checksum."""
    cases = list(changed_tables(draw, width))
    assert len({name for name, _, _ in cases}) >= 5
    rows = [row for _, before, after in cases for row in (*before, *after)]
    return {
        (scheme, name)
        for scheme, hashes in row_hashes(server, schemes, kind, rows).items()
        for name, before, after in cases
        if (sum(map(hashes.get, before)) - sum(map(hashes.get, after))) % 2**64 == 0
    }


@pytest.mark.parametrize("width", [2, 3])
@pytest.mark.parametrize(("kind", "draw"), (SCALARS | ARRAYS).items(), ids=[*SCALARS, *ARRAYS])
def test_no_rearrangement_keeps_a_checksum(target, kind, draw, width):
    schemes = SCHEMES if kind in SCALARS else [native.SCHEME, portable.SCHEME]
    assert unseen_changes(target, schemes, kind, draw, width) == set()


def test_these_properties_find_the_fault_of_the_old_mysql_hash(target):
    unseen = unseen_changes(target, OLD_SCHEMES, "Int64", digit_or_number, 2)
    assert unseen >= {(scheme, "mirrored") for scheme in OLD_SCHEMES}


def test_all_short_rows_of_awkward_text_have_different_hashes(target):
    pieces = [b"", b"\xff", b"\xfd", b"N", b"xFF", b"\0", b"NULL"]
    values = {None, *map(b"".join, itertools.product(pieces, repeat=2))}
    rows = list(itertools.product(values, repeat=2))
    for scheme, hashes in row_hashes(target, SCHEMES, "Nullable(String)", rows).items():
        assert len(set(hashes.values())) == len(rows), scheme


@pytest.mark.parametrize("scheme", [native.SCHEME, portable.SCHEME])
def test_nested_values_that_flatten_alike_have_different_hashes(target, scheme):
    kind = "Tuple(Map(String, Nullable(String)), Tuple(Int8, Int8), Array(Tuple(Int8, Int8)))"
    maps = ["map()", "map('', '')", "map('', NULL)", "map('a', 'b')", "map('b', 'a')"]
    maps += ["map('ab', '')", "map('a', 'a', 'b', 'b')", "map('a', 'b', 'b', 'a')"]
    pairs = ["(0, 0)", "(1, 2)", "(2, 1)"]
    arrays = ["[]", "[(0, 0)]", "[(1, 2), (2, 1)]", "[(2, 1), (1, 2)]", "[(1, 1), (2, 2)]"]
    values = [f"CAST(({', '.join(v)}), '{kind}')" for v in itertools.product(maps, pairs, arrays)]
    hashed = ROW_HASHES[scheme]([("value", kind, kind)])
    sql = f"SELECT uniqExact({hashed}) FROM (SELECT arrayJoin([{', '.join(values)}]) AS value)"
    assert target.rows(sql) == [(len(values),)]
