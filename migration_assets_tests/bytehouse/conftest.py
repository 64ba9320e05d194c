import pytest


@pytest.fixture
def scenario(make_scenario, tenant):
    return make_scenario(target=tenant)


@pytest.fixture(scope="session")
def tenant(tmp_path_factory):
    from migration_assets_tests.bytehouse.stand_in import StandIn

    with StandIn(tmp_path_factory.mktemp("tenant")) as stand_in:
        yield stand_in
