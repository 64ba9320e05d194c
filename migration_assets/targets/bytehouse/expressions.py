"""Asks the tenant what an expression over a table's columns would be."""

from collections.abc import Sequence

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.sql_text import columns_in
from migration_assets.model.errors import (
    AccessError,
    CancelledError,
    MigrationError,
    TransientError,
)
from migration_assets.model.table import Column


class UnusableError(MigrationError):
    """The tenant lacks a function or a column that the expression uses."""


def type_of(tenant: Node, expression: str, columns: Sequence[Column]) -> str:
    types = {column.name: column.type for column in columns}
    used = sorted(columns_in(expression, types))
    if used and expression in (used[0], identifier(used[0])):
        return types[used[0]]
    blanks = (
        f", materialize(defaultValueOfTypeName({literal(types[name])})) AS {identifier(name)}"
        for name in used
    )
    # Over no rows nothing is evaluated, so the expression may divide by a column.
    sql = (
        f"SELECT toTypeName(groupArray(tuple({expression}\n))) "
        f"FROM (SELECT 0 AS _none{''.join(blanks)} FROM numbers(0))"
    )
    try:
        [(wrapped,)] = tenant.rows(sql)
    except (AccessError, CancelledError, TransientError):
        raise
    except MigrationError as error:
        raise UnusableError(str(error)) from None
    return str(wrapped).removeprefix("Array(Tuple(").removesuffix("))")
