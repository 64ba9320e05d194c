"""An export's rows on their way through a table's expressions, as SQL that holds keys."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from migration_assets.clickhouse.checksum import digest_sql
from migration_assets.clickhouse.digests import Value
from migration_assets.clickhouse.expressions import input_type, written_values
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.staged_files import FileFormat, StagingSql
from migration_assets.clickhouse.transports import QuerySettings
from migration_assets.model.shaping import SetAside, ShapedExport

SOURCE_DIGEST = "_source_digest"
SET_ASIDE_FORMAT = FileFormat("JSONEachRow", "jsonl", "none")
SHAPING_SETTINGS: QuerySettings = {
    # A filter must have dropped a rejected row before any expression meets it.
    "query_plan_filter_push_down": 0,
    "query_plan_merge_filters": 0,
    "enable_optimize_predicate_expression": 0,
    # Compiled and interpreted code may round floats differently.
    "compile_expressions": 0,
    "input_format_skip_unknown_fields": 1,
}


def set_aside_rows(staging: StagingSql, sets: Iterable[SetAside]) -> str:
    """With the columns `reason` and `digest`. Empty if there are none."""
    keys = list(dict.fromkeys(key for rows in sets for key in rows.files))
    return staging.files(keys, SET_ASIDE_FORMAT, "reason String, digest UInt64") if keys else ""


class ShapedRows:
    def __init__(
        self, shaped: ShapedExport, files: str, copied: Mapping[str, Value], staging: StagingSql
    ) -> None:
        self._shaped, export = shaped, shaped.export
        self.inputs = {field.name: f"_in{n}" for n, field in enumerate(export.fields)}
        # The alias and the type of each exported column.
        self.columns = {
            field.name: (self.inputs[field.name], input_type(field, shaped.shaping.time_zone))
            for field in export.fields
        }
        columns = [
            f"CAST({copied[name][0]}, {literal(kind)}) AS {alias}"
            for name, (alias, kind) in self.columns.items()
        ]
        digest = digest_sql(export.digest, dict(copied))
        self.exported = f"(SELECT {', '.join(columns)}, {digest} AS {SOURCE_DIGEST} FROM {files})"
        self.kept = self.exported
        if shaped.rejected:
            rejected = set_aside_rows(staging, [shaped.rejected])
            self.kept = (
                f"(SELECT * FROM {self.exported} "
                f"WHERE {SOURCE_DIGEST} NOT IN (SELECT digest FROM {rejected}))"
            )
        self.values: dict[str, Value] = {
            field.name: (f"_out{n}", field.type, field.type)
            for n, field in enumerate(shaped.fields)
        }

    def through(self, rows: str) -> str:
        """Adds `values` to rows that have the columns of `exported`."""
        shaped = self._shaped
        values = written_values(
            shaped.shaping, shaped.export.fields, shaped.table, _seconds_of(shaped.attempt)
        )
        carried = ", ".join([*self.inputs.values(), SOURCE_DIGEST])
        named = ", ".join(f"{alias} AS {identifier(name)}" for name, alias in self.inputs.items())
        written = ", ".join(f"{sql} AS {self.values[name][0]}" for name, sql in values.items())
        return f"(SELECT {written}, {carried} FROM (SELECT {named}, {carried} FROM {rows}))"


def _seconds_of(attempt: str) -> int:
    return int(datetime.fromisoformat(f"{attempt[:15]}Z").timestamp())
