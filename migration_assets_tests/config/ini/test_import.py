"""The import's file by itself, on files that a plain INSERT wrote."""

import pytest

TABLE = (
    "CREATE TABLE $db.events (id UInt32, day Date, note Nullable(String)) ENGINE = MergeTree "
    "PARTITION BY toYYYYMM(day) ORDER BY id"
)
COUNTS = "SELECT count(), uniqExact(id) FROM $db.events"


def rows(first, count, day="2024-01-05", note="note"):
    return (
        f"SELECT number AS id, toDate('{day}') AS day, toString(id) AS {note} FROM "
        f"numbers({first}, {count})"
    )


def name(partition, number=0, extension="Parquet"):
    return f"$db/events/$db_events_{partition}_{number}.{extension}"


def test_files_are_not_held_to_the_targets_deduplication_window(vendor):
    vendor.on_target(f"{TABLE} SETTINGS non_replicated_deduplication_window = 100")
    vendor.put(name(202401), rows(0, 2))
    assert (
        "Verified and sealed" in vendor.use(vendor.import_ini()).cli("cutover", "--settle=0").text
    )


def test_into_adds_each_row_once_however_often_it_starts_again(vendor):
    vendor.on_target(TABLE, "INSERT INTO $db.events VALUES (999, '2024-01-01', 'theirs')")
    vendor.put(name(202401), rows(0, 10))
    vendor.put(name(202401, 1), rows(10, 10))
    vendor.put(name(202402, 0, "JSONEachRow.gz"), rows(20, 10, "2024-02-01"), "JSONEachRow")
    before = vendor.staged(vendor.db)
    dry = vendor.use(vendor.import_ini(debug=1)).cli("run")
    assert "INSERT INTO" in dry.out
    assert vendor.target_rows(COUNTS) == [(1, 1)]

    assert vendor.use(vendor.import_ini()).run().total("rows") == 30
    assert vendor.checks("events") == {"202401": "SUCCEEDED", "202402": "SUCCEEDED"}
    vendor.use(vendor.import_ini(empty_status=1, s3_table_suffix="%Y%m%d%H%M%S")).run()
    assert vendor.target_rows(COUNTS) == [(31, 31)]
    assert vendor.staged(vendor.db) == before

    vendor.put(name(202401, 1), rows(10, 10) + " UNION ALL " + rows(50, 2))
    assert vendor.status()["events"]["stale"] == 1
    vendor.run()
    assert vendor.target_rows(COUNTS) == [(33, 33)]
    vendor.verify()

    vendor.put(name("all"), rows(0, 30))
    assert "would load rows twice" in vendor.run(expect=1).out
    vendor.delete_staged(*before)
    assert "split another way" in vendor.run(expect=1).out
    assert vendor.target_rows(COUNTS) == [(33, 33)]


def test_overwrite_replaces_rows_and_an_empty_match_never_empties_the_table(vendor):
    vendor.on_target(TABLE, "INSERT INTO $db.events VALUES (999, '2024-01-01', 'old')")
    vendor.use(vendor.import_ini(table_insert_models="overwrite", s3_database_path="$db:old/shop"))
    assert "No file matches" in vendor.run(expect=1).out
    assert vendor.target_rows(COUNTS) == [(1, 1)]

    vendor.put("old/shop/events/shop_events_1_0.Parquet", rows(0, 10))
    vendor.put("old/shop/events/other%20name.parquet", rows(10, 5))
    vendor.run()
    assert vendor.target_rows("SELECT count(), max(id) FROM $db.events") == [(15, 14)]
    vendor.on_target(
        "ALTER TABLE $db.events UPDATE note = 'x' WHERE id = 3 SETTINGS mutations_sync = 1"
    )
    vendor.verify(expect=1)
    vendor.run()
    assert vendor.target_value("SELECT note FROM $db.events WHERE id = 3") == "3"


@pytest.mark.parametrize("file_format", ["Parquet", "JSONEachRow"])
def test_a_column_that_the_files_lack_is_an_error_unless_it_is_listed(vendor, file_format):
    vendor.on_target(TABLE)
    vendor.put(name(1, 0, file_format), rows(0, 3, note="Note"), file_format)
    failure = vendor.use(vendor.import_ini()).run(expect=1).json["failures"][0]["message"]
    assert "note" in failure
    assert "missing_columns" in failure
    vendor.use(vendor.import_ini(missing_columns="$db.events:note")).run()
    assert vendor.target_rows("SELECT count(), count(note) FROM $db.events") == [(3, 0)]


def test_a_value_that_its_column_cannot_hold_is_never_loaded(vendor):
    conversion_errors = {
        "UInt32": "4294967296",
        "UInt64": "-1",
        "Array(Nullable(UInt8))": "[256]",
        "String": "CAST(NULL, 'Nullable(String)')",
        "Float32": "0.1234567890123",
        "DateTime": "toDateTime64('2024-01-01 00:00:00.5', 3)",
        "Decimal(9, 2)": "toDecimal64('1.234', 3)",
        "Date": "toDate32('1960-01-01')",
        "Map(UInt8, String)": "map(256, 'a')",
        "Map(String, Array(Int8))": "map('a', [1, NULL])",
        "Tuple(a String, b Nullable(UInt8))": "CAST(('a', -1), 'Tuple(a String, b Int8)')",
    }
    for n, (column, value) in enumerate(conversion_errors.items()):
        vendor.on_target(f"CREATE TABLE $db.t{n} (v {column}) ENGINE = MergeTree ORDER BY tuple()")
        vendor.put(f"$db/t{n}/rows.parquet", f"SELECT {value} AS v")
    failures = vendor.use(vendor.import_ini("*")).run(expect=1).json["failures"]
    assert ["does not fit" in failure["message"] for failure in failures] == [True] * len(
        conversion_errors
    )
    assert vendor.target_parts() == []


def test_hive_folders_supply_their_columns_and_can_be_filtered(vendor):
    vendor.on_target(TABLE)
    folders = [
        "day=2024-01-01/note=a%253Ab",
        "day=2024-01-02/note=__HIVE_DEFAULT_PARTITION__",
        "day=2023-12-31/note=c",
    ]
    for number, folder in enumerate(folders):
        vendor.put(f"$db/events/{folder}/part-0", f"SELECT {number} AS id", "ORC")
    vendor.write_staged(f"{vendor.db}/events/day=2024-01-01/note=a%3Ab/_SUCCESS", b"done")
    assert "table_paths" in vendor.use(vendor.import_ini()).run(expect=1).out
    paths = "$db.events:/day=2024-01-{01,02}/note=*"
    vendor.use(vendor.import_ini(table_paths=paths, s3_table_format="orc")).run()
    found = vendor.target_rows("SELECT id, toString(day), note FROM $db.events ORDER BY id")
    assert found == [(0, "2024-01-01", "a:b"), (1, "2024-01-02", None)]
    vendor.verify()


def test_a_hive_folder_that_its_nullable_column_cannot_hold_is_never_loaded(vendor):
    for table, column in (("a", "UInt8"), ("b", "Date")):
        columns = f"id UInt8, v Nullable({column})"
        vendor.on_target(f"CREATE TABLE $db.{table} ({columns}) ENGINE = MergeTree ORDER BY id")
        vendor.put(f"$db/{table}/v=300/rows.parquet", "SELECT 1 AS id")
    vendor.use(vendor.import_ini("a,b", table_paths="$db.a:/v=*;$db.b:/v=*"))
    assert vendor.run(expect=1).total("failed") == 2
    assert vendor.target_parts() == []


def test_a_null_key_keeps_its_newest_row(vendor):
    vendor.on_target(
        "CREATE TABLE $db.events (k Nullable(UInt8), ver UInt8) ENGINE = ReplacingMergeTree(ver) "
        "ORDER BY k SETTINGS allow_nullable_key = 1"
    )
    vendor.put(name("all"), "SELECT nullIf(number % 2, 0) AS k, number AS ver FROM numbers(4)")
    vendor.use(vendor.import_ini()).run()
    assert vendor.target_rows("SELECT * FROM $db.events ORDER BY ver") == [(None, 2), (1, 3)]


def test_each_table_can_have_a_format_of_its_own(vendor):
    formats = ("CSV", "CSVWithNames", "TSV")
    for table in formats:
        vendor.on_target(TABLE.replace("events", table))
        vendor.put(f"$db/{table}/rows.gz", rows(5, 3), table)
    chosen = ",".join(f"$db.{table}:{table}" for table in formats)
    vendor.use(vendor.import_ini(",".join(formats), s3_table_format=chosen)).run()
    for table in formats:
        assert vendor.target_rows(f"SELECT count(), min(note) FROM $db.{table}") == [(3, "5")]


@pytest.mark.parametrize("file_format", ["Parquet", "JSONEachRow"])
def test_the_vendors_unmerged_rows_and_bitmaps_load_a_unique_table(on_tenant, file_format):
    vendor, key = on_tenant, "61f0c404-5cb3-11e7-907b-a6006ad3dba0"
    vendor.on_target(
        "CREATE TABLE $db.events (id UInt32, ver UInt8, b BitMap64, u Nullable(UUID), ip IPv6, "
        "t DateTime('UTC'), m Map(UInt16, Tuple(d Date, f Float32, s Array(String))) KV) "
        "ENGINE = CnchMergeTree(ver) ORDER BY id UNIQUE KEY id"
    )
    select = (
        "SELECT number % 3 AS id, number AS ver, [9, toUInt32(number)] AS b, "
        f"if(id = 0, NULL, toUUID('{key}')) AS u, toIPv6('2001:db8::1:2:34') AS ip, "
        "toDateTime(86400, 'UTC') AS t, CAST(map(7, ('2024-02-29', 0.1, ['x'])), "
        "'Map(UInt16, Tuple(d Date, f Float32, s Array(String)))') AS m FROM numbers(6)"
    )
    vendor.put(name("all", 0, file_format), select, file_format)
    vendor.use(vendor.import_ini(table_insert_models="$db.events:overwrite")).run()
    found = vendor.target_rows(
        "SELECT ver, arraySort(bitmapToArray(b)), toString(u), toString(ip), toUInt32(t) FROM "
        "$db.events ORDER BY id"
    )
    assert found == [
        (n, [n, 9], key if n > 3 else None, "2001:db8::1:2:34", 86400) for n in (3, 4, 5)
    ]
    maps = vendor.target_rows("SELECT DISTINCT toString(m) FROM $db.events")
    assert maps == [("{7:('2024-02-29',0.1,['x'])}",)]
    vendor.verify()


def test_rows_marked_as_deleted_are_not_brought_back_to_life(on_tenant):
    for table, marker in (("a", "toInt8(-1) AS sign"), ("b", "1 AS is_deleted")):
        on_tenant.on_target(
            f"CREATE TABLE $db.{table} (id UInt32) ENGINE = CnchMergeTree ORDER BY id UNIQUE KEY id"
        )
        on_tenant.put(f"$db/{table}/rows.parquet", f"SELECT 1 AS id, {marker}")
    failures = on_tenant.use(on_tenant.import_ini("a,b")).run(expect=1).json["failures"]
    assert ["marked as deleted" in failure["message"] for failure in failures] == [True, True]
    assert on_tenant.target_parts() == []


def test_times_and_dates_that_an_old_server_wrote_as_numbers_keep_their_values(vendor):
    columns = "t DateTime('UTC'), d Date, e Enum8('a' = 1), p Decimal(9, 2), f Float32"
    vendor.on_target(f"CREATE TABLE $db.events ({columns}) ENGINE = MergeTree ORDER BY tuple()")
    numbers = "toUInt32(1700000000) AS t, toUInt16(19000) AS d, toInt8(1) AS e"
    vendor.put(name(1), f"SELECT {numbers}, toDecimal32('-1.25', 2) AS p, toFloat32(0.1) AS f")
    vendor.use(vendor.import_ini()).run()
    dump = vendor.target.dump(vendor.expand("SELECT * FROM $db.events"))
    assert dump == b"2023-11-14 22:13:20\t2022-01-08\ta\t-1.25\t0.1\n"
