"""What Dagster's code server does, in a process of its own: load definitions, or tick."""

import sys
import time
from statistics import median

import click
import dagster as dg

from migration_assets.definitions import defs


def _idle_tick(definitions: dg.Definitions, instance: dg.DagsterInstance) -> float:
    context = dg.build_sensor_context(instance, definitions=definitions)
    started = time.perf_counter()
    if definitions.resolve_sensor_def("keep_fresh").evaluate_tick(context).run_requests:
        raise SystemExit("An idle tick asked for a run.")
    return time.perf_counter() - started


if __name__ == "__main__":
    loaded = defs()
    loaded.get_repository_def().load_all_definitions()
    if sys.argv[1] == "tick":
        with dg.DagsterInstance.get() as own:
            click.echo(median(_idle_tick(loaded, own) for _ in range(3)))
