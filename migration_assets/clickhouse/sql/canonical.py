"""Compares SQL expressions whatever their spelling: a user's, or any server version's."""

import re
from collections.abc import Sequence
from functools import lru_cache

from migration_assets.clickhouse.sql.quoting import identifier
from migration_assets.clickhouse.sql.text import Token, tokens

# Operators and the functions that they stand for, from the loosest binding to the tightest.
_PRECEDENCE = (
    {",": ","},
    {word: word for word in ("WHERE", "GROUP", "ORDER", "SET", "TYPE", "GRANULARITY", "AS")},
    {"->": "lambda"},
    {"?": "?", ":": ":"},
    {"OR": "or"},
    {"AND": "and"},
    {"NOT": "not"},
    {"IS": "IS"},
    {"=": "equals", "==": "equals", "!=": "notequals", "<>": "notequals", "<": "less"}
    | {">": "greater", "<=": "lessorequals", ">=": "greaterorequals"}
    | {word: word.lower() for word in ("IN", "LIKE", "ILIKE")}
    | {f"NOT {word}": f"not{word.lower()}" for word in ("IN", "LIKE", "ILIKE")},
    {"||": "concat"},
    {"+": "plus", "-": "minus"},
    {"*": "multiply", "/": "divide", "%": "modulo"},
)
_OPERATORS = {spelling for level in _PRECEDENCE for spelling in level}
_PREFIXES = ("NOT", "SELECT", "CHECK", "ASSUME", "BY")
_INTERVAL = re.compile(r"INTERVAL '?(\d+)'? ([A-Z]+?)S?'?")


def same_sql(left: str, right: str) -> bool:
    """Returns whether two expressions or lists parse alike. Unknown syntax must match as text."""
    return left == right or canonical(left) == canonical(right)


@lru_cache(maxsize=4096)
def canonical(sql: str) -> str:
    """Rewrites operators as function calls and drops spare brackets. The result is not SQL."""
    return _expression(tokens(sql))


def _expression(parts: Sequence[Token]) -> str:
    if not parts:
        return ""
    operators = list(_operators(parts))
    for level in _PRECEDENCE:
        if "NOT" in level and _is_prefix(parts, ("NOT",)):
            return f"not({_expression(parts[1:])})"
        if "->" in level and _is_prefix(parts, _PREFIXES[1:]):
            return f"{parts[0].text.upper()} {_expression(parts[1:])}"
        if found := [operator for operator in operators if operator[0] in level]:
            spelling, start, end = found[-1]
            left, right = _expression(parts[:start]), _expression(parts[end:])
            return f"{left},{right}" if spelling == "," else f"{level[spelling]}({left},{right})"
    return _operand(parts)


def _is_prefix(parts: Sequence[Token], words: Sequence[str]) -> bool:
    return len(parts) > 1 and parts[0].text.upper() in words


def _operators(parts: Sequence[Token]) -> list[tuple[str, int, int]]:
    """Lists each binary operator outside brackets, with the range of its tokens."""
    found, index, follows_value = [], 0, False
    while index < len(parts):
        token, pair = parts[index], [part.text.upper() for part in parts[index : index + 2]]
        spellings = [("".join(pair), 2), (" ".join(pair), 2)] * (len(pair) == 2) + [(pair[0], 1)]
        spelling, width = next((s for s in spellings if s[0] in _OPERATORS), ("", 1))
        if token.depth == parts[0].depth:
            if spelling and follows_value:
                found.append((spelling, index, index + width))
                index, follows_value = index + width - 1, False
            elif token.kind == "symbol":
                follows_value = token.text in (")", "]")
            else:
                follows_value = pair[0] not in _PREFIXES
        index += 1
    return found


def _operand(parts: Sequence[Token]) -> str:
    if interval := _INTERVAL.fullmatch(" ".join(part.text for part in parts).upper()):
        return f"tointerval{interval[2].lower()}({interval[1]})"
    outer = [index for index, part in enumerate(parts) if part.depth == parts[0].depth]
    if len(outer) == 2 and parts[0].text == "(":
        inside = parts[1:-1]
        if not any(spelling == "," for spelling, _, _ in _operators(inside)):
            return _expression(inside)
    text = ""
    for index, following in zip(outer, [*outer[1:], len(parts)], strict=True):
        token = parts[index]
        if token.text in ("(", "["):
            text += token.text + _expression(parts[index + 1 : following])
        elif token.name is None:
            text += token.text if token.kind == "symbol" else f" {token.text}"
        elif [part.text for part in parts[following : following + 1]] == ["("]:
            text += f" {token.name.lower()}"
        else:
            text += identifier(token.name)
    return text.strip()
