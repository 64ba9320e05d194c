import os

import pytest

from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.sandbox.environment import LOCAL_ONLY
from migration_assets.sandbox.s3 import S3Server

os.environ.update(LOCAL_ONLY)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    with ClickHouseServer(tmp_path_factory.mktemp("source")) as server:
        yield server


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    with ClickHouseServer(tmp_path_factory.mktemp("target")) as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with S3Server() as server:
        yield server
