import socket
import time

import pytest

from migration_assets.sandbox.server import LOOPBACK
from migration_assets_tests.sources.maxcompute.scenario import MaxComputeScenario
from migration_assets_tests.sources.maxcompute.stand_in import StandIn


@pytest.fixture(scope="session")
def maxcompute():
    with StandIn() as service:
        yield service


@pytest.fixture(scope="session")
def source(maxcompute):
    """Spares these tests a second ClickHouse."""
    return maxcompute


@pytest.fixture
def only_loopback(monkeypatch):
    """Stops the look-up of any other host, and fails the test even if the client swallows that."""
    look_up, others = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host != LOOPBACK:
            others.append(host)
            raise socket.gaierror(f"{host} is not loopback")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert others == []


@pytest.fixture
def scenario(make_scenario, only_loopback):
    return make_scenario(MaxComputeScenario)


@pytest.fixture
def host_in_new_york():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "America/New_York")
        patch.setattr("odps.lib.tzlocal.unix._cache_tz", None)
        time.tzset()
        yield
    time.tzset()
