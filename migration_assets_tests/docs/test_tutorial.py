"""The commands of docs/tutorial.md print what it shows."""

import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from migration_assets.cli.main import invoke
from migration_assets_tests.docs.samples import samples

# A command goes on over indented lines. Its output lasts until the next command.
_STEP = re.compile(r"^\$ (.*\n(?:    .*\n)*)((?:(?!\$ ).*\n)*)", re.MULTILINE)
_VARIES = {
    "<time>": r"\d{4}-\d\d-\d\dT[\d:]+Z",
    "<duration>": r"\b[\d.]+ (s|min)\b",
    "<size>": r"\b[\d.,]+ (bytes|[kMGT]B)\b",
    "<port>": r"(?<=127\.0\.0\.1:)\d+|(?<=port: )\d+",
    "<id>": r"(?<=:)[0-9a-f]{6}$",
    "<folder>": r"(?<=Wrote )/.*/",
}


def steps():
    """Returns each command with the output that the page shows for it."""
    blocks = [sample.text for sample in samples("console") if sample.page.name == "tutorial.md"]
    return [step for block in blocks for step in _STEP.findall(block)]


def comparable(output):
    """Partitions finish in any order, and a column is as wide as its widest value."""
    for mask, pattern in _VARIES.items():
        output = re.sub(pattern, mask, output, flags=re.MULTILINE)
    return sorted(" ".join(line.split()) for line in output.splitlines())


@contextmanager
def first_terminal(command):
    """Leaves a command running, and yields the first line that it prints."""
    arguments = [sys.executable, "-m", "migration_assets", *shlex.split(command)[1:]]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline()
        finally:
            process.terminate()
    assert process.returncode == 0


class SecondTerminal:
    """Runs the product's commands in this process, to save their start-up, and others in sh."""

    def __init__(self):
        self._definitions = ""

    def run(self, command):
        """Returns the exit status and the output."""
        if command.startswith("migration-assets "):
            words = self._shell(f"printf '%s\\n' {command}")[1].splitlines()
            output = io.StringIO()
            with redirect_stdout(output), redirect_stderr(output):
                return invoke(words[1:]), output.getvalue()
        if re.match(r"\. |\w+\(\) ", command):
            self._definitions += command
            variables = self._shell("env -0")[1].split("\0")[:-1]
            os.environ.clear()
            os.environ.update(variable.split("=", 1) for variable in variables)
        return self._shell(command)

    def _shell(self, command):
        done = subprocess.run(
            ["sh", "-c", self._definitions + command], capture_output=True, text=True, check=False
        )
        return done.returncode, done.stdout + done.stderr


def test_the_commands_print_what_the_tutorial_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (start, announcement), *rest = steps()
    with first_terminal(start) as first_line, patch.dict(os.environ, no_proxy="127.0.0.1"):
        assert first_line == announcement
        terminal = SecondTerminal()
        for command, shown in rest:
            status, printed = terminal.run(command)
            assert comparable(printed) == comparable(shown), f"$ {command}{printed}"
            assert status == (1 if "# exits with 1" in command else 0), command
    assert not Path("sandbox.env").exists()
