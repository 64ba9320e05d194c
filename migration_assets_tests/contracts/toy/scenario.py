"""Registers the toy source for one test, and keeps its file."""

import json

import pytest

from migration_assets.config import registry

# A real source has such a line in `registry.SOURCES` itself.
LINE = "migration_assets_tests.contracts.toy.settings:ToySettings"


class ToyStore:
    """What a scenario needs of its source."""

    def __init__(self, folder):
        self.folder, self.tables = folder, {}

    def config(self):
        return {"type": "toy", "name": "store", "folder": str(self.folder), "password": "sesame"}

    def execute(self, sql):
        """Does nothing: a database exists as soon as it has a table."""

    def save(self):
        content = {"password": "sesame", "tables": self.tables}
        (self.folder / "store.json").write_text(json.dumps(content))


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "SOURCES", [*registry.SOURCES, LINE])
    return ToyStore(tmp_path)
