"""This release carries on from the staged files that the first one loaded."""

import pytest

from migration_assets_tests.upgrade.release import checked_out
from migration_assets_tests.upgrade.test_takeover import FIRST_RELEASE

COLUMNS = "id UInt32, s String, n Nullable(String), at DateTime, a Array(UInt8)"
ROW = '{0},,,2024-03-04 10:00:00,"[1,2]"\n{0}1,"a,""b""","",1700000000,[]\n'


@pytest.mark.parametrize("mode", ["into", pytest.param("overwrite", marks=pytest.mark.soak)])
def test_what_loaded_correctly_stays_and_a_header_that_became_a_row_is_found(
    vendor, tmp_path, mode
):
    tables = ("headless", "named", "typed")
    for table in tables:
        vendor.on_target(f"CREATE TABLE $db.{table} ({COLUMNS}) ENGINE = MergeTree ORDER BY id")
    vendor.on_target(
        "CREATE TABLE $db.wrong (city String, name String) ENGINE = MergeTree ORDER BY ()"
    )
    vendor.write_staged(f"{vendor.db}/headless/a.csv", ROW.format(1).encode())
    vendor.write_staged(f"{vendor.db}/named/a.csv", f"id,s,n,at,a\n{ROW.format(1)}".encode())
    vendor.write_staged(f"{vendor.db}/wrong/a.csv", b"name,city\nAnn,Oslo\n")
    vendor.put("$db/typed/a.parquet", "SELECT 1 AS id, 's' AS s, '' AS n, now() AS at, [1] AS a")
    keys = {"s3_table_format": "$db.named:CSVWithNames", "table_insert_models": mode}
    vendor.use(vendor.import_ini("*", **keys))
    with checked_out(FIRST_RELEASE, tmp_path) as old:
        old.cli(vendor, "run")
    parts = vendor.target_parts()
    assert vendor.run().total("moved") == 0
    verified = vendor.verify(expect=1).json["tables"]
    assert [table["equal"] for table in verified] == [1, 1, 1, 0]
    assert vendor.target_parts() == parts

    if mode == "into":
        vendor.on_target("TRUNCATE TABLE $db.wrong")
    vendor.write_staged(f"{vendor.db}/headless/a.csv", (ROW.format(1) + ROW.format(2)).encode())
    vendor.run()
    assert vendor.target_rows("SELECT * FROM $db.wrong") == [("Oslo", "Ann")]
    assert vendor.target_value("SELECT count() FROM $db.headless") == 4
    vendor.verify()
