"""Times each way to copy TPC-H lineitem from MariaDB, and the reading of its binlog."""

import os
import platform
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import rich
from rich.table import Table

from benchmarks.mysql_contenders import CACHE, CONTENDERS, Contender, install_dlt
from benchmarks.mysql_data import TABLE, load_lineitem
from benchmarks.mysql_marking import marking_rates
from benchmarks.rig import Rig
from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.sandbox.mariadb import MariaDbServer
from migration_assets.sandbox.s3 import S3Server
from migration_assets.sandbox.server import running

# The same in both dialects, and none of the product's own verification code.
_SUMMARY = (
    "SELECT count(*), sum(l_partkey), sum(l_extendedprice), sum(CRC32(l_comment)), "
    "sum(DAY(l_shipdate)) FROM {}"
)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--scale", type=click.FloatRange(0, min_open=True), default=1, help="6M rows for each 1."
)
@click.option("--rounds", type=click.IntRange(0), default=3, help="The median is reported.")
@click.option("--only", type=click.Choice(list(CONTENDERS)), multiple=True, help="Repeatable.")
@click.option("--changes", type=click.IntRange(0), default=300_000, help="For each binlog load.")
def main(scale: float, rounds: int, only: tuple[str, ...], changes: int) -> None:
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in only or CONTENDERS}
    if "dlt" in results:
        install_dlt()
    with MariaDbServer(CACHE / f"mariadb-{scale:g}", "--innodb-buffer-pool-size=4G") as source:
        click.echo(f"Preparing lineitem in {source.folder}, where later runs find it.")
        load_lineitem(source, scale)
        expected = source.rows(_SUMMARY.format(TABLE))  # Nobody should pay for a cold cache.
        for number in range(1, rounds + 1):
            for name, timings in results.items():
                timings.append(_time(CONTENDERS[name], source, expected))
                click.echo(f"Round {number}, {name}: {timings[-1][0]:.1f} s, equal")
        [(version,)] = source.rows("SELECT version()")
        click.echo(
            f"{expected[0][0]:,} rows, {version}, {os.cpu_count()} {platform.machine()} cores"
        )
        if rounds:
            rich.print(_report(results))
        for load, rate in marking_rates(source, changes) if changes else ():
            click.echo(f"Marking partitions, {load}: {rate:,.0f} row changes a second")


def _time(contender: Contender, source: MariaDbServer, expected: object) -> tuple[float, int]:
    with TemporaryDirectory() as name:
        rig = Rig(source, S3Server(), ClickHouseServer(Path(name, "target")), Path(name))
        with running(rig.staging, rig.target):
            os.sync()  # The last contender's writes must not slow this one.
            started = time.perf_counter()
            peak_bytes = contender.copy(rig)
            seconds = time.perf_counter() - started
            if rig.target.rows(_SUMMARY.format(contender.target_table)) != expected:
                raise click.ClickException(f"{contender.target_table} differs from the source.")
    return seconds, peak_bytes or 0


def _report(results: dict[str, list[tuple[float, int]]]) -> Table:
    table = Table("Contender", "Median s", "Range s", "Peak MB")
    for name, timings in results.items():
        times, peaks = zip(*timings, strict=True)
        spread, peak = f"{min(times):.1f} to {max(times):.1f}", f"{max(peaks) / 1e6:.0f}"
        table.add_row(name, f"{median(times):.1f}", spread, peak if any(peaks) else "")
    return table


if __name__ == "__main__":
    main()
