"""Names and values as MySQL text that stays data, under the `sql_mode` that our sessions set."""

from collections.abc import Iterable

from pymysql.converters import escape_string


def identifier(*names: str) -> str:
    return ".".join("`" + name.replace("`", "``") + "`" for name in names)


def literal(value: str | bytes) -> str:
    """Bytes outrank a column's character set, so whatever they are joined to becomes bytes."""
    if isinstance(value, bytes):
        return f"_binary X'{value.hex()}' COLLATE `binary`"
    return f"'{escape_string(value)}'"


def literals(values: Iterable[str]) -> str:
    """The right-hand side of IN."""
    return f"({', '.join(map(literal, sorted(set(values)))) or 'NULL'})"
