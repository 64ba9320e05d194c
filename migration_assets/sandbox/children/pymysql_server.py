"""Runs a MySQL or MariaDB server, and ends it with the process that asked for it."""

import ctypes
import os
import signal
import subprocess
import sys

from migration_assets.sandbox.children.lifeline import exit_with_parent

_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, preexec_fn=_die_with_parent)  # noqa: PLW1509
    exit_with_parent()
    os._exit(server.wait())
