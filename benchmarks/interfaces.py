"""The same work through the command, a backfill in the UI, and the sensor."""

from collections.abc import Callable, Iterator
from typing import Any

import click
import requests
import tenacity

from benchmarks.command import environment_for, run_migration, serving
from benchmarks.comparison import require_equal, row_hash_sum
from benchmarks.figures import Figure, Sizing, Timing, timed
from benchmarks.rig import Rig, empty_source, fresh_rig
from benchmarks.small_tables import create, insert

_TABLE = "ways.t"
_BACKFILL = """mutation($params: LaunchBackfillParams!) {
    launchPartitionBackfill(backfillParams: $params) { ... on LaunchBackfillSuccess { backfillId } }
}"""
_RUNS = "{ runsOrError(limit: 9) { ... on Runs { results { status } } } }"
_PATIENCE_SECONDS = 900


def interfaces(sizing: Sizing) -> Iterator[Figure]:
    for partitions, rows_each in ((sizing.of(200), 1000), (4, sizing.of(5_000_000))):
        work = f"{partitions:,} partitions of {rows_each:,} rows"
        with empty_source() as source:
            create(source, _TABLE, partitions, rows_each)
            source.execute(f"OPTIMIZE TABLE {_TABLE} FINAL")
            with fresh_rig(source) as rig:
                command = timed(run_migration, rig, [_TABLE])
            with fresh_rig(source) as rig:
                backfill, sensor = _under_up(rig, partitions, rows_each)
        yield Figure(f"UI backfill, {work}", *backfill, "`run`", command.seconds)
        yield Figure(f"Sensor, from an insert into {work}", *sensor)


def _under_up(rig: Rig, partitions: int, rows_each: int) -> tuple[Timing, Timing]:
    def ask(query: str, **variables: object) -> Any:
        body = {"query": query, "variables": variables}
        [answer] = requests.post(f"{url}/graphql", json=body, timeout=60).json()["data"].values()
        return answer

    def backfill() -> None:
        assets = [{"path": [kind, *_TABLE.split(".")]} for kind in ("export", "import")]
        keys = list(map(str, range(partitions)))
        if not ask(_BACKFILL, params={"assetSelection": assets, "partitionNames": keys}):
            raise click.ClickException("The backfill was refused.")
        _wait_until(lambda: {run["status"] for run in ask(_RUNS)["results"]} == {"SUCCESS"})

    def has_arrived() -> bool:
        count = f"SELECT count() FROM {_TABLE}"
        return rig.target.rows(count) == rig.source.rows(count)

    environment_for(rig, [_TABLE])
    with serving(rig) as url:
        loading = timed(backfill)
        require_equal(rig, _TABLE, row_hash_sum)
        insert(rig.source, _TABLE, 1000, rows_each)
        following = timed(_wait_until, has_arrived)
    require_equal(rig, _TABLE, row_hash_sum)
    return loading, following


def _wait_until(condition: Callable[[], bool]) -> None:
    tenacity.Retrying(
        retry=tenacity.retry_if_not_result(bool),
        wait=tenacity.wait_fixed(0.5),
        stop=tenacity.stop_after_delay(_PATIENCE_SECONDS),
    )(condition)
