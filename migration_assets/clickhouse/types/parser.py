"""Type strings as trees."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from migration_assets.model.errors import MigrationError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`|"(?:[^"\\]|\\.)*\""""
_TOKEN = re.compile(rf"{_QUOTED}|.", re.DOTALL)
_TYPE = re.compile(r"([A-Za-z]\w*)(?:\((.*)\))?", re.DOTALL)
_FIELD = re.compile(rf"((?:{_QUOTED}|[\w.$])+)\s+(\S.*)", re.DOTALL)

_WRAPPERS = {"Array": 1, "Nullable": 1, "LowCardinality": 1, "Map": 2}
_CONTAINERS = {*_WRAPPERS, "Tuple", "Nested", "Variant"}


@dataclass(frozen=True)
class DataType:
    """A type. Arguments that are not types (scales, zones, labels, functions) stay SQL text."""

    name: str
    arguments: "tuple[DataType | str, ...] | None" = None
    field: str | None = None
    """Its name inside a Tuple, Nested or JSON, quoted as it was written."""

    @property
    def children(self) -> "tuple[DataType, ...]":
        return tuple(each for each in self.arguments or () if isinstance(each, DataType))

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(each for each in self.arguments or () if isinstance(each, str))

    def __str__(self) -> str:
        if self.arguments is None:
            return self.name
        return f"{self.name}({', '.join(map(_argument_text, self.arguments))})"


def _argument_text(argument: DataType | str) -> str:
    if isinstance(argument, DataType) and argument.field:
        return f"{argument.field} {argument}"
    return str(argument)


@lru_cache(maxsize=4096)
def parse_type(text: str) -> DataType:
    """The tree of a type; `str()` gives the text back."""
    try:
        return _parse(text.strip())
    except ValueError as error:
        raise MigrationError(f"Cannot read the ClickHouse type {text!r}: {error}.") from None


def _parse(text: str) -> DataType:
    match = _TYPE.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a type")
    name, inside = match.groups()
    pieces = _split(inside or "")
    if name in _WRAPPERS and len(pieces) != _WRAPPERS[name]:
        raise ValueError(f"{name} takes {_WRAPPERS[name]} argument(s)")
    if inside is None:
        return DataType(name)
    if name in ("AggregateFunction", "SimpleAggregateFunction") and pieces:
        first_type = 2 if pieces[0].isdigit() else 1  # A state version may precede the function.
        return DataType(name, (*pieces[:first_type], *map(_parse, pieces[first_type:])))
    return DataType(name, tuple(_argument(name, *each) for each in enumerate(pieces)))


def _argument(parent: str, position: int, text: str) -> DataType | str:
    if parent == "JSON" and re.match(r"SKIP\s|\w+\s*=", text):
        return text
    if parent in ("Tuple", "Nested", "JSON") and (named := _FIELD.fullmatch(text)):
        return replace(_parse(named[2]), field=named[1])
    if parent in _CONTAINERS or (parent == "QBit" and position == 0):
        return _parse(text)
    return text


def _split(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    pieces, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("(", "[")) - (token[0] in (")", "]"))
        if token[0] in ("'", "`", '"'):
            raise ValueError("a quote is not closed")
        if depth < 0:
            break
        if token[0] == "," and depth == 0:
            pieces.append(text[start : token.start()].strip())
            start = token.end()
    if depth:
        raise ValueError("brackets do not match")
    return [*pieces, text[start:].strip()] if text.strip() else []
