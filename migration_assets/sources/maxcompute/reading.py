"""The rows and columns that a plan takes from a table, and the way to download them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from migration_assets.model.errors import MigrationError
from migration_assets.model.plan import TablePlan
from migration_assets.sources.maxcompute import types
from migration_assets.sources.maxcompute.catalogue import Layout
from migration_assets.sources.maxcompute.choice import Chooser
from migration_assets.sources.maxcompute.client import Client
from migration_assets.sources.maxcompute.download import Download

_ESCAPES = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", ";": "\\;"}


def identifier(*names: str) -> str:
    return ".".join(f"`{name.replace('`', '``')}`" for name in names)


def literal(text: str) -> str:
    return f"'{text.translate(str.maketrans(_ESCAPES))}'"


@dataclass(frozen=True)
class Reading:
    client: Client
    plan: TablePlan
    layout: Layout
    chooser: Chooser

    @cached_property
    def columns(self) -> dict[str, Any]:
        """Those to download."""
        copied = {column.source_name for column in self.plan.columns}
        wanted = {name: kind for name, kind in self.layout.columns.items() if name in copied}
        if not wanted:
            raise MigrationError(f"Copy at least one column of {self.plan.name} that holds data.")
        return wanted

    def constants(self, values: Mapping[str, str] | None) -> dict[str, str]:
        """The columns that have one value throughout a partition."""
        constants = self.layout.entry.constants
        expanded = {name: self.chooser.expand(c.value, values) for name, c in constants.items()}
        return {**(values or {}), **expanded}

    def select(self, expressions: Iterable[str], values: Mapping[str, str] | None) -> str:
        conditions = [
            f"{identifier(level)} = "
            f"{int(value) if self.layout.is_number(level) else literal(value)}"
            for level, value in (values or {}).items()
        ]
        if self.plan.where:
            conditions.append(f"({self.chooser.expand(self.plan.where, values)}\n)")
        project, table = self.plan.name
        name = identifier(*filter(None, (project, self.client.settings.default_schema, table)))
        where = f" WHERE {' AND '.join(conditions)}" if conditions else ""
        return f"SELECT {', '.join(expressions)} FROM {name}{where}"

    def rows_sql(self, values: Mapping[str, str] | None) -> str:
        return self.select(map(identifier, self.columns), values)

    def open(self, values: Mapping[str, str]) -> Download:
        by_sql = self.layout.is_read_by_sql
        if by_sql:
            session = self.client.open_result(self.rows_sql(values))
        else:
            session = self.client.open_partition(self.plan.name, values)
        found = {column.name: column.type for column in session.schema.simple_columns}
        for name, kind in self.columns.items():
            if name not in found or not types.are_alike(found[name], kind):
                now = f"is now {found[name].name}" if name in found else "is gone"
                raise MigrationError(
                    f"The schema of {self.plan.name} changed during the run: column {name} was "
                    f"{kind.name} and {now}. Nothing was loaded; the next run plans anew."
                )
        return Download(self.client, str(self.plan.name), session, self.columns, is_result=by_sql)
