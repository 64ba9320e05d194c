import pytest

from migration_assets_tests.config.ini.vendor import Vendor


@pytest.fixture
def vendor(make_scenario):
    return make_scenario(Vendor)


@pytest.fixture
def on_tenant(make_scenario, tenant):
    return make_scenario(Vendor, target=tenant)
