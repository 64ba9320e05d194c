import pytest

from migration_assets.sandbox.mariadb import MySqlServer
from migration_assets_tests.sources.mysql_rows.scenario import RowScenario


@pytest.fixture(scope="session")
def source(mariadb):
    return mariadb


@pytest.fixture
def scenario(make_scenario):
    return make_scenario(RowScenario)


@pytest.fixture(params=["mariadb", *["mysql"] * MySqlServer.is_installed()])
def either(request, make_scenario):
    return make_scenario(RowScenario, source=request.getfixturevalue(request.param))
