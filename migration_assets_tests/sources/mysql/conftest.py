import pytest

from migration_assets.sandbox.mariadb import MySqlServer
from migration_assets_tests.sources.mysql.scenario import MySqlScenario

_FLAVOURS = ["mariadb", *["mysql"] * MySqlServer.is_installed()]


@pytest.fixture(scope="session")
def source(mariadb):
    """Spares these tests a second ClickHouse."""
    return mariadb


@pytest.fixture
def scenario(make_scenario):
    return make_scenario(MySqlScenario)


@pytest.fixture(params=_FLAVOURS)
def either(request, make_scenario):
    """A scenario on MariaDB, and another on MySQL where `make servers` could install it."""
    return make_scenario(MySqlScenario, source=request.getfixturevalue(request.param))
