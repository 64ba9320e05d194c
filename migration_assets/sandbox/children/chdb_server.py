"""Serves ClickHouse out of the chdb wheel. The only use of chdb's private entry point.

Reads config.xml from the working directory.
"""

import sys
from importlib import import_module
from pathlib import Path

from migration_assets.sandbox.children.lifeline import exit_with_parent

# The listeners last only as long as the call that opened them, hence the endless query.
_SCRIPT = """
SYSTEM START LISTEN HTTP;
SYSTEM START LISTEN TCP;
SELECT sleepEachRow(1) FROM system.numbers SETTINGS max_block_size = 1, log_queries = 0 FORMAT Null
"""


def serve() -> None:
    """Serves HTTP and the native protocol until the process is killed."""
    chdb = import_module("chdb._chdb")

    result = chdb.query(_SCRIPT, "TabSeparated", path=str(Path("data").resolve()))
    sys.exit(result.error_message())


if __name__ == "__main__":
    exit_with_parent()
    serve()
