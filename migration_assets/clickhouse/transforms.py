"""Turns a user's column expressions into SQL over an export's rows."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime

from migration_assets.clickhouse.checksum import row_hash_sql
from migration_assets.clickhouse.determinism import parse_expression, read_determinism
from migration_assets.clickhouse.node import Node, QuerySettings
from migration_assets.clickhouse.row_hashes.schemes import Value
from migration_assets.clickhouse.sql.quoting import identifier, literal
from migration_assets.clickhouse.sql.text import is_self_contained, splice, tokens
from migration_assets.clickhouse.staged_files import FileFormat, StagingSql
from migration_assets.clickhouse.system_tables import read_functions
from migration_assets.clickhouse.types import pin_time_zone
from migration_assets.model.errors import AccessError, MigrationError, TransientError, UsageError
from migration_assets.model.manifest import Field
from migration_assets.model.table import TableName
from migration_assets.model.transforms import RejectedRows, TransformedExport

EXPORTED_AT = "exported_at"

_PARAMETER = re.compile(r"\$\{(\w+)\}")
# The server calls these non-deterministic, but they only read a lookup table or their arguments.
_ALLOWED = re.compile(
    r"(dict|joinGet|region|naiveBayes|financial)\w+|joinGet|assignCentroid|arrayPartial\w*Sort"
    r"|lemmatize|detectLanguage\w*|ipcrypt\w+"
)


def input_type(field: Field, time_zone: str) -> str:
    """Returns a column's type for expressions, which read a time as the source would show it."""
    return pin_time_zone(field.type, time_zone) if time_zone else field.type


def parameters_in(sql: str) -> set[str]:
    """Returns the names of the `${parameters}` that an expression uses."""
    return {match[1] for match in _parameters(sql)}


def result_type(node: Node, name: str, sql: str, inputs: Sequence[Field], table: TableName) -> str:
    """Checks a column's expression on the server, and returns its type.

    This is its first parse, made with no keys, since a server logs what it cannot parse as it is.
    """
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
    """Finds the parameters that are outside quotes and comments."""
    marks = (token.start for token in tokens(sql) if token.text == "$")
    return [match for start in marks if (match := _PARAMETER.match(sql, start))]


def _bound(sql: str, table: TableName, exported_at: int) -> str:
    values: Mapping[str, str] = {
        "source_database": literal(table.database),
        "source_table": literal(table.table),
        EXPORTED_AT: f"toDateTime({exported_at}, 'UTC')",
    }
    edits = []
    for match in _parameters(sql):
        if match[1] not in values:
            known = ", ".join(f"${{{name}}}" for name in values)
            raise UsageError(f"A column of {table} uses {match[0]}. Columns may use {known}.")
        edits.append((*match.span(), values[match[1]]))
    return f"({splice(sql, edits)}\n)"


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


SOURCE_HASH = "_source_digest"
REJECTED_ROWS_FORMAT = FileFormat("JSONEachRow", "jsonl", "none")
TRANSFORM_SETTINGS: QuerySettings = {
    # A filter must have dropped a rejected row before any expression meets it.
    "query_plan_filter_push_down": 0,
    "query_plan_merge_filters": 0,
    "enable_optimize_predicate_expression": 0,
    # Compiled and interpreted code may round floats differently.
    "compile_expressions": 0,
    "input_format_skip_unknown_fields": 1,
}


def rejected_rows_sql(staging: StagingSql, sets: Iterable[RejectedRows]) -> str:
    """Builds a table of rejected rows' `reason` and `digest`. Empty if there are none."""
    keys = list(dict.fromkeys(key for rows in sets for key in rows.files))
    return staging.files(keys, REJECTED_ROWS_FORMAT, "reason String, digest UInt64") if keys else ""


class TransformedRows:
    """The subqueries that take an export's rows through the user's expressions."""

    def __init__(
        self,
        transformed: TransformedExport,
        files: str,
        copied: Mapping[str, Value],
        staging: StagingSql,
    ) -> None:
        self._transformed, export = transformed, transformed.export
        self.inputs = {field.name: f"_in{n}" for n, field in enumerate(export.fields)}
        # The alias and the type of each exported column.
        self.columns = {
            field.name: (
                self.inputs[field.name],
                input_type(field, transformed.transforms.time_zone),
            )
            for field in export.fields
        }
        columns = [
            f"CAST({copied[name][0]}, {literal(kind)}) AS {alias}"
            for name, (alias, kind) in self.columns.items()
        ]
        row_hash = row_hash_sql(export.scheme, dict(copied))
        self.exported = f"(SELECT {', '.join(columns)}, {row_hash} AS {SOURCE_HASH} FROM {files})"
        self.kept = self.exported
        if transformed.rejected:
            rejected = rejected_rows_sql(staging, [transformed.rejected])
            self.kept = (
                f"(SELECT * FROM {self.exported} "
                f"WHERE {SOURCE_HASH} NOT IN (SELECT digest FROM {rejected}))"
            )
        self.values: dict[str, Value] = {
            field.name: (f"_out{n}", field.type, field.type)
            for n, field in enumerate(transformed.fields)
        }

    def through(self, rows: str) -> str:
        """Adds `values` to rows that have the columns of `exported`."""
        transformed = self._transformed
        seconds = int(datetime.fromisoformat(f"{transformed.attempt[:15]}Z").timestamp())
        # Each expression must see the columns as they were copied, so none is aliased to its name.
        values = {name: identifier(name) for name in self.inputs}
        for name, sql, kind in transformed.transforms.computed:
            values[name] = f"CAST({_bound(sql, transformed.table, seconds)}, {literal(kind)})"
        carried = ", ".join([*self.inputs.values(), SOURCE_HASH])
        named = ", ".join(f"{alias} AS {identifier(name)}" for name, alias in self.inputs.items())
        written = ", ".join(f"{sql} AS {self.values[name][0]}" for name, sql in values.items())
        return f"(SELECT {written}, {carried} FROM (SELECT {named}, {carried} FROM {rows}))"
