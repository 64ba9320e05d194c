import pytest


@pytest.fixture
def scenario(make_scenario, tenant):
    return make_scenario(target=tenant)
