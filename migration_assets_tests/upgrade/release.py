"""An earlier release's own code, taken from the git history and run in a process of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from migration_assets_tests.scenario import Result

_REPOSITORY = Path(__file__).parents[2]
# One process serves every command, since starting one takes seconds.
_SERVER = """
import gc, io, json, os, sys
from contextlib import redirect_stderr, redirect_stdout
from migration_assets.cli import main
from migration_assets.model.errors import AccessError
from migration_assets.staging.bucket import Bucket

def put_unless_refused(bucket, key, body, put=Bucket.put):
    if any(folder in key for folder in refused):
        raise AccessError("The disk is full.")
    put(bucket, key, body)

assert main.__file__.startswith(os.getcwd()), main.__file__
Bucket.put = put_unless_refused
gc.set_threshold(50_000, 20, 50)
for line in sys.stdin:
    os.environ["DAGSTER_HOME"], arguments, refused = json.loads(line)
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main.invoke(arguments)
    print(json.dumps([status, out.getvalue(), err.getvalue()]), flush=True)
"""


class Release:
    def __init__(self, process):
        self._process = process

    def cli(self, scenario, command, *options, failing_in=()):
        """Runs a command, which must succeed unless writes to some staging folders are to fail."""
        arguments = [command, str(scenario.file), *map(scenario.expand, options)]
        request = [str(scenario.home), arguments, failing_in]
        print(json.dumps(request), file=self._process.stdin, flush=True)
        result = Result(*json.loads(self._process.stdout.readline()))
        assert result.status == bool(failing_in), result.text
        return result


@contextmanager
def checked_out(commit, folder):
    command = ["git", "-C", _REPOSITORY, "archive", commit, "migration_assets"]
    archive = subprocess.run(command, capture_output=True, check=False)
    assert archive.returncode == 0, (
        f"These tests run the code of commit {commit}, so they need a git clone with its history. "
        f"In a shallow one, run `git fetch --unshallow`. {archive.stderr.decode()}"
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    with subprocess.Popen(
        [sys.executable, "-c", _SERVER],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield Release(process)
