"""Names and values as MySQL text that stays data, under the `sql_mode` that our sessions set."""

import re
from collections.abc import Iterable

from pymysql.converters import escape_string

_ESCAPES = {"0": "\0", "n": "\n", "r": "\r", "t": "\t", "b": "\b", "Z": "\x1a"}


def identifier(*names: str) -> str:
    return ".".join("`" + name.replace("`", "``") + "`" for name in names)


def literal(value: str | bytes) -> str:
    """Bytes outrank a column's character set, so whatever they are joined to becomes bytes."""
    if isinstance(value, bytes):
        return f"_binary X'{value.hex()}' COLLATE `binary`"
    return f"'{escape_string(value)}'"


def unescaped(text: str, quote: str = "") -> str:
    """The value of a string literal's inside, as the server prints it. `quote` may be doubled."""
    pattern = rf"\\(.)|{quote}({quote})" if quote else r"\\(.)"
    return re.sub(pattern, lambda m: _ESCAPES.get(m[1], m[1] or quote), text, flags=re.DOTALL)


def literals(values: Iterable[str]) -> str:
    """The right-hand side of IN."""
    return f"({', '.join(map(literal, sorted(set(values)))) or 'NULL'})"
