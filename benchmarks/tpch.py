"""Loads TPC-H data, made by tpchgen-cli, into the database `tpch`."""

import subprocess
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.programs import TPCHGEN
from benchmarks.tpch_tables import TABLES
from migration_assets.clickhouse.sql.quoting import literal
from migration_assets.sandbox.clickhouse import ClickHouseServer


def load_tpch(server: ClickHouseServer, scale: float, tables: Iterable[str] = TABLES) -> None:
    """Leaves each table fully merged. A table that is already there is kept."""
    server.execute("CREATE DATABASE IF NOT EXISTS tpch")
    for table in tables:
        if server.rows(f"EXISTS TABLE tpch.{table}") == [(0,)]:
            _load(server, table, scale)


def _load(server: ClickHouseServer, table: str, scale: float) -> None:
    server.execute(f"CREATE OR REPLACE TABLE tpch.loading {TABLES[table]}")
    with TemporaryDirectory() as folder:
        options = [f"--scale-factor={scale}", f"--tables={table}", f"--output-dir={folder}"]
        subprocess.run([TPCHGEN, "parquet", "--quiet", *options], check=True)
        file = literal(str(Path(folder, f"{table}.parquet")))
        server.execute(f"INSERT INTO tpch.loading SELECT * FROM file({file})")
    server.execute("OPTIMIZE TABLE tpch.loading FINAL SETTINGS optimize_skip_merged_partitions = 1")
    # A clone has no merged-away parts that the server would delete in the middle of a timing.
    server.execute(f"CREATE TABLE tpch.{table} CLONE AS tpch.loading")
    server.execute("DROP TABLE tpch.loading SYNC")
