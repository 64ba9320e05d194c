import pytest

from migration_assets.config.yaml_file import read_yaml
from migration_assets.migration import Migration
from migration_assets.model.errors import MigrationError
from migration_assets.plan.discovery import discover
from migration_assets.plan.survey import survey
from migration_assets_tests.scenario import Scenario

ORDERS = {"id": "bigint", "note": "string"}


class _Project:
    """What a scenario needs of its source."""

    def __init__(self, service, scenario):
        self._service, self._scenario = service, scenario

    def config(self):
        return self._service.config(self._scenario.db)

    def execute(self, sql):
        if sql.startswith("CREATE DATABASE"):
            self._service.reset()
            self._service.projects[self._scenario.db] = {}
        else:
            del self._service.projects[self._scenario.db]


class MaxComputeScenario(Scenario):
    """`$db` is the project."""

    def __init__(self, folder, *, source, **servers):
        self.service = source
        super().__init__(folder, source=_Project(source, self), **servers)

    @property
    def tunnel(self):
        return self.service.tunnel

    def create(self, name, columns, levels=None, rows=None, **options):
        table = self.service.create(self.db, name, columns, levels, **options)
        if rows is not None:
            table.write(rows)
        return table

    def create_orders(self, *days, rows=3):
        table = self.create("orders", ORDERS, {"ds": "string"})
        for day in days:
            table.write([(n, f"{day}/{n}") for n in range(rows)], day)
        return table

    def loaded(self, level="ds", table="orders"):
        return dict(self.target_rows(f"SELECT {level}, count() FROM $db.{table} GROUP BY 1"))

    def open(self):
        """The source as a command opens it, and the one table's plan and partitions."""
        migration = Migration(read_yaml(self.file))
        catalogue = discover(migration.settings, migration.source)
        found = survey(migration, catalogue, catalogue.tables)
        assert not found.problems
        [state] = found.targets
        return migration.source, state.plan, list(state.partitions[state.plan.name].values())

    def complaint(self):
        """Why the one table's rows cannot be read."""
        source, plan, partitions = self.open()
        with pytest.raises(MigrationError) as raised:
            source.checksums(plan, [partition.id for partition in partitions])
        return str(raised.value)

    def requests(self, *having):
        return [r for r in self.service.requests if all(word in r.query for word in having)]
