"""Compares the two sides without any of the product's own verification code."""

import hashlib
from collections.abc import Callable

import click

from benchmarks.rig import Rig
from migration_assets.clickhouse.sql.quoting import literal
from migration_assets.sandbox.clickhouse import ClickHouseServer


def partition_ids(server: ClickHouseServer, table: str) -> list[str]:
    rows = server.rows(f"SELECT DISTINCT _partition_id FROM {table} ORDER BY ALL")
    return [partition for (partition,) in rows]


def dump_digest(server: ClickHouseServer, table: str) -> str:
    """A hash of every name, type and value, sorted. Dumps one partition at a time."""
    digest = hashlib.sha256()
    for partition in partition_ids(server, table):
        digest.update(
            server.dump(
                f"SELECT * FROM {table} WHERE _partition_id = {literal(partition)} "
                "ORDER BY ALL FORMAT RowBinaryWithNamesAndTypes"
            )
        )
    return digest.hexdigest()


def row_hash_sum(server: ClickHouseServer, table: str) -> bytes:
    """Quicker than a dump: it needs no sort."""
    return server.dump(f"SELECT count(), sum(cityHash64(tuple(*))) FROM {table}")


def require_equal(rig: Rig, table: str, summary: Callable[[ClickHouseServer, str], object]) -> None:
    if summary(rig.source, table) != summary(rig.target, table):
        raise click.ClickException(f"{table} differs between source and target.")
