"""Table names as users type them: `db.table`, with * and ? as wildcards and `backticks`."""

import re
from dataclasses import dataclass
from functools import cache

from migration_assets.model.table import TableName

_DOTTED = re.compile(r"\s*(`(?:[^`]|``)+`|[^.`]+?)\s*\.\s*(`(?:[^`]|``)+`|[^`]+?)\s*", re.DOTALL)


@dataclass(frozen=True)
class NamePart:
    text: str
    is_wild: bool

    @property
    def regex(self) -> str:
        escaped = re.escape(self.text)
        return escaped.replace(r"\*", ".*").replace(r"\?", ".") if self.is_wild else escaped

    def matches(self, name: str) -> bool:
        if not self.is_wild:
            return name == self.text
        return re.fullmatch(self.regex, name, re.DOTALL) is not None


@dataclass(frozen=True)
class Pattern:
    database: NamePart
    table: NamePart

    @property
    def exact_name(self) -> TableName | None:
        if self.database.is_wild or self.table.is_wild:
            return None
        return TableName(self.database.text, self.table.text)

    def matches(self, name: TableName) -> bool:
        return self.database.matches(name.database) and self.table.matches(name.table)

    def applied_to(self, name: TableName) -> TableName:
        """As a `to`, where * stands for the source's name."""
        database, table = (
            part.text.replace("*", original) if part.is_wild else part.text
            for part, original in zip((self.database, self.table), name, strict=True)
        )
        return TableName(database, table)


def _part(text: str) -> NamePart:
    if text.startswith("`"):
        return NamePart(text[1:-1].replace("``", "`"), is_wild=False)
    return NamePart(text, is_wild="*" in text or "?" in text)


@cache
def parse_pattern(text: str) -> Pattern:
    match = _DOTTED.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not database.table (write {text}.* for a whole database)")
    return Pattern(_part(match[1]), _part(match[2]))


def exact_part(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name) else f"`{name.replace('`', '``')}`"


def exact_pattern(name: TableName) -> str:
    """The text that matches this table alone."""
    return ".".join(map(exact_part, name))
