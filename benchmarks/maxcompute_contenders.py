"""One timed download in a process of its own. Imports and the look at the catalogue are untimed."""

import json
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
from odps import ODPS
from odps.tunnel import TableTunnel

from migration_assets.config.yaml_file import read_yaml
from migration_assets.migration import Migration
from migration_assets.plan.discovery import discover
from migration_assets.plan.survey import survey
from migration_assets.sources.base import ExportOrder


def bare(file: Path) -> Callable[[], int]:
    """pyodps's Arrow reader over as many ranges as we use. It throws the batches away."""
    own = read_yaml(file).source
    keys = (own.access_key.get_secret_value(), own.secret_key.get_secret_value())
    hosts = dict.fromkeys(("endpoint", "logview_host", "catalog_endpoint"), own.endpoint)
    tunnel = TableTunnel(ODPS(*keys, own.project, **hosts), endpoint=own.tunnel_endpoint)

    def download() -> int:
        session = tunnel.create_download_session("orders", partition_spec="ds=20240101")
        size = -(-session.count // own.limits.concurrency)

        def read(start: int) -> int:
            return sum(map(len, session.open_arrow_reader(start, min(size, session.count - start))))

        with ThreadPoolExecutor(own.limits.concurrency) as pool:
            return sum(pool.map(read, range(0, session.count, size)))

    return download


def export(file: Path) -> Callable[[], int]:
    """Download, digest, compression and upload to the bucket."""
    migration = Migration(read_yaml(file))
    catalogue = discover(migration.settings, migration.source)
    [state] = survey(migration, catalogue, catalogue.tables).targets
    [partition] = state.partitions[state.plan.name].values()
    order = ExportOrder(partition, state.plan.row_route, "export/")
    migration.bucket.delete([staged.key for staged in migration.bucket.files(order.prefix)])

    def stage() -> int:
        [snapshot] = migration.source.export(state.plan, [order], cautious=False).values()
        if isinstance(snapshot, Exception):
            raise snapshot
        return snapshot.checksum.rows

    return stage


def _peak_bytes() -> int:
    """Not getrusage, whose figure starts from that of the parent."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    work = {"bare": bare, "export": export}[sys.argv[1]](Path(sys.argv[2]))
    began = time.monotonic()
    rows = work()
    click.echo(
        json.dumps({"rows": rows, "seconds": time.monotonic() - began, "peak": _peak_bytes()})
    )
