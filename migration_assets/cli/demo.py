"""The `demo` command."""

import os
import shlex
import socket
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING
from unittest.mock import patch

from migration_assets.cli.output import console
from migration_assets.model.errors import UsageError

if TYPE_CHECKING:
    from migration_assets.sandbox.demo import Demo

_USUAL_PORT = 3000
_JOBS = {"run": "refresh", "verify": "verify"}


def run_demo(*, with_ui: bool, port: int | None) -> int:
    if not (find_spec("chdb") and find_spec("moto")):
        raise UsageError('The demo needs its servers. Install the package with the extra "all".')

    from migration_assets.sandbox.demo import demo_migrations

    out = console()
    out.print("Starting the sources, a target and an S3 store on this machine.", style="bold")
    with (
        tempfile.TemporaryDirectory(prefix="migration-demo-") as folder,
        demo_migrations(Path(folder)) as demo,
        # The demo's runs have no place in the user's own Dagster instance.
        patch.dict(os.environ, {"DAGSTER_HOME": str(Path(folder) / "state")}),
    ):
        if not demo.mysql:
            out.print("With MariaDB installed (`make servers`), the demo shows MySQL too.")
        for file in demo.files:
            out.print(f"\n$ cat {file.name}", style="bold")
            out.print(file.read_text(), end="")
            if status := _show("run", file):
                return status
        demo.write()
        out.print("\nThe application has written more. Only what changed moves.", style="bold")
        for file in demo.files:
            if status := _show("run", file) or _show("verify", file):
                return status
        return _serve(demo, Path(folder), port or _open_port()) if with_ui else 0


def _show(command: str, file: Path) -> int:
    from migration_assets.cli.call import Call
    from migration_assets.cli.jobs import run_and_report

    console().print(f"\n$ migration-assets {command} {file.name}", style="bold")
    return run_and_report(Call([file]), _JOBS[command])


def _serve(demo: "Demo", folder: Path, port: int) -> int:
    from migration_assets.cli.up import serve_ui

    # The folder is open to this user alone, and goes when the demo ends.
    script, variables = (
        folder / "env.sh",
        demo.variables | {"DAGSTER_HOME": os.environ["DAGSTER_HOME"]},
    )
    script.write_text("".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()))
    out = console()
    out.print("\nThe application goes on writing, and the sensors follow it.", style="bold")
    status = [sys.executable, "-m", "migration_assets", "status", str(demo.files[0])]
    out.print(
        f"To try commands in another shell:\n  . {shlex.quote(str(script))}\n  {shlex.join(status)}"
    )
    with demo.writing():
        return serve_ui([folder], port, open_browser=out.is_terminal)


def _open_port() -> int:
    from migration_assets.sandbox.server import free_port

    try:
        socket.create_server(("127.0.0.1", _USUAL_PORT)).close()
    except OSError:
        return free_port()
    return _USUAL_PORT
