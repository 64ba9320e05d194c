"""Times work that is many small things: partitions, tables, appends and idle looks."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import rich
from rich.table import Table

from benchmarks.command import environment_for, run_migration
from benchmarks.comparison import require_equal, row_hash_sum
from benchmarks.contenders import vendor_recipe
from benchmarks.programs import MIGRATION_ASSETS
from benchmarks.rig import Rig, fresh_rig
from migration_assets.sandbox.clickhouse import ClickHouseServer

_UNLIMITED = "SETTINGS max_partitions_per_insert_block = 0"


class Figure(NamedTuple):
    work: str
    seconds: float
    target: str
    baseline: float | None = None


def _timed(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def _create(source: ClickHouseServer, table: str, partitions: int, rows_each: int) -> None:
    source.execute(f"CREATE DATABASE IF NOT EXISTS {table.split('.', maxsplit=1)[0]}")
    source.execute(
        f"CREATE TABLE {table} (id UInt64, part UInt32, amount Decimal(12, 2), note String) "
        "ENGINE = MergeTree PARTITION BY part ORDER BY id"
    )
    _insert(source, table, 0, partitions * rows_each, rows_each)


def _insert(source: ClickHouseServer, table: str, first: int, count: int, rows_each: int) -> None:
    source.execute(
        f"INSERT INTO {table} SELECT number, intDiv(number, {rows_each}), intHash32(number) % "
        "10000, "
        f"hex(intHash64(number)) FROM numbers({first}, {count}) {_UNLIMITED}"
    )


def _run(rig: Rig, pattern: str) -> float:
    return _timed(run_migration, rig, [pattern])


def many_partitions(source: ClickHouseServer, factor: float) -> Iterator[Figure]:
    count = round(1000 * factor)
    _create(source, "many.parts", count, 1000)
    _create(source, "one.part", 1, 1000)
    with fresh_rig(source) as rig:
        recipe = _timed(vendor_recipe, rig, "many.parts")
    changes = {}
    for table in ("one.part", "many.parts"):
        with fresh_rig(source) as rig:
            first, idle = _run(rig, table), _run(rig, table)
            _insert(source, table, 0, 10, 1000)
            changes[table] = _run(rig, table)
            require_equal(rig, table, row_hash_sum)
            status = _command(rig, "status", rig.folder / "migration.yaml")
    yield Figure(f"{count:,} partitions of 1,000 rows, against the recipe", first, "5x", recipe)
    yield Figure("The same again, idle", idle, "0.5x", recipe)
    yield Figure(
        "One of them changed, against a one-partition table",
        changes["many.parts"],
        "1.5x",
        changes["one.part"],
    )
    yield Figure("`status` of that table", status, "2 s")


def many_tables(source: ClickHouseServer, factor: float) -> Iterator[Figure]:
    count = round(200 * factor)
    for number in range(count):
        _create(source, f"small.t{number}", 1, 1000)
    with fresh_rig(source) as rig:
        one = _run(rig, "small.t0")
    with fresh_rig(source) as rig:
        yield Figure(f"{count:,} small tables, against one", _run(rig, "small.*"), "20x", one)
        require_equal(rig, f"small.t{count - 1}", row_hash_sum)


def small_append(source: ClickHouseServer, factor: float) -> Iterator[Figure]:
    seconds = []
    for rows in (100_000, round(10_000_000 * factor)):
        table = f"appends.t{rows}"
        _create(source, table, 1, rows)
        source.execute(f"OPTIMIZE TABLE {table} FINAL")
        with fresh_rig(source) as rig:
            _run(rig, table)
            _insert(source, table, 0, 1000, rows)
            seconds.append(_run(rig, table))
            require_equal(rig, table, row_hash_sum)
    yield Figure(f"1,000 rows added to {rows:,}, against to 100,000", seconds[1], "1x", seconds[0])


def start_up(source: ClickHouseServer, factor: float) -> Iterator[Figure]:
    count = round(1000 * factor)
    for number in range(count):
        _create(source, f"wide.t{number}", 0, 1)
    with fresh_rig(source) as rig:
        yield Figure("`--help`", _command(rig, "--help"), "0.3 s")
        _probe(rig, "wide.*", "definitions")
        yield Figure(
            f"Definitions of {count:,} tables, with imports",
            _timed(_probe, rig, "wide.*", "definitions"),
            "5 s",
        )


def idle_tick(source: ClickHouseServer, factor: float) -> Iterator[Figure]:
    with fresh_rig(source) as rig:
        for number in range(10):
            # Equal on both sides, so that the first run only has to compare and record.
            for server in (source, rig.target):
                _create(server, f"idle.t{number}", round(1000 * factor), 1)
        _run(rig, "idle.*")
        work = f"Idle sensor tick over {round(10_000 * factor):,} partitions in 10 tables"
        yield Figure(work, float(_probe(rig, "idle.*", "tick")), "2 s")


def _command(rig: Rig, *arguments: object) -> float:
    command = [MIGRATION_ASSETS, *map(str, arguments)]
    environment = environment_for(rig)
    return _timed(lambda: subprocess.run(command, env=environment, check=True, capture_output=True))


def _probe(rig: Rig, pattern: str, what: str) -> str:
    command = [sys.executable, "-m", "benchmarks.code_location", what]
    return subprocess.check_output(command, env=environment_for(rig, [pattern]), text=True)


_CASES = {
    case.__name__: case
    for case in (many_partitions, many_tables, small_append, start_up, idle_tick)
}


@contextmanager
def _source() -> Iterator[ClickHouseServer]:
    with TemporaryDirectory() as folder, ClickHouseServer(Path(folder)) as source:
        yield source


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--factor", type=click.FloatRange(0, min_open=True), default=1, help="Scales sizes.")
@click.option("--only", type=click.Choice(list(_CASES)), multiple=True, help="Repeatable.")
def main(factor: float, only: tuple[str, ...]) -> None:
    table = Table(
        "Work", "Seconds", "Baseline", "Time ratio", "Target", title=f"{os.cpu_count()} cores"
    )
    for name in only or _CASES:
        with _source() as source:
            for work, seconds, target, baseline in _CASES[name](source, factor):
                against = (
                    (f"{baseline:.1f}", f"{seconds / baseline:.2f}x") if baseline else ("", "")
                )
                table.add_row(work, f"{seconds:.2f}", *against, target)
    rich.print(table)


if __name__ == "__main__":
    main()
