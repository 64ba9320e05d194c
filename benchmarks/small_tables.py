"""A plain table of any number of partitions."""

from migration_assets.sandbox.clickhouse import ClickHouseServer


def create(source: ClickHouseServer, table: str, partitions: int, rows_each: int) -> None:
    source.execute(f"CREATE DATABASE IF NOT EXISTS {table.split('.', maxsplit=1)[0]}")
    source.execute(
        f"CREATE TABLE {table} (id UInt64, part UInt32, amount Decimal(12, 2), note String) "
        "ENGINE = MergeTree PARTITION BY part ORDER BY id"
    )
    insert(source, table, partitions * rows_each, rows_each)


def insert(source: ClickHouseServer, table: str, count: int, rows_each: int) -> None:
    source.execute(
        f"INSERT INTO {table} SELECT number, intDiv(number, {rows_each}), "
        f"intHash32(number) % 10000, hex(intHash64(number)) FROM numbers({count}) "
        "SETTINGS max_partitions_per_insert_block = 0"
    )
