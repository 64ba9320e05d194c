"""ClickHouse inside the worker."""

import subprocess
import sys
import threading

import pytest

from migration_assets.model.errors import CancelledError, MigrationError
from migration_assets.sources.engine import Engine


def test_a_spool_stops_at_its_size_and_takes_the_rest_next_time():
    chunks, sums = iter([b"1\n2\n", b"3\n4\n", b"5\n"]), []
    with Engine(None, file_size=8).spool("a Int8") as spool:
        for has_more in (True, False):
            assert spool.fill(chunks, "TabSeparated") == has_more
            sums += spool.rows(f"SELECT sum(a) FROM {spool.table}")
            spool.clear()
    assert sums == [[10], [5]]


@pytest.mark.parametrize("widest_row", [0, 2000, 10**6])
def test_a_block_stays_small_whatever_is_known_of_its_rows(widest_row):
    with Engine(None, file_size=2**30).spool("a String", widest_row=widest_row) as spool:
        spool.fill(iter([(b"x" * 1990 + b"\n") * 8000]), "TabSeparated")
        [[rows]] = spool.rows(f"SELECT max(blockSize()) FROM {spool.table}")
    assert 1000 < rows < 3500


def test_bad_input_is_an_error_and_cancelling_stops_a_statement():
    engine = Engine(None, file_size=100)
    with engine.spool("a Int8") as spool:
        with pytest.raises(MigrationError, match="could not encode"):
            spool.fill(iter([b"x\n"]), "TabSeparated")
        threading.Timer(0.3, engine.cancel).start()
        with pytest.raises(CancelledError):
            spool.rows("SELECT sum(number) FROM system.numbers")


def test_the_rows_that_a_killed_worker_left_on_disk_are_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = (
        "import os, migration_assets.sources.engine as e\nwith e.Engine(None, 1).spool('a Int8'): "
    )
    for ending, left in (("os._exit(0)", 1), ("pass", 0)):
        subprocess.run([sys.executable, "-c", script + ending], check=True)
        assert len(list(tmp_path.glob("migration-assets-engine-*"))) == left
