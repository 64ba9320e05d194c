"""What a source holds that the configuration asks for."""

from dataclasses import dataclass, field

from migration_assets.model.table import Table, TableName


@dataclass(frozen=True)
class SchemaObject:
    """A view, a dictionary, or another definition with no rows to copy."""

    name: TableName
    kind: str
    statement: str
    # How creating it would touch production; empty if it would not.
    hazard: str = ""


@dataclass
class Catalogue:
    tables: dict[TableName, Table] = field(default_factory=dict)
    objects: dict[TableName, SchemaObject] = field(default_factory=dict)
    # Left out on purpose, with the reason.
    skipped: dict[TableName, str] = field(default_factory=dict)
    # Should move but cannot, with the reason.
    problems: dict[TableName, str] = field(default_factory=dict)

    @property
    def names(self) -> list[TableName]:
        return [*self.tables, *self.objects, *self.skipped, *self.problems]
