"""A user's column expressions as SQL. They run on the target, whatever brings the rows there."""

import re
from collections.abc import Collection, Mapping, Sequence

from migration_assets.clickhouse.determinism import parse_expression, read_determinism
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.object_text import read_functions
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.sql_text import is_self_contained, tokens
from migration_assets.clickhouse.types import pin_time_zone
from migration_assets.model.errors import AccessError, MigrationError, TransientError, UsageError
from migration_assets.model.manifest import Field
from migration_assets.model.shaping import Shaping
from migration_assets.model.table import TableName

EXPORTED_AT = "exported_at"

_PARAMETER = re.compile(r"\$\{(\w+)\}")
# The server calls these non-deterministic, but they only read a lookup table or their arguments.
_ALLOWED = re.compile(
    r"(dict|joinGet|region|naiveBayes|financial)\w+|joinGet|assignCentroid|arrayPartial\w*Sort"
    r"|lemmatize|detectLanguage\w*|ipcrypt\w+"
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
    if not is_self_contained(sql):
        raise UsageError(f"The SQL for column {name} has a stray bracket, quote or semicolon.")
    structure = ", ".join(f"{identifier(field.name)} {field.type}" for field in inputs)
    value = _bound(sql, table, 0)
    try:
        if unrepeatable := _unrepeatable_functions(node, value, [field.name for field in inputs]):
            raise _refusal(name, unrepeatable[0])
        # WHERE refuses aggregate and window functions.
        [described] = node.rows(
            f"DESCRIBE (SELECT {value} FROM null({literal(structure)}) WHERE NOT ignore({value}))"
        )
    except (AccessError, TransientError, UsageError):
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


def _unrepeatable_functions(node: Node, sql: str, columns: Collection[str]) -> list[str]:
    """Returns the functions whose values may differ between two readings of one row."""
    called, pending, user_defined = set[str](), [sql], read_functions(node)
    while pending:
        tree = parse_expression(node, pending.pop())
        # Some functions need no brackets, such as current_date.
        names = (tree.functions() | tree.free_names().difference(columns)) - called
        called |= names
        pending += [user_defined[name] for name in names & user_defined.keys()]
    # A name that is no built-in function is the user's own, or the server refuses it later.
    known = read_determinism(node, called)
    return [name for name in sorted(known) if not known[name] and not _ALLOWED.fullmatch(name)]


def _refusal(column: str, function: str) -> UsageError:
    return UsageError(
        f"Column {column} uses {function}, whose value does not follow from one row, so no check "
        f"could repeat it. For the time, write ${{{EXPORTED_AT}}}. For any other such value, "
        "give the target table a column with that DEFAULT."
    )
