"""The stand-in is as strict, and as treacherous, as ByteHouse is documented to be."""

import pytest

from migration_assets_tests.targets.bytehouse.stand_in import RefusalError

KEYS = "PARTITION BY p ORDER BY k"
COLUMNS = "(p UInt8, k UInt8, ver UInt8)"


@pytest.fixture
def tables(scenario):
    scenario.on_target(
        f"CREATE TABLE $db.plain {COLUMNS} ENGINE = CnchMergeTree {KEYS}",
        f"CREATE TABLE $db.uniq {COLUMNS} ENGINE = CnchMergeTree(ver) {KEYS} UNIQUE KEY k",
        "INSERT INTO $db.plain VALUES (1, 1, 1), (2, 2, 2)",
    )
    return scenario


def test_it_refuses_what_bytehouse_refuses(tables):
    url = f"'{tables.s3.config(tables.db)['url']}/f'"
    create = "CREATE TABLE $db.x (k UInt8, {}) ENGINE = CnchMergeTree ORDER BY k {}".format
    refusals = {
        f"SELECT * FROM CnchS3({url}, 'Parquet', 'k UInt8')": "structure",
        f"SELECT * FROM CnchS3({url}, 'key', 'secret', 'Parquet', 'k UInt8')": "arguments",
        f"SELECT * FROM CnchS3({url}, 'u UUID', 'Parquet')": "FixedString",
        f"SELECT * FROM s3({url})": "Unknown function",
        "SELECT mapFromArrays([1], [2])": "Unknown function",
        "SELECT CAST(1, 'Dynamic')": "Unknown data type",
        "SELECT * FROM system.parts": "doesn't exist",
        "SELECT position FROM system.cnch_columns": "position",
        "SELECT * FROM $db.uniq FINAL": "FINAL",
        "ALTER TABLE $db.uniq REPLACE PARTITION 1 FROM $db.plain": "Unique tables",
        "DELETE FROM $db.plain WHERE 1": "unique table",
        "CREATE TABLE $db.x (k UInt8) ENGINE = MergeTree ORDER BY k": "Unknown table engine",
        create("v Variant(UInt8, String)", ""): "Unknown data type",
        create("m Map(String, Tuple(UInt8))", ""): "byte map",
        create("_delete_flag_ UInt8", ""): "reserved",
        create("u UUID", "UNIQUE KEY u"): "unique key",
        create("d Date", "TTL d + INTERVAL 1 DAY"): "partition key",
    }
    for sql, words in refusals.items():
        with pytest.raises(RefusalError, match=words):
            tables.target.execute(tables.expand(sql))


def test_an_overwrite_drops_other_partitions_rows_or_else_replaces_everything(tables):
    rows = "SELECT * FROM $db.plain ORDER BY p"
    tables.on_target("INSERT OVERWRITE $db.plain PARTITION (1) VALUES (1, 5, 5), (3, 3, 3)")
    assert tables.target_rows(rows) == [(1, 5, 5), (2, 2, 2)]
    tables.on_target("INSERT OVERWRITE TABLE $db.plain SELECT 4, 4, 4")
    assert tables.target_rows(rows) == [(4, 4, 4)]


def test_an_empty_wildcard_reads_as_no_rows_and_a_missing_file_as_an_error(tables):
    staging = tables.s3.config(tables.db)
    keys = f"'{staging['access_key']}', '{staging['secret_key']}'"
    read = f"SELECT count() FROM CnchS3('{staging['url']}/{{}}', 'k UInt8', 'CSV', 'none', {keys})"
    assert tables.target.execute(read.format("*")) == [(0,)]
    with pytest.raises(RefusalError):
        tables.target.execute(read.format("absent.csv"))


def test_a_unique_table_keeps_the_latest_version_of_each_key_in_each_partition(tables):
    insert = "INSERT INTO $db.uniq (p, k, ver, _delete_flag_) VALUES"
    tables.on_target(
        f"{insert} (1, 1, 5, 0), (2, 1, 1, 0), (1, 2, 5, 0), (1, 3, 5, 0), (1, 3, 5, 1)",
        f"{insert} (1, 1, 4, 0), (1, 2, 5, 1), (2, 1, 2, 0), (1, 4, 1, 1), (1, 4, 1, 0)",
    )
    rows = tables.target_rows("SELECT * FROM $db.uniq ORDER BY p, k")
    assert rows == [(1, 1, 5), (1, 4, 1), (2, 1, 2)]
