"""Tests one server's way to the staging area before any data moves."""

from collections.abc import Sequence

from migration_assets.clickhouse.node import PINNED_SETTINGS, Node
from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.staged_files import FileFormat, StagingSql
from migration_assets.model.errors import (
    AccessError,
    MigrationError,
    TransientError,
    UnreachableError,
    UsageError,
)
from migration_assets.model.plan import Conversion

OLDEST_VERSION = (23, 8)

_LINES = FileFormat("LineAsString", "txt", "none")
_IMPATIENT = {"s3_retry_attempts": 1, "s3_connect_timeout_ms": 3000, "s3_truncate_on_insert": 1}


def check_server(node: Node, query_settings: dict[str, str]) -> None:
    if node.version < OLDEST_VERSION:
        release = ".".join(map(str, node.version))
        raise MigrationError(f"The {node} runs ClickHouse {release}; 23.8 or later is needed.")
    for name in query_settings:
        if not node.knows_setting(name):
            raise UsageError(
                f"query_settings: the {node} has no setting {name} that we may change."
            )
    check_not_pinned(query_settings)


def check_not_pinned(query_settings: dict[str, str]) -> None:
    for name, value in query_settings.items():
        if str(PINNED_SETTINGS.get(name, value)) != value:
            raise UsageError(f"query_settings: {name} could change the values copied; remove it.")


def check_rules(node: Node, rules: Sequence[Conversion]) -> None:
    """A server logs a statement that it cannot parse as it is, with any keys in it."""
    for rule in rules:
        expressions = ", ".join(filter(None, (rule.encode, rule.decode))).replace("$value", "x")
        try:
            node.execute(f"EXPLAIN AST SELECT {expressions}, CAST(x AS {rule.wire_type})")
        except (AccessError, TransientError):
            raise
        except MigrationError as error:
            raise UsageError(f"The conversion for {rule.type} is not valid SQL. {error}") from None


def write_probe(node: Node, staging: StagingSql, key: str, text: str) -> None:
    files = staging.files([key], _LINES, "line String")
    _attempt(node, staging, "write to", f"INSERT INTO FUNCTION {files} SELECT {literal(text)}")


def read_probe(node: Node, staging: StagingSql, key: str) -> None:
    files = staging.files([key], _LINES, "line String")
    _attempt(node, staging, "read the worker's file in", f"SELECT max(line) FROM {files}")


def _attempt(node: Node, staging: StagingSql, action: str, sql: str) -> None:
    try:
        node.execute(sql, _IMPATIENT)
    except (AccessError, UnreachableError):
        raise
    except MigrationError as error:
        role = str(node).split()[0]
        raise type(error)(
            f"The {node} cannot {action} {staging.url()}. If it needs its own address or keys "
            f"for the same folder, set {role}.staging. {error}"
        ) from None
