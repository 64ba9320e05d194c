"""Which tables a statement defines, where its text leaves no doubt."""

import re
from dataclasses import dataclass

from migration_assets.model.table import TableName
from migration_assets.sources.mysql.statements import NAME, unquoted, without_lead

_TABLE = rb"(?:%b\s*\.\s*)?%b" % (NAME, NAME)
_EXISTS, _WAIT = rb"(?:IF\s+(?:NOT\s+)?EXISTS\s+)?", rb"(?:\s+(?:NOWAIT|WAIT\s+\d+))?"
_TRAIL = rb"(?:\s|;|/\*[^!M].*?\*/)*$"
_ALTER = rb"ALTER\s+(?:ONLINE\s+)?TABLE\s+" + _EXISTS
_ONE = rb"(?P<tables>%b)" % _TABLE
_LIST = rb"(?P<tables>%b(?:\s*,\s*%b)*)" % (_TABLE, _TABLE)
_PAIR = rb"%b%b\s+TO\s+%b" % (_TABLE, _WAIT, _TABLE)
_INDEX = (
    rb"(?:ADD\s+(?:UNIQUE\s+)?(?:INDEX|KEY)\s*%b?\s*\((?:[^()]|\(\d+\))*\)|DROP\s+(?:INDEX|KEY)\s+%b"
    rb"|COMMENT\s*=?\s*'(?:[^'\\]|'')*'|(?:ALGORITHM|LOCK)\s*=?\s*\w+)" % (NAME, NAME)
)
# The first that matches decides.
_FORMS = {
    "keep": [
        rb"(?:CREATE\s+(?:UNIQUE\s+)?|DROP\s+)INDEX\s+%b%b\s+ON\s+%b" % (_EXISTS, NAME, _ONE),
        rb"OPTIMIZE\s+TABLE\s+" + _LIST,
        rb"%b%b\s+%b(?:\s*,\s*%b)*%b" % (_ALTER, _ONE, _INDEX, _INDEX, _TRAIL),
    ],
    "truncate": [rb"TRUNCATE\s+(?:TABLE\s+)?" + _ONE + _WAIT + _TRAIL],
    "drop": [rb"DROP\s+TABLES?\s+" + _EXISTS + _LIST + _WAIT + _TRAIL],
    "rename": [
        rb"RENAME\s+TABLES?\s+%b(?P<tables>%b(?:\s*,\s*%b)*)%b" % (_EXISTS, _PAIR, _PAIR, _TRAIL),
        rb"%b(?P<tables>%b\s+RENAME\s+(?:TO\s+|AS\s+)?%b)%b" % (_ALTER, _TABLE, _TABLE, _TRAIL),
    ],
    "change": [
        rb"%b%b\s(?!\s*[./])(?!.*\b(?:TABLE|RENAME(?!\s+COLUMN))\b)" % (_ALTER, _ONE),
        rb"CREATE\s+(?:OR\s+REPLACE\s+)?TABLE\s+%b%b\s*(?:\(|LIKE\b)" % (_EXISTS, _ONE),
    ],
}
_PATTERNS = [
    (verb, re.compile(form, re.IGNORECASE | re.DOTALL))
    for verb, forms in _FORMS.items()
    for form in forms
]
_NAMES = re.compile(
    rb"(?:^|\s*,\s*|%b\s+(?:RENAME\s+(?:TO\s+|AS\s+)?|TO\s+))%b" % (_WAIT, _TABLE), re.IGNORECASE
)
_DROP_DATABASE = re.compile(
    rb"DROP\s+(?:DATABASE|SCHEMA)\s+" + _EXISTS + NAME + _TRAIL, re.IGNORECASE
)


@dataclass(frozen=True)
class Definition:
    # "keep" changes neither rows nor columns.
    verb: str
    # A rename's come in pairs.
    tables: tuple[TableName, ...]


def definition_in(statement: bytes, database: str) -> Definition | None:
    """None if in doubt. Only ASCII reads alike in every client's character set."""
    text = without_lead(statement)
    for verb, pattern in _PATTERNS:
        if (found := pattern.match(text)) and found["tables"].isascii():
            names = _NAMES.findall(found["tables"])
            return Definition(
                verb, tuple(TableName(unquoted(own) or database, unquoted(t)) for own, t in names)
            )
    return None


def dropped_database(statement: bytes) -> str | None:
    found = _DROP_DATABASE.match(without_lead(statement))
    return unquoted(found[1]) if found else None
