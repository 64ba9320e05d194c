import pytest

from migration_assets.sandbox.mariadb import MariaDbServer, MySqlServer
from migration_assets_tests.mysql.scenario import MySqlScenario

# Far from UTC, with daylight saving, and with defaults that would change what a client reads.
_AWKWARD = ("--sql-mode=ANSI_QUOTES,PAD_CHAR_TO_FULL_LENGTH,NO_BACKSLASH_ESCAPES",)
_FLAVOURS = ["mariadb", *["mysql"] * MySqlServer.is_installed()]


def _serve(kind, tmp_path_factory):
    with kind(tmp_path_factory.mktemp(kind.program), *_AWKWARD, timezone="Europe/Berlin") as server:
        yield server


@pytest.fixture(scope="session")
def mariadb(tmp_path_factory):
    yield from _serve(MariaDbServer, tmp_path_factory)


@pytest.fixture(scope="session")
def mysql(tmp_path_factory):
    yield from _serve(MySqlServer, tmp_path_factory)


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
