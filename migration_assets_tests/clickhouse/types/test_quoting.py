import random

from migration_assets.clickhouse.sql.quoting import identifier, literal, literals
from migration_assets_tests.clickhouse.types.queries import column, new_table, run

PIECES = [
    *"\\'`\"\0\n\r\t\x1f\x7f ,()[]{}=;%?$#aNé😀\u2028",
    "--",
    "/*",
    "\\x41",
    "$value",
    "{a:Int8}",
]


def awkward_texts(seed):
    rng = random.Random(seed)
    mixed = ("".join(rng.choices(PIECES, k=rng.randint(2, 8))) for _ in range(200))
    return list(dict.fromkeys([*PIECES, *mixed]))


def hexed(texts):
    return [text.encode().hex().upper() for text in texts]


def test_the_server_reads_a_literal_as_the_same_bytes(source):
    texts = ["", *awkward_texts(seed=0)]
    sql = f"SELECT {', '.join(f'hex({literal(text)})' for text in texts)}"
    assert run(source, sql) == [hexed(texts)]


def test_the_server_reads_an_identifier_as_the_same_name(source):
    names = awkward_texts(seed=1)
    table = new_table(source, ", ".join(f"{identifier(name)} Int8" for name in names))
    sql = f"SELECT hex(name) FROM system.columns WHERE database || '.' || table = '{table}'"
    assert column(source, f"{sql} ORDER BY position") == hexed(names)


def test_the_server_reads_a_number_as_the_same_number(source):
    numbers = [-1, 2**64 - 1, -(2**63), 0.1, 1e300, 5e-324, float("inf")]
    [row] = run(source, f"SELECT {', '.join(map(literal, numbers))}")
    assert [type(number)(text) for number, text in zip(numbers, row, strict=True)] == numbers


def test_a_list_matches_only_its_members(source):
    lists = (literals([]), literals(["a'"]), literals(["a", "'"]), literals(["b", "a'"]))
    sql = "SELECT " + ", ".join(f"char(97, 39) IN {each}" for each in lists)
    assert run(source, sql) == [["0", "1", "0", "1"]]
