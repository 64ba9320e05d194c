"""Times `diff` on three changed rows against one checksum pass."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import dagster as dg

from benchmarks.command import environment_for, run_migration
from benchmarks.rig import Rig, fresh_rig
from migration_assets.config.yaml_file import read_yaml
from migration_assets.migration import Migration
from migration_assets.model.table import TableName
from migration_assets.orchestration.keys import Keys
from migration_assets.orchestration.state_store import DagsterStateStore
from migration_assets.plan.scope import Scope
from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.verify.diff import differences
from migration_assets.verify.runner import verify

_MOST_PASSES = 3
_SHAPES = {
    "keyed": "ORDER BY id",
    "keyless": "ORDER BY tuple()",
    "monthly": "PARTITION BY toYYYYMM(day) ORDER BY id",
}
_ROWS = (
    "SELECT number AS id, toDate('2024-01-01') + intDiv(number * 366, {rows}) AS day, "
    "toUInt32(cityHash64(number) % 100000) AS customer, toDecimal64(number % 9973, 2) AS amount, "
    "if(number % 5 = 0, NULL, concat('note ', toString(number % 65521))) AS note "
    "FROM numbers({rows})"
)


@click.command()
@click.option("--rows", default=10_000_000, show_default=True, type=click.IntRange(10))
@click.option("--repeats", default=5, show_default=True, type=click.IntRange(1))
def main(rows: int, repeats: int) -> None:
    with (
        TemporaryDirectory() as folder,
        ClickHouseServer(Path(folder)) as source,
        fresh_rig(source) as rig,
    ):
        source.execute("CREATE DATABASE bench")
        for table, shape in _SHAPES.items():
            source.execute(
                f"CREATE TABLE bench.{table} ENGINE = MergeTree {shape} AS "
                f"{_ROWS.format(rows=rows)}"
            )
        run_migration(rig, ["bench.*"])
        os.environ.update(environment_for(rig))
        click.echo(f"{'table':10}{'checksum pass':>15}{'diff':>9}{'passes':>9}")
        ratios = [_measure(rig, table, rows, repeats) for table in _SHAPES]
    if max(ratios) >= _MOST_PASSES:
        raise click.ClickException(f"`diff` took {max(ratios):.1f} checksum passes.")


def _measure(rig: Rig, table: str, rows: int, repeats: int) -> float:
    """Both without a command's start-up, which would flatter the ratio."""
    name, changed = TableName("bench", table), [1, rows // 2, rows - 1]
    migration = Migration(read_yaml(Path(os.environ["MIGRATION_CONFIG"])))
    state_store = DagsterStateStore(dg.DagsterInstance.ephemeral(), Keys(migration.settings))
    call = (migration, migration.source.describe([name]), Scope(frozenset([name])), state_store)
    rig.wait_until_idle()
    one_pass = _median_seconds(lambda: list(verify(*call)), repeats)
    rig.target.execute(
        f"ALTER TABLE {name} UPDATE amount = amount + 1 WHERE id IN {changed} "
        "SETTINGS mutations_sync = 1"
    )
    rig.wait_until_idle()
    diff = partial(differences, *call, 20)
    found = [(row.source["id"], row.columns) for row in diff()[0].rows]
    if found != [(str(key), ("amount",)) for key in changed]:
        raise click.ClickException(f"`diff` found {found} in {name}.")
    seconds = _median_seconds(diff, repeats)
    click.echo(f"{table:10}{one_pass:13.2f} s{seconds:7.2f} s{seconds / one_pass:9.2f}")
    return seconds / one_pass


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


if __name__ == "__main__":
    main()
