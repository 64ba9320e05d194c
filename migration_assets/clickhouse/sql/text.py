"""Splits ClickHouse SQL into tokens, lists and clauses, and finds the columns that it uses.

Every edit splices the original text, because versions are hashes of what a server printed. That
rules out a parser that prints its tree anew, and the server's own parser gives no positions.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from migration_assets.clickhouse.sql.quoting import identifier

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


class Token(NamedTuple):
    """A word, a quoted name, a string, a number or a symbol, with its place in the text."""

    kind: str
    text: str
    start: int
    end: int
    depth: int  # a bracket counts as outside itself

    @property
    def name(self) -> str | None:
        """Returns the name that the token spells, or None if it is no word or quoted name."""
        if self.kind == "quoted":
            return unquote(self.text)
        return self.text if self.kind == "word" else None


def unquote(text: str) -> str:
    """Returns the value of a quoted name or string, and bare text as it is."""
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
    """Splits SQL into tokens, leaving out comments."""
    found, depth = [], 0
    for match in _TOKEN.finditer(sql):
        kind, text = match.lastgroup or "", match[0]
        if kind != "comment":
            depth -= text in (")", "]")
            found.append(Token(kind, text, match.start(), match.end(), depth))
            depth += text in ("(", "[")
    return found


def is_self_contained(sql: str) -> bool:
    """Returns whether the text stays inside the brackets that we put around it."""
    parts = tokens(f"({sql}\n)")
    stray = any(token.text in (";", "'", "`", '"') for token in parts)
    stray |= any(token.text == "/" and f"({sql}"[token.end :].startswith("*") for token in parts)
    inside = all(token.depth > 0 for token in parts[1:-1])
    return inside and not stray and parts[-1].text == ")" and parts[-1].depth == 0


def split_list(sql: str) -> list[str]:
    """Splits at the commas that are outside quotes and brackets."""
    commas = [token.start for token in tokens(sql) if token.text == "," and token.depth == 0]
    bounds = pairwise([-1, *commas, len(sql)])
    return [item for start, end in bounds if (item := sql[start + 1 : end].strip())]


def first_brackets(sql: str) -> tuple[str, str, str]:
    """Returns the text before, inside and after the first pair of round brackets."""
    marks = [token for token in tokens(sql) if token.depth == 0 and token.text in ("(", ")")]
    if len(marks) < 2:
        return sql.strip(), "", ""
    left, right = marks[:2]
    return sql[: left.start].strip(), sql[left.end : right.start], sql[right.end :].strip()


def key_items(key: str) -> list[str]:
    """Splits a sorting or partition key into its expressions."""
    before, inside, after = first_brackets(key)
    return split_list(inside if before in ("", "tuple") and not after else key)


def split_clauses(sql: str, keywords: Collection[str]) -> dict[str, str]:
    """Returns each clause's text by its keyword. The text before the first has an empty one."""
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


def same_expressions(left: str, right: str) -> bool:
    """Returns whether two keys or lists differ only in spacing, quoting and outer brackets."""
    return list(map(spelling, key_items(left))) == list(map(spelling, key_items(right)))


def spelling(sql: str) -> list[str]:
    """Lists the tokens with their quoting removed, to compare two servers' texts."""
    return [
        f"'{unquote(token.text)}" if token.kind == "string" else token.name or token.text
        for token in tokens(sql)
    ]


class TokenReader:
    """A text's tokens by position. A position outside the text reads as empty."""

    def __init__(self, sql: str) -> None:
        self._sql, self._tokens = sql, tokens(sql)

    def _text(self, at: int) -> str:
        return self._tokens[at].text if 0 <= at < len(self._tokens) else ""

    def _name(self, at: int) -> str | None:
        return self._tokens[at].name if self._text(at) else None

    def _word(self, at: int) -> str:
        """Returns the token in upper case if it could be a keyword."""
        is_bare = self._text(at) and self._tokens[at].kind == "word"
        return self._text(at).upper() if is_bare and self._text(at - 1) != "." else ""

    def _inside(self, bracket: int) -> range:
        depth, later = self._tokens[bracket].depth, range(bracket + 1, len(self._tokens))
        end = next((at for at in later if self._tokens[at].depth <= depth), later.stop)
        return range(later.start, end)

    def _arguments(self, call: int) -> list[range]:
        inside, depth = self._inside(call + 1), self._tokens[call].depth + 1
        commas = [at for at in inside if self._text(at) == "," and self._tokens[at].depth == depth]
        bounds = pairwise([inside.start - 1, *commas, inside.stop])
        return [range(left + 1, right) for left, right in bounds if right > left + 1]


def splice(sql: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """Replaces each range of characters, given as its start and end, with a new text."""
    for start, end, text in sorted(edits, reverse=True):
        sql = sql[:start] + text + sql[end:]
    return sql


def columns_in(sql: str, columns: Collection[str]) -> set[str]:
    """Returns those of the columns that an expression, a key, a TTL or an index reads."""
    return {column for column, _ in _column_uses(sql, columns)}


def substitute(sql: str, expressions: Mapping[str, str]) -> str:
    """Replaces each use of the named columns with the given SQL, and changes nothing else."""
    edits, clashing = [], set[str]()
    for column, use in _column_uses(sql, expressions):
        edits.append((use.start, use.end, expressions[column]))
        if use.parameters:
            clashing |= columns_in(expressions[column], use.parameters)
    # A lambda's parameter must not capture a column of the new SQL.
    for name in clashing:
        unused = f"_{name}"
        while any(unused in text for text in (sql, *expressions.values())):
            unused += "_"
        uses = (paths[0] for paths in _identifiers(sql))
        bound = [use for use in uses if use.name == name and name in use.parameters]
        edits += [(use.start, use.end, identifier(unused)) for use in bound]
    return splice(sql, edits)


def rename_columns(sql: str, names: Mapping[str, str]) -> str:
    """Gives columns their new names. An index that is named like its column keeps that name."""
    return substitute(sql, {old: identifier(new) for old, new in names.items() if old != new})


class _Use(NamedTuple):
    name: str
    start: int
    end: int
    # Those of the lambdas around it.
    parameters: frozenset[str]


def _column_uses(sql: str, columns: Collection[str]) -> Iterator[tuple[str, _Use]]:
    for paths in _identifiers(sql) if columns else ():
        # `a.b` is a column of that name if there is one, and otherwise a field of `a`.
        use = next((path for path in reversed(paths) if path.name in columns), None)
        if use and paths[0].name not in use.parameters:
            yield use.name, use


@lru_cache(maxsize=1024)
def _identifiers(sql: str) -> tuple[list[_Use], ...]:
    """Lists each identifier that stands for a value. `a.b` is listed as both `a` and `a.b`."""
    return tuple(_IdentifierFinder(sql).find())


_OPERATOR_WORDS = re.compile(
    r"AND|OR|IN|I?LIKE|REGEXP|BETWEEN|DIV|MOD|WHEN|THEN|ELSE|FROM|FOR|PLACING|ZONE|BY|WHERE|SET"
)
_NEVER_A_VALUE = re.compile(r"AND|OR|IN|I?LIKE|BETWEEN|IS|AS|WHEN|THEN|ELSE")
_CONSTANTS = ("NULL", "TRUE", "FALSE", "INF", "INFINITY", "NAN")
_UNIT = re.compile(
    r"(SQL_TSI_)?((NANO|MICRO|MILLI)?SECOND|MINUTE|HOUR|DAY|WEEK|MONTH|QUARTER|YEAR)S?"
    r"|NS|MCS|MS|SS?|MI|N|HH?|DD?|WK|WW|MM?|QQ?|YY|YYYY"
)
_TAKES_A_UNIT = re.compile(r"(DATE|TIMESTAMP)_?(ADD|SUB|DIFF)")
_TAKES_A_TABLE = re.compile(r"DICT(GET\w*|HAS|ISIN)|JOINGET(ORNULL)?")
_ELEMENTS = ("INDEX", "PROJECTION", "CONSTRAINT", "PRIMARY", "UNIQUE")
_DEFAULT_KINDS = ("DEFAULT", "MATERIALIZED", "ALIAS", "EPHEMERAL")
_HEREDOC = re.compile(r"\$(\w*)\$.*?\$\1\$", re.DOTALL)


class _IdentifierFinder(TokenReader):
    """Tells identifiers from keywords by their position, since ClickHouse reserves no word.

    Values and operators alternate. A word that follows a value is a keyword, a unit, an alias or
    a type. A word in a value's place is an identifier, unless it calls or introduces something.
    """

    def find(self) -> Iterator[list[_Use]]:
        """Yields the identifiers in the order of the text."""
        at, follows_value = self._expression_start(), False
        lambdas = [found for i in range(len(self._tokens)) if (found := self._lambda(i))]
        while at < len(self._tokens):
            if not self._name(at):
                at, follows_value = self._pass_symbol(at, follows_value)
            elif follows_value:
                at, follows_value = self._pass_keyword(at)
            elif self._introduces_value(at):
                at += 1
            elif self._word(at) in _CONSTANTS or self._is_option(at):
                at, follows_value = at + 1, True
            else:
                bound = frozenset(name for scope, names in lambdas if at in scope for name in names)
                paths = list(self._paths(at, bound))
                yield paths
                at, follows_value = at + 2 * len(paths) - 1, True

    def _expression_start(self) -> int:
        """Passes what a definition puts first: `INDEX name`, `CHECK`, or a type and `ALIAS`."""
        at = 0
        is_named = self._text(2) not in ("TYPE", ",") or self._text(2) == self._text(3)
        if self._text(0) in _ELEMENTS and self._name(1) and is_named:
            at = 0 if _NEVER_A_VALUE.fullmatch(self._text(1)) else 2
        elif self._name(0) and self._text(self._after_call(0)) in _DEFAULT_KINDS:
            at = self._after_call(0)
        is_keyword = self._text(at) in (*_DEFAULT_KINDS, "CHECK", "ASSUME", "INDEX")
        return at + 1 if is_keyword and self._starts_value(at + 1) else at

    def _pass_symbol(self, at: int, follows_value: bool) -> tuple[int, bool]:
        """Returns where to go on after a symbol or a literal, and whether a value ends there."""
        token, pair = self._tokens[at], self._text(at) + self._text(at + 1)
        if heredoc := _HEREDOC.match(self._sql, token.start):
            return sum(other.start < heredoc.end() for other in self._tokens), True
        if pair in ("::", ".:", ".^"):
            return self._after_call(at + 2), True
        if token.text in (".", "$", "{") and self._name(at + 1):
            return at + 2, True  # a field or a placeholder
        if token.text == "(" and self._reads_another_table(at):
            return self._inside(at).stop, True
        is_asterisk = token.text == "*" and not follows_value
        return at + 1, token.kind != "symbol" or token.text in ")]}" or is_asterisk

    def _pass_keyword(self, at: int) -> tuple[int, bool]:
        """Returns where to go on after a word that follows a value, and whether one ends there."""
        word = self._word(at)
        if word in ("AS", "TYPE") and self._name(at + 1):
            end = self._after_call(at + 1)
            # Of all the arguments of types, only this one of a text index reads a column.
            return next((i for i in range(at + 2, end) if self._is_preprocessor(i)), end), True
        if word in ("CODEC", "SETTINGS"):
            return self._after_call(at), True
        is_operator = _OPERATOR_WORDS.fullmatch(word) or self._word(at - 1) == "SIMILAR"
        return at + 1, not is_operator

    def _is_preprocessor(self, at: int) -> bool:
        return self._word(at) == "PREPROCESSOR" and self._text(at + 1) == "="

    def _introduces_value(self, at: int) -> bool:
        """Returns whether a name is that of a function, or a keyword such as NOT or INTERVAL."""
        word, following = self._word(at), self._text(at + 1)
        if following == "(" or (word in ("NOT", "SELECT") and following not in ("", ",", ")")):
            return True
        if word and (following.startswith("'") or self._word(at + 1) == "BY"):
            return True  # as in DATE '2024-01-31', or ORDER BY
        if word == "INTERVAL":
            return self._has_unit(at)
        if word == "CASE":
            return self._word(at + 1) == "WHEN" or self._starts_value(at + 1)
        if word == "WHEN":
            return self._word(at - 1) == "CASE"
        if word in ("BOTH", "LEADING", "TRAILING"):
            return self._function_before(at) == "TRIM"
        return word in ("DISTINCT", "ALL", "WITH", "WHERE") and self._starts_value(at + 1)

    def _is_option(self, at: int) -> bool:
        """Returns whether a name is a first argument that gives a unit or a dictionary."""
        function = self._function_before(at)
        if function == "EXTRACT":
            return self._word(at + 1) == "FROM"
        if _TAKES_A_UNIT.fullmatch(function):
            return self._text(at + 1) == "," and bool(_UNIT.fullmatch(self._word(at)))
        return bool(_TAKES_A_TABLE.fullmatch(function))

    def _has_unit(self, interval: int) -> bool:
        depth = self._tokens[interval].depth
        for at in range(interval + 2, len(self._tokens)):
            token, before = self._tokens[at], self._tokens[at - 1]
            if token.depth > depth:
                continue
            if token.depth < depth or token.text == "," or self._word(at) == "INTERVAL":
                break
            ends_value = before.kind != "symbol" or before.text in _ENDS_A_VALUE
            if ends_value and _UNIT.fullmatch(self._word(at)):
                word = self._word(at - 1)
                return word != "NOT" and not _OPERATOR_WORDS.fullmatch(word)
        return False

    def _starts_value(self, at: int) -> bool:
        if self._text(at) == "-":
            # Servers print a sign with no space after it.
            return not self._sql[self._tokens[at].end :].startswith(" ")
        if not self._text(at) or self._tokens[at].kind == "symbol":
            return self._text(at) in ("(", "[")
        if self._text(at) in ("ASC", "DESC", "END"):
            return self._text(at - 1).isupper()  # `CHECK END > 0`, but not `all DESC`
        return not _NEVER_A_VALUE.fullmatch(self._text(at))

    def _reads_another_table(self, bracket: int) -> bool:
        """Returns whether it opens a subquery with FROM. A projection's query has none."""
        depth = self._tokens[bracket].depth + 1
        return self._word(bracket + 1) in ("SELECT", "WITH") and any(
            self._word(at) == "FROM" and self._word(at - 1) != "DISTINCT"
            for at in self._inside(bracket)
            if self._tokens[at].depth == depth
        )

    def _lambda(self, at: int) -> tuple[range, set[str]] | None:
        """Returns the extent and the parameters of the lambda whose arrow or name is there."""
        if self._text(at) == "lambda" and self._text(at + 1) == "(" and self._arguments(at):
            scope, head = self._inside(at + 1), self._arguments(at)[0][2:]
        elif self._text(at) + self._text(at + 1) == "->":
            depth, count = self._tokens[at].depth, len(self._tokens)
            # Parameters need no brackets, so they reach back to the start of the arguments.
            start = next((i + 1 for i in range(at, -1, -1) if self._tokens[i].depth < depth), 0)
            ends = (
                i
                for i, token in enumerate(self._tokens[at:], at)
                if token.depth < depth or (token.depth == depth and token.text == ",")
            )
            scope, head = range(start, next(ends, count)), range(start, at)
        else:
            return None
        return scope, {name for i in head if (name := self._name(i))}

    def _paths(self, at: int, parameters: frozenset[str]) -> Iterator[_Use]:
        names, start = [], self._tokens[at].start
        while name := self._name(at):
            names.append(name)
            yield _Use(".".join(names), start, self._tokens[at].end, parameters)
            if self._text(at + 1) != ".":
                return
            at += 2

    def _function_before(self, at: int) -> str:
        return self._word(at - 2) if self._text(at - 1) == "(" else ""

    def _after_call(self, at: int) -> int:
        """Returns the position after a name and any arguments that it has."""
        return self._inside(at + 1).stop + 1 if self._text(at + 1) == "(" else at + 1
