import pytest

from migration_assets.sandbox.clickhouse import ClickHouseServer


@pytest.fixture(scope="package")
def abroad(tmp_path_factory):
    """A server in another time zone than `source`, and one with daylight saving."""
    with ClickHouseServer(tmp_path_factory.mktemp("abroad"), timezone="Europe/Berlin") as server:
        yield server
