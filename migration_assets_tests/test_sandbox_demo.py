import os

import clickhouse_connect
import yaml

from migration_assets.sandbox.demo import demo_migration
from migration_assets.sandbox.ports import is_listening


def test_the_demo_file_leads_to_sample_data_and_holds_no_secret(tmp_path):
    with demo_migration(tmp_path / "demo") as file:
        settings = yaml.safe_load(file.read_text())
        source = settings["source"]
        password = os.environ["SANDBOX_SOURCE_PASSWORD"]
        assert source["password"] == "{{ env.SANDBOX_SOURCE_PASSWORD }}"
        assert settings["tables"] == ["shop.*", "logs.*"]
        secrets = [value for name, value in os.environ.items() if name.startswith("SANDBOX_")]
        assert [secret in file.read_text() for secret in secrets] == [False] * 4

        client = clickhouse_connect.get_client(
            host=source["host"], port=source["port"], user=source["user"], password=password
        )
        sizes = client.query(
            "SELECT table, uniqExact(partition), sum(rows) FROM system.parts "
            "WHERE active AND database != 'system' GROUP BY table ORDER BY table"
        )
        assert sizes.result_rows == [
            ("customers", 1, 20_000),
            ("orders", 6, 300_000),
            ("page_views", 6, 400_000),
            ("products", 1, 2_000),
        ]

    assert "SANDBOX_SOURCE_PASSWORD" not in os.environ
    assert not is_listening(source["port"])
