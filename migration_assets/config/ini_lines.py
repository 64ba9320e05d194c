"""An INI file as keys and values that remember their lines. No error here echoes a secret."""

import difflib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from migration_assets.config.values import first_reason, normal_key
from migration_assets.config.yaml_file import MAX_FILE_BYTES
from migration_assets.model.errors import UsageError

T = TypeVar("T")

_SECRETS = ("clickhouse_password", "bytehouse_password", "s3_access_key", "s3_secret_key")
_SQL = ("where", "field_rules", "export_field_rules")
_SEMICOLON_LISTS = (
    *("database_table_name", "s3_database_path", "table_paths", "table_insert_models"),
    *("table_settings", "s3_table_format", "missing_columns"),
)
_PLACEHOLDER = re.compile(r"\{[A-Za-z_][\w -]*\}")
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'")
_HEADER = re.compile(r"\[[^\]=]*\]")
# The guide's samples lost the marks of many comments. Those are sentences, and no key is.
_SENTENCE = re.compile(
    r"[A-Z][a-z-][A-Za-z-]*,?(( [^\s=]+)+$|( [^\s=]+){2})|A \w+ \w|[\u4e00-\u9fff]"
)
_FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


@dataclass
class IniFile:
    """The values of an INI file, and the line of each."""

    path: Path
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def get(self, key: str, parse: Callable[[str], T], default: str | None = "") -> T:
        """Parses a value. An empty one counts as none. With no default, the key is required."""
        text = self.values.get(key) or default
        if text is None:
            raise self.error(key, f"{key} needs a value")
        try:
            return parse(text)
        except ValidationError as error:
            reason = first_reason(error)
        except ValueError as error:
            reason = str(error)
        raise self.error(key, f"{key}: {reason}")

    def text(self, key: str, default: str | None = "") -> str:
        """Returns a value as it is written."""
        return self.get(key, str, default)

    def flag(self, key: str, default: str = "0") -> bool:
        """Returns a value such as 0, 1, yes or no as a Boolean."""
        return self.get(key, one_of(_FLAGS), default)

    def number(self, key: str, default: int, lowest: int, highest: int) -> int:
        """Returns a whole number within the bounds."""

        def parse(text: str) -> int:
            if not re.fullmatch(r"[+-]?[0-9]{1,19}", text) or not lowest <= int(text) <= highest:
                raise ValueError(f"expected a whole number from {lowest} to {highest}")
            return int(text)

        return self.get(key, parse, str(default))

    def error(self, key: str, message: str) -> UsageError:
        """Returns an error that points to the key's line."""
        line = f", line {self.lines[key]}" if key in self.lines else ""
        return UsageError(f"{self.path}{line}: {message}")

    def refuse_unknown(self, keys: Collection[str], kind: str) -> None:
        """Raises for an unknown key, or a placeholder that was not filled in."""
        for key in self.values:
            if key not in keys:
                close = difflib.get_close_matches(key, keys, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(keys)}"
                raise self.error(key, f"unknown key {key} in an {kind} file. {hint}")
        for key, value in self.values.items():
            text = _QUOTED.sub(_unless_placeholder, value) if key in _SQL else value
            if found := (_PLACEHOLDER.fullmatch if key in _SECRETS else _PLACEHOLDER.search)(text):
                shown = "its {placeholder}" if key in _SECRETS else f"the placeholder {found[0]}"
                raise self.error(key, f"{key} still has {shown}. Fill it in")


def one_of(choices: dict[str, T]) -> Callable[[str], T]:
    """Returns a parser that maps a name, in any letter case, to its value."""

    def parse(text: str) -> T:
        if normal_key(text) not in choices:
            raise ValueError(f"expected one of {', '.join(filter(None, choices))}")
        return choices[normal_key(text)]

    return parse


def named(*names: str) -> Callable[[str], str]:
    """Returns a parser that accepts one of these names, in any letter case."""
    return one_of({name: name for name in names})


def items(text: str, separators: str = ",") -> list[str]:
    """Splits outside brackets and quotes. The guide ends a list with three dots."""
    pieces = re.findall(
        rf"(?:'(?:[^'\\]|\\.)*'|`[^`]*`|\([^()]*\)|\{{[^{{}}]*\}}|[^{separators}])+", text
    )
    return [piece.strip() for piece in pieces if piece.strip() not in ("", "...")]


def read_lines(path: Path, known: Collection[str]) -> IniFile:
    """Reads a file, forgiving the lost comment marks and continued lines of the guide."""
    file, last, indent = IniFile(path), "", 0
    for number, raw in enumerate(_text(path).split("\n"), 1):
        line, depth = raw.strip(), len(raw) - len(raw.lstrip())
        if not line or line.startswith(("#", ";")) or _HEADER.fullmatch(line):
            continue
        name, equals, value = line.partition("=")
        key = normal_key(name)
        is_open = last not in _SECRETS and file.values.get(last, "").endswith((",", ";"))
        if key not in known and depth > indent and (is_open or last == "where"):
            file.values[last] += f"\n{line}" if last == "where" else _bare(last, line)
        elif key not in known and _is_comment(line, known) and not _is_filter(file, last):
            continue
        elif not equals or not re.fullmatch(r"[\w -]{1,60}", key):
            raise UsageError(
                f"{path}, line {number}: expected key=value. Start a comment with #, and indent "
                "a line that continues the one above"
            )
        elif key in file.values:
            raise UsageError(f"{path}, line {number}: {key} is on line {file.lines[key]} too")
        else:
            file.values[key], file.lines[key] = _bare(key, value), number
            last, indent = key, depth
    return file


def _is_comment(line: str, known: Collection[str]) -> bool:
    first_word = re.split(r"\W", line.lower())[0]
    return bool(_SENTENCE.match(line)) and first_word not in known


def _is_filter(file: IniFile, key: str) -> bool:
    """Says whether a filter is open. Dropping the words after it could change the rows."""
    return key == "where" and bool(file.values[key])


def _unless_placeholder(quoted: re.Match[str]) -> str:
    return quoted[0] if _PLACEHOLDER.fullmatch(quoted[0][1:-1]) else "''"


def _bare(key: str, value: str) -> str:
    """Removes a trailing comment and surrounding quotes, except from SQL or a password."""
    if key in _SQL or key.endswith("_password"):
        return value.strip()
    marks = "#" if key in _SEMICOLON_LISTS else "#;"
    value = re.split(rf"\s[{marks}]", value)[0].strip()
    quoted = re.fullmatch(r'"([^"]*)"|\'([^\']*)\'', value)
    return quoted[1] or quoted[2] or "" if quoted else value


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over 4 MiB. Write db:* for a whole database")
    return text
