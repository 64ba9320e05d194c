"""Just enough reading of SQL to take apart what a server prints and what a user types."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from migration_assets.clickhouse.quoting import identifier

_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*|\#[ !][^\n]*|//[^\n]*|/\*.*?\*/)
      | (?P<string>'(?:[^'\\]|\\.|'')*')
      | (?P<quoted>`(?:[^`\\]|\\.|``)*`|"(?:[^"\\]|\\.|"")*")
      | (?P<number>\d[\w.]*)
      | (?P<word>[^\W\d]\w*)
      | (?P<symbol>\S)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "0": "\0", "b": "\b", "f": "\f", "a": "\a", "v": "\v"}
_ENDS_A_VALUE = (")", "]")


@dataclass(frozen=True)
class Token:
    kind: str
    text: str
    start: int
    end: int
    depth: int  # a bracket counts as outside itself

    @property
    def name(self) -> str | None:
        if self.kind == "quoted":
            return unquote(self.text)
        return self.text if self.kind == "word" else None


def unquote(text: str) -> str:
    """The value of a quoted name or string; bare text as it is."""
    mark = text[:1]
    if not mark or mark not in "'`\"":
        return text

    def unescape(match: re.Match[str]) -> str:
        if match[1]:
            return chr(int(match[1], 16))
        return _ESCAPES.get(match[2], match[2]) if match[2] else mark

    return re.sub(
        rf"\\x([0-7][0-9A-Fa-f])|\\(.)|{mark}{mark}", unescape, text[1:-1], flags=re.DOTALL
    )


def tokens(sql: str) -> list[Token]:
    found, depth = [], 0
    for match in _TOKEN.finditer(sql):
        kind, text = match.lastgroup or "", match[0]
        if kind != "comment":
            depth -= text in (")", "]")
            found.append(Token(kind, text, match.start(), match.end(), depth))
            depth += text in ("(", "[")
    return found


def is_self_contained(sql: str) -> bool:
    """Whether the text stays inside the brackets that we put around it."""
    parts = tokens(f"({sql}\n)")
    stray = any(token.text in (";", "'", "`", '"') for token in parts)
    stray |= any(token.text == "/" and f"({sql}"[token.end :].startswith("*") for token in parts)
    inside = all(token.depth > 0 for token in parts[1:-1])
    return inside and not stray and parts[-1].text == ")" and parts[-1].depth == 0


def split_list(sql: str) -> list[str]:
    commas = [token.start for token in tokens(sql) if token.text == "," and token.depth == 0]
    bounds = zip([-1, *commas], [*commas, len(sql)], strict=True)
    return [item for start, end in bounds if (item := sql[start + 1 : end].strip())]


def first_brackets(sql: str) -> tuple[str, str, str]:
    """The text before, inside and after the first pair of round brackets."""
    marks = [token for token in tokens(sql) if token.depth == 0 and token.text in ("(", ")")]
    if len(marks) < 2:
        return sql.strip(), "", ""
    left, right = marks[:2]
    return sql[: left.start].strip(), sql[left.end : right.start], sql[right.end :].strip()


def key_items(key: str) -> list[str]:
    """The expressions of a sorting or partition key."""
    before, inside, after = first_brackets(key)
    return split_list(inside if before in ("", "tuple") and not after else key)


def split_clauses(sql: str, keywords: Collection[str]) -> dict[str, str]:
    """Each clause's text by its keyword; the text before the first is under ""."""
    top = [token for token in tokens(sql) if token.depth == 0]
    clauses: dict[str, str] = {}
    keyword, start = "", 0
    for index, token in enumerate(top):
        # A column may be named like a keyword, but then no finished value precedes it.
        previous = top[index - 1]
        if token.start < start or not index or previous.end <= start:
            continue
        if previous.kind == "symbol" and previous.text not in _ENDS_A_VALUE:
            continue
        for candidate in keywords:
            words = candidate.split()
            span = top[index : index + len(words)]
            if [word.text for word in span] == words and candidate not in (*clauses, keyword):
                clauses[keyword] = sql[start : token.start].strip()
                keyword, start = candidate, span[-1].end
                break
    clauses[keyword] = sql[start:].strip()
    return clauses


def _references(sql: str, columns: Collection[str]) -> Iterator[tuple[str, int, int]]:
    parts = tokens(sql)
    texts = [token.text for token in parts]
    for index, token in enumerate(parts):
        is_member = index > 0 and texts[index - 1] == "."
        if token.name is None or is_member or texts[index + 1 : index + 2] == ["("]:
            continue
        nested = (
            parts[index + 2]
            if texts[index + 1 : index + 2] == ["."] and texts[index + 2 :]
            else None
        )
        if nested and f"{token.name}.{nested.name}" in columns:
            yield f"{token.name}.{nested.name}", token.start, nested.end
        elif token.name in columns:
            yield token.name, token.start, token.end


def columns_in(sql: str, columns: Collection[str]) -> set[str]:
    return {name for name, _, _ in _references(sql, columns)}


def substitute(sql: str, expressions: Mapping[str, str]) -> str:
    """With each named column replaced by the given SQL."""
    for name, start, end in reversed(list(_references(sql, expressions))):
        sql = sql[:start] + expressions[name] + sql[end:]
    return sql


def rename_columns(sql: str, names: Mapping[str, str]) -> str:
    return substitute(sql, {old: identifier(new) for old, new in names.items() if old != new})


def same_expressions(left: str, right: str) -> bool:
    """Whether two keys or lists differ only in spacing, quoting and outer brackets."""

    def spelling(sql: str) -> list[list[str]]:
        return [[token.name or token.text for token in tokens(item)] for item in key_items(sql)]

    return spelling(left) == spelling(right)
