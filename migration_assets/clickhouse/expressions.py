"""A user's column expressions as SQL. They run on the target, whatever brings the rows there."""

import re
from collections.abc import Mapping, Sequence

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.sql_text import is_self_contained, substitute, tokens
from migration_assets.clickhouse.types import pin_time_zone
from migration_assets.model.errors import AccessError, MigrationError, TransientError, UsageError
from migration_assets.model.manifest import Field
from migration_assets.model.shaping import Shaping
from migration_assets.model.table import TableName

EXPORTED_AT = "exported_at"

_PARAMETER = re.compile(r"\$\{(\w+)\}")
# Their values differ from one reading of the same rows to the next, so nothing could check them.
_CLOCKS = re.compile(
    r"now(64|InBlock\w*)?|today|yesterday|curdate|current_(date|timestamp)|UTC_?timestamp"
    r"|localtime(stamp)?",
    re.IGNORECASE,
)
_UNREPEATABLE = re.compile(
    r"rand\w*|generate(UUID|ULID|Snowflake|Serial)\w*|uuid|dateTimeToUUIDv7|fuzzBits"
    r"|array(Partial)?Shuffle|arrayRandomSample|rowNumberIn\w+|block(Number|Size)|neighbor"
    r"|running\w+|(full)?hostName|FQDN|serverUUID|uptime|(initial_?)?query_?id|arrayJoin|unnest",
    re.IGNORECASE,
)


def written_values(
    shaping: Shaping, copied: Sequence[Field], table: TableName, exported_at: int
) -> dict[str, str]:
    """SQL for each written column, to select from rows that have the copied columns' names.

    Each expression must see the columns as they were copied, so give none its column's name as
    an alias: `INSERT INTO target (names) SELECT values FROM rows`. The plan has parsed them.
    """
    values = {field.name: identifier(field.name) for field in copied}
    for name, sql, kind in shaping.computed:
        values[name] = f"CAST({_bound(sql, table, exported_at)}, {literal(kind)})"
    return values


def input_type(field: Field, time_zone: str) -> str:
    """An expression reads a time as the source would show it."""
    return pin_time_zone(field.type, time_zone) if time_zone else field.type


def parameters_in(sql: str) -> set[str]:
    return {match[1] for match in _parameters(sql)}


def result_type(node: Node, name: str, sql: str, inputs: Sequence[Field], table: TableName) -> str:
    """Also the first parse, made with no keys: a server logs what it cannot parse as it is."""
    _refuse_unrepeatable(name, sql, [field.name for field in inputs])
    structure = ", ".join(f"{identifier(field.name)} {field.type}" for field in inputs)
    value = _bound(sql, table, 0)
    try:
        # WHERE refuses aggregate and window functions.
        [described] = node.rows(
            f"DESCRIBE (SELECT {value} FROM null({literal(structure)}) WHERE NOT ignore({value}))"
        )
    except (AccessError, TransientError):
        raise
    except MigrationError as error:
        raise UsageError(f"The SQL for column {name} of {table} cannot run. {error}") from None
    kind = " ".join(re.sub(r"(?<=\()\n *", "", str(described[1])).split("\n"))
    if re.search(r"\bNothing\b", kind):
        raise UsageError(f"The SQL for column {name} of {table} has no type. Give it one by CAST.")
    return kind


def _parameters(sql: str) -> list[re.Match[str]]:
    """Those outside quotes and comments."""
    marks = (token.start for token in tokens(sql) if token.text == "$")
    return [match for start in marks if (match := _PARAMETER.match(sql, start))]


def _bound(sql: str, table: TableName, exported_at: int) -> str:
    values: Mapping[str, str] = {
        "source_database": literal(table.database),
        "source_table": literal(table.table),
        EXPORTED_AT: f"toDateTime({exported_at}, 'UTC')",
    }
    for match in reversed(_parameters(sql)):
        if match[1] not in values:
            known = ", ".join(f"${{{name}}}" for name in values)
            raise UsageError(f"A column of {table} uses {match[0]}. Columns may use {known}.")
        sql = sql[: match.start()] + values[match[1]] + sql[match.end() :]
    return f"({sql}\n)"


def _refuse_unrepeatable(name: str, sql: str, columns: Sequence[str]) -> None:
    if not is_self_contained(sql):
        raise UsageError(f"The SQL for column {name} has a stray bracket, quote or semicolon.")
    for token in tokens(substitute(sql, dict.fromkeys(columns, "0"))):
        if _CLOCKS.fullmatch(token.name or ""):
            raise UsageError(
                f"Column {name} uses {token.name}, which no check could repeat. Write "
                f"${{{EXPORTED_AT}}}, or give the target table a column with such a DEFAULT."
            )
        if _UNREPEATABLE.fullmatch(token.name or ""):
            raise UsageError(
                f"Column {name} uses {token.name}, whose value does not follow from one row, so "
                "no check could repeat it. Give the target table a column with such a DEFAULT."
            )
