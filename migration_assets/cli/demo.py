"""The `demo` command."""

import os
import socket
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from migration_assets.cli.output import console
from migration_assets.model.errors import UsageError

_USUAL_PORT = 3000


def run_demo(*, with_ui: bool, port: int | None) -> int:
    if not (find_spec("chdb") and find_spec("moto")):
        raise UsageError('The demo needs its servers. Install the package with the extra "all".')

    from migration_assets.cli.jobs import run_and_report
    from migration_assets.cli.up import serve_ui
    from migration_assets.sandbox.demo import demo_migration

    out = console()
    out.print("Starting two ClickHouse servers and an S3 store on this machine.", style="bold")
    with (
        tempfile.TemporaryDirectory(prefix="migration-demo-") as folder,
        demo_migration(Path(folder) / "servers") as file,
        # The demo's runs have no place in the user's own Dagster instance.
        patch.dict(os.environ, {"DAGSTER_HOME": str(Path(folder) / "state")}),
    ):
        out.print(f"\n{file.read_text()}")
        for command, job in (("run", "refresh"), ("verify", "verify")):
            out.print(f"$ migration-assets {command} {file.name}", style="bold")
            if status := run_and_report(job, files=[file]):
                return status
            out.print()
        return (
            serve_ui([file], port or _open_port(), open_browser=out.is_terminal) if with_ui else 0
        )


def _open_port() -> int:
    from migration_assets.sandbox.ports import free_port

    try:
        socket.create_server(("127.0.0.1", _USUAL_PORT)).close()
    except OSError:
        return free_port()
    return _USUAL_PORT
