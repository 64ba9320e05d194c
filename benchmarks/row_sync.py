"""Times catching up on a backlog of changes beside mysql_ch_replicator, and the lag under `up`."""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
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


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--changes", type=click.IntRange(10), default=600_000)
@click.option("--rows", type=click.IntRange(1000), default=600_000, help="Loaded beforehand.")
@click.option("--size", type=click.IntRange(10), default=100, help="Changes in a transaction.")
@click.option("--seconds", type=click.IntRange(10), default=120, help="Of 1,000 changes each.")
@click.option("--only", type=click.Choice([*_LOADS, "lag"]), multiple=True, help="Repeatable.")
def main(changes: int, rows: int, size: int, seconds: int, only: tuple[str, ...]) -> None:
    click.echo(f"{os.cpu_count()} {platform.machine()} cores, which the servers share.")
    for name in only or (*_LOADS, "lag"):
        with _loaded(rows) as rig:
            if name == "lag":
                first, steady = lags(rig, rows, seconds)
                _refuse_difference(rig, f"{TABLE}_live")
                median, high = (steady[len(steady) * share // 100] for share in (50, 95))
                click.echo(
                    f"lag: median {median:.1f} s, 95th percentile {high:.1f} s, most "
                    f"{steady[-1]:.1f} s; {first:.1f} s for the first change after a pause"
                )
            else:
                _prepare(rig, rows, islice(_LOADS[name](rows, size), changes // size))
                click.echo(f"{name}: {_race(rig, changes // size)}")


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


def _race(rig: Rig, last_tick: int) -> str:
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

    theirs, their_peak = rival.replicate_until(rig, is_done)
    return (
        f"{ours:.1f} s and {our_peak / 1e6:.0f} MB; {rival.NAME} {theirs:.1f} s and "
        f"{their_peak / 1e6:.0f} MB; {theirs / ours:.1f} times as fast, both equal to MySQL"
    )


def _refuse_difference(rig: Rig, table: str) -> None:
    if rig.target.rows(SUMMARY.format(table)) != rig.source.rows(SUMMARY.format(TABLE)):
        raise click.ClickException(f"{table} differs from the source.")


if __name__ == "__main__":
    main()
