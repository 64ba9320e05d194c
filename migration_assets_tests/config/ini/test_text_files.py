"""CSV and TSV files as people save them."""

import bz2
import csv
import gzip
import io
import lzma
import random

import pyarrow as pa
import pytest

from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Field
from migration_assets.sources.staged import reading, text
from migration_assets.sources.staged.settings import StagedTableOptions

PEOPLE = {"city": "String", "name": "String"}
SALES = {"id": "UInt32", "name": "String", "price": "Decimal(9, 2)", "day": "Date"}
CLEAN = 'id,name,price,day\n1,José,9.50,2024-03-04\n2,"Li, Wei",12,2024-03-05\n'
ROWS = '1,José,9.50,2024-03-04\n2,"Li, Wei",12,2024-03-05\n'


def rewritten(content, columns=SALES, file_format="CSV", settings=None, **keys):
    stream = io.BytesIO(content if isinstance(content, bytes) else content.encode())
    fields, entry = [Field(*pair) for pair in columns.items()], StagedTableOptions(**keys)
    file = text.TextFile(stream, file_format, fields, entry, settings or {})
    return b"".join(file.blocks()).decode(errors="surrogateescape")


def create(scenario, table, columns, **files):
    structure = ", ".join(f"{name} {kind}" for name, kind in columns.items())
    scenario.on_target(f"CREATE TABLE $db.{table} ({structure}) ENGINE = MergeTree ORDER BY ()")
    for name, content in files.items():
        scenario.write_staged(f"{scenario.db}/{table}/{name.replace('_', '.')}", content)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        ROWS,
        "\ufeff" + ROWS,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n" * 99 + CLEAN,
        "\n" + CLEAN.replace("\n", "\n\n  \n"),
        CLEAN + ",,,\n,,,\n",
        CLEAN.replace("\n", ",\n"),
        'Sales; March,,,\n"Two\nlines"\nMade,today\n,,,\n' + CLEAN,
        'ID, Name ,"PRICE",Day\n' + ROWS,
        'id, name, price, day\n1, José, 9.50, 2024-03-04\n2, "Li, Wei", 12, 2024-03-05\n',
        "sep=;\nid;name;price;day\n1;José;9.50;2024-03-04\n2;Li, Wei;12;2024-03-05\n",
        "1|José|9.50|2024-03-04\n2|Li, Wei|12|2024-03-05\n",
        "day\tx\tname\tid\tprice\n2024-03-04\t\tJosé\t1\t9.50\n2024-03-05\ty\tLi, Wei\t2\t12\n",
    ],
)
def test_a_file_as_it_was_saved_gives_the_clean_files_rows(content):
    assert rewritten(content) == ROWS


@pytest.mark.parametrize(
    ("content", "columns", "keys", "message"),
    [
        ("name,town\nAnn,Oslo\n", PEOPLE, {"format": "CSV"}, "'name,town' lacks the column city"),
        ("Staff\nname,town\nAnn,Oslo\n", PEOPLE, {}, "'name,town' lacks the column city"),
        ("Vorname,Stadt\nAnn,Oslo\n", PEOPLE, {}, "'Vorname,Stadt', may be a header.*header: fal"),
        ("a,b,c,d\n" + ROWS, SALES, {}, "'a,b,c,d', may be a header"),
        (ROWS, SALES, {"header": True}, "lacks the column id"),
        ("name,2024\nAnn,5\n", {"name": "String", "y": "UInt8"}, {}, "lacks the column y"),
        ("Bo,Rome\nname,city\nAnn,Oslo\n", PEOPLE, {}, "'Bo,Rome', above the header"),
        ("name,city,name\nAnn,Oslo,Bo\n", PEOPLE, {}, "name exactly once"),
        ("name,city\nAnn,Oslo\n\ufeffCity,Name\n", PEOPLE, {}, "Line 3 repeats the header"),
        ("name,city\nAnn,Oslo\n,\n", PEOPLE, {}, "Line 3 has no value"),
        ('name,city\nAnn,"Oslo\nBo,Rome\n', PEOPLE, {}, "Line 2, .* has a quote"),
        ('name,city\nAnn,"Oslo\nBo,"Rome"\n', PEOPLE, {}, "Line 2, .* has a quote"),
        ("name,city\nAnn,\\N\n", PEOPLE, {}, "Line 2 has .* for the column city. That is no Str"),
        (CLEAN + "\n3,Bo,,2024-03-06\n", SALES, {}, "Line 5 has '' for the column price"),
        (CLEAN + "3,Bo,1,000,2024-03-06\n", SALES, {}, "Line 4, .* has 5 fields"),
        (CLEAN + "\nTotal: 2\n", SALES, {}, "Line 5, 'Total: 2', has 1 fields"),
        ("1;Bo;1.250;2024-03-06\n", SALES, {}, "may mark thousands"),
        (CLEAN.encode("cp1252"), SALES, {}, "Line 2 is not utf-8 text. Set `encoding`"),
        (CLEAN.encode("utf-16"), SALES, {}, "not utf-8 text. Set `encoding`"),
        ("id\n1\n".encode("utf-16-le"), SALES, {}, "not utf-8 text. Set `encoding`"),
        ('name\tcity\n"A ""B"""\tOslo\n', PEOPLE, {"file_format": "TSV"}, "`format: TSV`"),
        ("name\tcity\nC:\\Users\tOslo\n", PEOPLE, {"file_format": "TSV"}, "`format: TSV`"),
    ],
)
def test_a_file_with_two_readings_is_refused_by_its_cause(content, columns, keys, message):
    with pytest.raises(MigrationError, match=message):
        rewritten(content, columns, **keys)


def test_the_key_that_a_message_names_settles_it():
    assert rewritten("name,Oslo\n", PEOPLE, header=False) == "name,Oslo\n"
    assert rewritten("Ann,Oslo\n", PEOPLE, format="CSV") == "Ann,Oslo\n"
    assert rewritten('"A"\tb\\n\n', PEOPLE, "TSV", format="TSV") == '"A"\tb\\n\n'
    for encoding in ("windows-1252", "utf-16"):
        assert rewritten(CLEAN.encode(encoding), encoding=encoding) == ROWS
    assert rewritten(b"\xff\0,b\n", PEOPLE, header=False, encoding="binary") == "\udcff\0,b\n"


def test_query_settings_that_describe_the_file_are_followed():
    settings = {
        "format_csv_delimiter": "~",
        "format_csv_null_representation": "NULL",
        "input_format_csv_skip_first_lines": "1",
    }
    columns = {"a": "Nullable(String)", "b": "String"}
    assert rewritten("x~y\nNULL~1,5\n", columns, settings=settings) == '\\N,"1,5"\n'


@pytest.mark.parametrize("seed", range(40))
def test_any_values_survive_any_dialect_and_any_block_boundary(seed, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 32)
    chance, names = random.Random(seed), ["one", "two", "three"]
    rows = [
        {name: "x" + "".join(chance.choices('ab ,;|\t"\n\ré\\', k=5)) for name in names}
        for _ in range(30)
    ]
    writer = csv.DictWriter(
        saved := io.StringIO(),
        chance.sample(names, 3),
        delimiter=chance.choice(",;|\t"),
        quoting=chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    )
    writer.writeheader()
    writer.writerows(rows)
    copy = rewritten(saved.getvalue(), dict.fromkeys(names, "String"))
    assert list(csv.DictReader(io.StringIO(copy, newline=""), names, strict=True)) == rows


def test_a_header_maps_the_columns_in_every_file_and_is_no_row(vendor, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 1)
    monkeypatch.setattr(reading, "_PART_BYTES", 16)
    content = b"name,city\nAnn,Oslo\n"
    create(vendor, "people", PEOPLE, a_csv=content, b_tsv=b"CITY\tName\r\nRome\tBo\r\n")
    vendor.write_staged(f"{vendor.db}/people/empty.csv", b"city,name\n")
    codecs = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    codecs |= {"zst": pa.Codec("zstd").compress, "lz4": pa.Codec("lz4").compress}
    for ending, compress in codecs.items():
        packed = bytes(compress(content)) + bytes(compress(b"Cy,Bern\n" * 9))
        vendor.write_staged(f"{vendor.db}/people/c.csv.{ending}", packed)
    vendor.use(vendor.import_ini("people")).run()
    found = vendor.target_rows("SELECT city, name, count() FROM $db.people GROUP BY ALL")
    assert sorted(found) == [("Bern", "Cy", 45), ("Oslo", "Ann", 6), ("Rome", "Bo", 1)]
    staged = vendor.staged()
    vendor.verify()
    assert vendor.staged() == staged

    vendor.write_staged(f"{vendor.db}/people/cut.csv.gz", gzip.compress(content * 99)[:-12])
    assert "cut.csv.gz cannot be read" in vendor.run(expect=1).out


def test_bytehouse_loads_a_file_with_a_header_and_its_empty_fields(on_tenant):
    on_tenant.on_target(
        "CREATE TABLE $db.events (id UInt8, s String, n Nullable(String), p Nullable(Int32)) "
        "ENGINE = CnchMergeTree ORDER BY id"
    )
    content = 'p;n;s;id\n"";;;1\n5;"";é;2\n'.encode("cp1252")
    on_tenant.write_staged(f"{on_tenant.db}/events/a.csv", content)
    assert "file_encoding" in on_tenant.use(on_tenant.import_ini()).run(expect=1).out
    on_tenant.use(on_tenant.import_ini(file_encoding="Windows-1252", file_header=1)).run()
    found = on_tenant.target_rows("SELECT * FROM $db.events ORDER BY id")
    assert found == [(1, "", None, None), (2, "é", "", 5)]
