"""Ways to copy lineitem from MariaDB. Each returns its peak resident bytes, if it has a process."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.command import run_migration
from benchmarks.mysql_data import COLUMNS, KEY, TABLE
from benchmarks.rig import CACHE, Rig
from migration_assets.clickhouse.sql.quoting import literal
from migration_assets.sandbox.server import LOCAL_ONLY

_DLT_PYTHON = CACHE / "dlt" / "bin" / "python"
_DLT_PACKAGES = ("dlt[clickhouse,sql-database,parquet]==1.31.*", "connectorx", "pymysql", "pandas")
_BY_MONTH = {"name": TABLE, "partition_by": {"column": "l_shipdate", "every": "month"}}


class Contender(NamedTuple):
    copy: Callable[[Rig], int | None]
    target_table: str = TABLE


def install(name: str, packages: Sequence[str]) -> None:
    """Into an environment of its own."""
    uv, folder = [sys.executable, "-m", "uv", "--quiet"], CACHE / name
    subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, folder], check=True)
    subprocess.run(
        [*uv, "pip", "install", "--compile-bytecode", "-p", folder, *packages], check=True
    )


def install_dlt() -> None:
    install("dlt", _DLT_PACKAGES)


def _dlt(rig: Rig) -> int:
    source, target = rig.source, rig.target
    target.execute("CREATE DATABASE tpch")
    to = {
        "HOST": target.host,
        "PORT": target.tcp_port,
        "HTTP_PORT": target.http_port,
        "USERNAME": target.user,
        "PASSWORD": target.password,
        "DATABASE": "tpch",
        "SECURE": 0,
    }
    variables = {
        **{f"DESTINATION__CLICKHOUSE__CREDENTIALS__{key}": str(v) for key, v in to.items()},
        "SOURCES__SQL_DATABASE__CREDENTIALS": (
            f"mysql+pymysql://{source.user}:{source.password}@{source.host}:{source.port}/tpch"
        ),
        "RUNTIME__DLTHUB_TELEMETRY": "false",
        "DLT_DATA_DIR": str(rig.folder / "dlt"),
    }
    process = subprocess.Popen(
        [_DLT_PYTHON, "-P", Path(__file__).with_name("mysql_dlt.py")],
        cwd=rig.folder,
        env={**os.environ, **LOCAL_ONLY, **variables},
    )
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise click.ClickException("dlt failed.")
    return usage.ru_maxrss * 1024


def _mysql_function(rig: Rig) -> None:
    source = rig.source
    columns = ", ".join(f"{name} {kind}" for name, (_, kind) in COLUMNS.items())
    way_in = (f"{source.host}:{source.port}", *TABLE.split("."), source.user, source.password)
    rig.target.execute("CREATE DATABASE tpch")
    rig.target.execute(f"CREATE TABLE {TABLE} ({columns}) ORDER BY {KEY}")
    rig.target.execute(
        f"INSERT INTO {TABLE} SELECT * FROM mysql({', '.join(map(literal, way_in))})"
    )


CONTENDERS = (
    Contender(lambda rig: run_migration(rig, [TABLE])),
    Contender(lambda rig: run_migration(rig, [_BY_MONTH])),
    Contender(_dlt, "tpch.dlt___lineitem"),
    Contender(_mysql_function),
)
