"""Foreign keys through which a change to another table alters rows without a trace in the log."""

import re
from dataclasses import dataclass

from migration_assets.model.table import TableName
from migration_assets.sources.mysql.connection import Server
from migration_assets.sources.mysql.schema import MySqlTable, read_tables

_NAME = r"`(?:[^`]|``)+`"
_NAMES = rf"{_NAME}(?:, ?{_NAME})*"
_FOREIGN_KEY = re.compile(
    rf"^  CONSTRAINT {_NAME} FOREIGN KEY \({_NAMES}\) REFERENCES (?P<parent>{_NAME}(?:\.{_NAME})?)"
    rf" \((?P<columns>{_NAMES})\)(?P<rules>.*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Cascade:
    parent: TableName
    on_delete: bool
    # The positions of the parent's columns whose change cascades.
    on_update: tuple[int, ...]
    # False if our user cannot see the parent, nor so what cascades into that.
    is_known: bool = True


class Cascades:
    """Reads SHOW CREATE TABLE: MariaDB's information_schema hides the rules from a mere reader."""

    def __init__(self, server: Server, tables: dict[TableName, MySqlTable]) -> None:
        self._server, self._tables = server, dict(tables)
        self._direct: dict[TableName, list[Cascade]] = {}

    def into(self, name: TableName) -> tuple[Cascade, ...]:
        """From its parents, and from theirs."""
        found: list[Cascade] = []
        waiting, seen = [name], {name}
        while waiting:
            for cascade in self._from_parents(waiting.pop()):
                found.append(cascade)
                if cascade.is_known and cascade.parent not in seen:
                    seen.add(cascade.parent)
                    waiting.append(cascade.parent)
        return tuple(found)

    def _from_parents(self, name: TableName) -> list[Cascade]:
        if name not in self._direct:
            with self._server.session() as session:
                definition = session.table_definition(name)
            if isinstance(definition, bytes):  # as it is with a binary default value
                definition = definition.decode(errors="replace")
            keys = _FOREIGN_KEY.finditer(definition)
            self._direct[name] = [found for key in keys if (found := self._cascade(name, key))]
        return self._direct[name]

    def _cascade(self, child: TableName, key: re.Match[str]) -> Cascade | None:
        actions = re.findall(r"ON (DELETE|UPDATE) (?:CASCADE|SET)", key["rules"])
        if not actions:
            return None
        name = TableName(*[child.database, *_unquoted(key["parent"])][-2:])
        if name not in self._tables:
            self._tables |= read_tables(self._server, [name])
        parent = self._tables.get(name)
        columns = [parent and parent.column(column) for column in _unquoted(key["columns"])]
        positions = tuple(column.position for column in columns if column and "UPDATE" in actions)
        return Cascade(name, "DELETE" in actions, positions, is_known=all(columns))


def _unquoted(names: str) -> list[str]:
    return [name[1:-1].replace("``", "`") for name in re.findall(_NAME, names)]
