"""The JSON Schema and the reference page, which are generated from the models."""

import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from migration_assets.config.reference import generated_files
from migration_assets.config.schema import schema_text
from migration_assets.config.yaml_file import parse_yaml
from migration_assets.model.errors import UsageError

SCHEMA = json.loads(schema_text())
BASE = """
source: {type: clickhouse, host: old}
staging: {url: "s3://bucket/dir"}
target: {type: clickhouse, host: new}
tables: [shop.*]
"""


@pytest.mark.parametrize(("name", "text"), generated_files().items(), ids=generated_files())
def test_what_is_committed_is_what_the_models_give(name, text):
    committed = Path(__file__).parents[2] / "docs" / name
    assert committed.read_text(encoding="utf-8") == text, "run `make docs`"


def test_the_schema_is_valid_and_describes_every_key():
    Draft202012Validator.check_schema(SCHEMA)
    sections = [SCHEMA, *(s for d in SCHEMA["$defs"].values() for s in d.get("anyOf", [d]))]
    keys = [item for section in sections for item in section.get("properties", {}).items()]
    assert len(keys) > 150
    assert {key for key, value in keys if not value.get("description")} == {"type"}


@pytest.mark.parametrize(
    ("change", "is_valid"),
    [
        ("tables: shop.*", True),
        ("tables: [{name: a.b, columns: id, partitions: [202401], order_by: [x, y]}]", True),
        ("tables: [{name: a.b, route: auto, batch_rows: 10, batch_bytes: 16MiB, to: }]", True),
        ("tables: [{name: a.b, mode: '{{ env.MODE }}', query_settings: {max_threads: 1}}]", True),
        ("tables: [{name: a.b, partition_by: {column: day, every: week}, compression: xz}]", True),
        ("source: {type: clickhouse, hosts: [a, [b, c]], port: '{{env.N}}', password: 12}", True),
        ("retries: {attempts: '{{ env.N }}', delay: '{{ env.N }}s'}", True),
        ("refresh: {every: 5m, min_interval: 2}", True),
        ("tabels: []", False),
        ("tables: []", False),
        ("tables: [{to: a.b}]", False),
        ("tables: [{name: a.b, mode: replace}]", False),
        ("tables: [{name: a.b, route: fast}]", False),
        ("tables: [{name: a.b, format: xml}]", False),
        ("tables: [{name: a.b, partition_by: {every: week}}]", False),
        ("source: {type: oracle, host: a}", False),
        ("source: {type: mysql, host: a, user: b, hosts: [c]}", False),
        ("source: {type: clickhouse, host: a, port: http}", False),
        ("source: {type: clickhouse, host: a, port: 70000}", False),
        ("refresh: {every: often}", False),
    ],
)
def test_the_schema_and_the_reader_agree(change, is_valid, monkeypatch):
    monkeypatch.setenv("MODE", "append")
    monkeypatch.setenv("N", "7")
    document = yaml.safe_load(BASE) | yaml.safe_load(change)
    assert Draft202012Validator(SCHEMA).is_valid(document) == is_valid
    try:
        parse_yaml(yaml.safe_dump(document).encode(), Path("m.yaml"))
    except UsageError:
        assert not is_valid
    else:
        assert is_valid
