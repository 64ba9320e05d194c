"""Writes that meet a failure, or somebody else's write, at the worst moment."""

import pytest

from migration_assets.model.errors import UnreachableError
from migration_assets.targets.bytehouse.live import PartitionValues
from migration_assets.targets.bytehouse.scratch import ByteHousePendingAppend

TABLE = "CREATE TABLE $db.t (k UInt8) ENGINE = {}MergeTree ORDER BY k"


@pytest.fixture
def one_row(scenario):
    scenario.on_source(TABLE.format(""), "INSERT INTO $db.t VALUES (1)")
    return scenario


@pytest.mark.parametrize("has_arrived", [False, True])
def test_an_append_that_loses_its_answer_is_delivered_once(one_row, monkeypatch, has_arrived):
    """Somebody else's equal row is there already, and the export is lost as well."""
    deliver = ByteHousePendingAppend.deliver

    def fail_once(pending_append, *skipping):
        monkeypatch.setattr(ByteHousePendingAppend, "deliver", deliver)
        if has_arrived:
            deliver(pending_append, *skipping)
        one_row.delete_staged(*one_row.staged("exports/"))
        raise UnreachableError("No answer.")

    one_row.on_target(TABLE.format("Cnch"), "INSERT INTO $db.t VALUES (1)")
    one_row.configure({"name": "$db.t", "mode": "append"})
    monkeypatch.setattr(ByteHousePendingAppend, "deliver", fail_once)
    one_row.run()
    assert one_row.target_rows("SELECT k FROM $db.t") == [(1,), (1,)]


def test_a_row_inserted_while_an_overwrite_waits_its_turn_survives(scenario, monkeypatch):
    read = PartitionValues.read

    def insert_then_read(*arguments):
        monkeypatch.setattr(PartitionValues, "read", read)
        scenario.on_target("INSERT INTO $db.events VALUES (9999, '2024-01-01', NULL, 1)")
        return read(*arguments)

    scenario.create_events(rows=2)
    monkeypatch.setattr(PartitionValues, "read", insert_then_read)
    [failure] = scenario.run(expect=1).json["failures"]
    assert "did not write" in failure["message"]
    assert scenario.target_rows("SELECT id FROM $db.events") == [(9999,)]


def test_rows_that_an_overwrite_drops_silently_are_missed(scenario, monkeypatch):
    scenario.create_events(rows=2)
    monkeypatch.setattr(PartitionValues, "_value", lambda *_: "199901")
    [failure] = scenario.run(expect=1).json["failures"]
    assert "expected 2 rows and found 0" in failure["message"]
