"""Times catching up on a backlog of changes beside mysql_ch_replicator, and the lag under `up`."""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks import row_sync_rival as rival
from benchmarks.command import run_migration
from benchmarks.rig import Rig
from benchmarks.row_sync_lag import lags
from benchmarks.row_sync_load import SUMMARY, TABLE, creation, inserts, mixed
from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.sandbox.mariadb import MariaDbServer
from migration_assets.sandbox.s3 import S3Server
from migration_assets.sandbox.server import running

_LOADS = {"inserts": inserts, "mixed": mixed}
_ENTRIES = [{"name": TABLE, "sync": "rows"}]
_CHANGES = _ROWS = 600_000
_SIZE = 100


@dataclass(frozen=True)
class Race:
    """Seconds and peak resident bytes: ours, and the rival's."""

    ours: float
    our_peak: int
    theirs: float
    their_peak: int

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        return (
            f"{self.ours:.1f} s and {self.our_peak / 1e6:.0f} MB; {rival.NAME} {self.theirs:.1f} s "
            f"and {self.their_peak / 1e6:.0f} MB; {self.ratio:.1f} times as fast, both equal to "
            "MySQL"
        )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--changes", type=click.IntRange(10), default=_CHANGES)
@click.option("--rows", type=click.IntRange(1000), default=_ROWS, help="Loaded beforehand.")
@click.option("--size", type=click.IntRange(10), default=_SIZE, help="Changes in a transaction.")
@click.option("--seconds", type=click.IntRange(10), default=120, help="Of 1,000 changes each.")
@click.option("--only", type=click.Choice([*_LOADS, "lag"]), multiple=True, help="Repeatable.")
def main(changes: int, rows: int, size: int, seconds: int, only: tuple[str, ...]) -> None:
    click.echo(f"{os.cpu_count()} {platform.machine()} cores, which the servers share.")
    for name in only or (*_LOADS, "lag"):
        figures = lag(rows, seconds) if name == "lag" else catch_up(name, changes, rows, size)
        click.echo(f"{name}: {figures}")


def ratios() -> dict[str, float]:
    """How many times as fast as the rival we catch up, by kind of load."""
    return {name: catch_up(name).ratio for name in _LOADS}


def catch_up(load: str, changes: int = _CHANGES, rows: int = _ROWS, size: int = _SIZE) -> Race:
    with _loaded(rows) as rig:
        _prepare(rig, rows, islice(_LOADS[load](rows, size), changes // size))
        return _race(rig, changes // size)


def lag(rows: int, seconds: int) -> str:
    with _loaded(rows) as rig:
        first, *others = lags(rig, rows, seconds)
        _refuse_difference(rig, f"{TABLE}_live")
    every = sorted([first, *others])
    median, high = (every[len(every) * share // 100] for share in (50, 95))
    return (
        f"median {median:.1f} s, 95th percentile {high:.1f} s, most {every[-1]:.1f} s; "
        f"{first:.1f} s for the first change, which waits for a run to start"
    )


@contextmanager
def _loaded(rows: int) -> Iterator[Rig]:
    with TemporaryDirectory() as name:
        source = MariaDbServer(Path(name, "source"), "--innodb-buffer-pool-size=1G")
        rig = Rig(source, S3Server(), ClickHouseServer(Path(name, "target")), Path(name))
        with running(source, rig.staging, rig.target):
            source.execute(*creation(rows), f"ANALYZE TABLE {TABLE}", "RESET MASTER")
            run_migration(rig, _ENTRIES)
            yield rig


def _prepare(rig: Rig, rows: int, transactions: Iterator[list[str]]) -> None:
    rival.install_rival()
    exists, count = f"EXISTS {rival.TABLE}", f"SELECT count() FROM {rival.TABLE}"
    rival.replicate_until(
        rig, lambda: rig.target.rows(exists) == [(1,)] and rig.target.rows(count) == [(rows,)]
    )
    rig.source.execute(*(sql for own in transactions for sql in ("BEGIN", *own, "COMMIT")))
    os.sync()


def _race(rig: Rig, last_tick: int) -> Race:
    """Each starts cold, with the same backlog, and must end equal to MySQL."""
    started = time.perf_counter()
    our_peak = run_migration(rig, _ENTRIES)
    ours = time.perf_counter() - started
    _refuse_difference(rig, f"{TABLE}_live")
    rig.target.execute(f"DROP TABLE {TABLE} SYNC")  # Its merges must not slow the other.
    expected, final = rig.source.rows(SUMMARY.format(TABLE)), f"{rival.TABLE} FINAL"

    def is_done() -> bool:
        newest = rig.target.rows(f"SELECT max(tick) FROM {rival.TABLE}")
        return newest == [(last_tick,)] and rig.target.rows(SUMMARY.format(final)) == expected

    return Race(ours, our_peak, *rival.replicate_until(rig, is_done))


def _refuse_difference(rig: Rig, table: str) -> None:
    if rig.target.rows(SUMMARY.format(table)) != rig.source.rows(SUMMARY.format(TABLE)):
        raise click.ClickException(f"{table} differs from the source.")


if __name__ == "__main__":
    main()
