"""Quotes names and values, so that they stay data in SQL text."""

import re
from collections.abc import Iterable

_ESCAPED = re.compile(r"""[\\'`\x00-\x1f]""")


def _quote(text: str, mark: str) -> str:
    def escape(match: re.Match[str]) -> str:
        character = match[0]
        if character in ("\\", mark):
            return "\\" + character
        return character if character in "'`" else f"\\x{ord(character):02X}"

    return mark + _ESCAPED.sub(escape, text) + mark


def identifier(*names: str) -> str:
    """Quotes a name, or a dotted path of names."""
    return ".".join(_quote(name, "`") for name in names)


def literal(value: str | float) -> str:
    """Writes a string, a number or a truth value as SQL."""
    if isinstance(value, bool):
        return str(int(value))
    return _quote(value, "'") if isinstance(value, str) else repr(value)


def literals(values: Iterable[str]) -> str:
    """Writes the right-hand side of IN, which matches nothing if there are no values."""
    return f"({', '.join(map(literal, values)) or 'NULL'})"
