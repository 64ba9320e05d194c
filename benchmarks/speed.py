"""Times each contender on TPC-H lineitem, side by side."""

import os
import platform
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
import rich
from rich.table import Table

from benchmarks.comparison import require_equal, row_hash_sum
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.rig import fresh_rig
from benchmarks.tpch import load_tpch
from migration_assets.sandbox.clickhouse import ClickHouseServer

_TABLE = "tpch.lineitem"
_CACHE = Path(__file__).with_name(".data")


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int | None


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--scale", type=click.FloatRange(0, min_open=True), default=8, help="6M rows for each 1."
)
@click.option("--rounds", type=click.IntRange(1), default=3, help="The median is reported.")
@click.option("--only", type=click.Choice(list(CONTENDERS)), multiple=True, help="Repeatable.")
def main(scale: float, rounds: int, only: tuple[str, ...]) -> None:
    timings: dict[str, list[Timing]] = {name: [] for name in only or CONTENDERS}
    with ClickHouseServer(_CACHE / f"scale-{scale:g}") as source:
        click.echo(f"Preparing lineitem in {source.folder}, where later runs find it.")
        load_tpch(source, scale, ["lineitem"])
        row_hash_sum(source, _TABLE)  # Nobody should pay for a cold page cache.
        for number in range(1, rounds + 1):
            for name, results in timings.items():
                results.append(_time(CONTENDERS[name], source))
                click.echo(f"Round {number}, {name}: {results[-1].seconds:.1f} s, equal")
        [(rows, version)] = source.rows(f"SELECT count(), version() FROM {_TABLE}")
    click.echo(f"{rows:,} rows, ClickHouse {version}, {os.cpu_count()} {platform.machine()} cores")
    rich.print(_report(timings))


def _time(contender: Contender, source: ClickHouseServer) -> Timing:
    with fresh_rig(source) as rig:
        os.sync()  # The last contender's writes must not slow this one.
        started = time.perf_counter()
        peak_bytes = contender(rig, _TABLE)
        seconds = time.perf_counter() - started
        require_equal(rig, _TABLE, row_hash_sum)
    return Timing(seconds, peak_bytes)


def _report(timings: dict[str, list[Timing]]) -> Table:
    seconds = {name: [each.seconds for each in results] for name, results in timings.items()}
    table = Table("Contender", "Median s", "Range s", "Speed vs recipe", "Peak MB")
    for name, times in seconds.items():
        peak_bytes = max(each.peak_bytes or 0 for each in timings[name])
        table.add_row(
            name,
            f"{median(times):.1f}",
            f"{min(times):.1f} to {max(times):.1f}",
            f"{median(seconds['recipe']) / median(times):.2f}x" if "recipe" in seconds else "",
            f"{peak_bytes / 1e6:.0f}" if peak_bytes else "",
        )
    return table


if __name__ == "__main__":
    main()
