"""TPC-H lineitem in MariaDB."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.programs import TPCHGEN
from benchmarks.rig import CACHE
from migration_assets.sandbox.mariadb import MariaDbServer
from migration_assets.sources.mysql.quoting import literal

TABLE = "tpch.lineitem"
# Each column's type in MySQL, and in a ClickHouse table made by hand.
COLUMNS = {
    "l_orderkey": ("BIGINT", "Int64"),
    **dict.fromkeys(("l_partkey", "l_suppkey", "l_linenumber"), ("INT", "Int32")),
    **dict.fromkeys(
        ("l_quantity", "l_extendedprice", "l_discount", "l_tax"),
        ("DECIMAL(15, 2)", "Decimal(15, 2)"),
    ),
    **dict.fromkeys(("l_returnflag", "l_linestatus"), ("CHAR(1)", "String")),
    **dict.fromkeys(("l_shipdate", "l_commitdate", "l_receiptdate"), ("DATE", "Date32")),
    "l_shipinstruct": ("CHAR(25)", "String"),
    "l_shipmode": ("CHAR(10)", "String"),
    "l_comment": ("VARCHAR(44)", "String"),
}
KEY = "(l_orderkey, l_linenumber)"


@contextmanager
def lineitem_in_mariadb(scale: float) -> Iterator[MariaDbServer]:
    """Runs a server that has the table. Its data is kept for later runs."""
    with MariaDbServer(CACHE / f"mariadb-{scale:g}", "--innodb-buffer-pool-size=4G") as server:
        load_lineitem(server, scale)
        yield server


def load_lineitem(server: MariaDbServer, scale: float) -> None:
    """A table that is already there is kept."""
    server.execute("CREATE DATABASE IF NOT EXISTS tpch")
    if server.rows("SHOW TABLES FROM tpch LIKE 'lineitem'"):
        return
    columns = ", ".join(f"{name} {kind} NOT NULL" for name, (kind, _) in COLUMNS.items())
    with TemporaryDirectory() as folder:
        options = [f"--scale-factor={scale}", "--tables=lineitem", f"--output-dir={folder}"]
        subprocess.run([TPCHGEN, "--quiet", *options], check=True)
        server.execute(
            "SET sql_log_bin = 0",
            f"CREATE OR REPLACE TABLE tpch.loading ({columns}, PRIMARY KEY {KEY})",
            f"LOAD DATA LOCAL INFILE {literal(str(Path(folder, 'lineitem.tbl')))} "
            r"INTO TABLE tpch.loading FIELDS TERMINATED BY '|' LINES TERMINATED BY '|\n'",
            f"RENAME TABLE tpch.loading TO {TABLE}",
            # Writes it out, so that the next start has nothing to recover.
            f"FLUSH TABLES {TABLE} FOR EXPORT",
            "UNLOCK TABLES",
            f"ANALYZE TABLE {TABLE}",
        )
