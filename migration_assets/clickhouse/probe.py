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
_OLDEST_WITH_SESSION_TOKENS = (23, 12)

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
    if staging.has_temporary_keys and node.version < _OLDEST_WITH_SESSION_TOKENS:
        raise UsageError(
            f"The {node} needs ClickHouse 23.12 to take temporary keys. Give it lasting ones, "
            "or a named_collection, under its own `staging`."
        )
    try:
        node.execute(sql, _IMPATIENT)
    except UnreachableError:
        raise
    except MigrationError as error:
        # A server that may not use its own credentials says so as if a grant were missing.
        if isinstance(error, AccessError) and "credentials" not in str(error):
            raise
        raise type(error)(
            f"The {node} cannot {action} {staging.url()}. {_advice(node, staging)} {error}"
        ) from None


def _advice(node: Node, staging: StagingSql) -> str:
    if collection := staging.settings.named_collection:
        return f"It needs a named collection {collection} whose url is the bucket, with no folder."
    own = (
        "If it needs its own address or keys for the same folder, set "
        f"{str(node).split()[0]}.staging."
    )
    if staging.settings.sends_keys:
        return own
    return (
        "It was sent no keys: under `staging`, set role_arn, named_collection, or "
        f"`server_credentials: worker`. {own}"
    )
