"""What a statement in the binlog may have done to rows. In doubt, it changed them."""

import re
from enum import Enum, auto

from migration_assets.model.table import TableName

# Comments, and the openings of those that the server executes.
_LEAD = re.compile(rb"(?:\s+|/\*M?!\d*|/\*.*?\*/|(?:--\s|#)[^\n]*)*+", re.DOTALL)
_HARMLESS = re.compile(
    rb"(?:BEGIN|COMMIT|ROLLBACK)\s*$|(?:SAVEPOINT|ROLLBACK\s+TO|RELEASE|XA|GRANT|REVOKE|FLUSH|"
    rb"ANALYZE\s+(?:LOCAL\s+|NO_WRITE_TO_BINLOG\s+)?TABLE|SET\s+(?:PASSWORD|DEFAULT\s+ROLE)|"
    rb"(?:CREATE|ALTER|DROP|RENAME)\s+(?:USER|ROLE))\b|$",
    re.IGNORECASE,
)
_DEFINITION = re.compile(rb"(?:ALTER|CREATE|DROP|OPTIMIZE|RENAME|REPAIR|TRUNCATE)\b", re.IGNORECASE)
_RUNS_A_QUERY = re.compile(
    rb"CREATE\s+(?:OR\s+REPLACE\s+)?(?:TEMPORARY\s+)?TABLE\b.*\bSELECT\b", re.IGNORECASE | re.DOTALL
)
_ON_DATABASE = re.compile(rb"(?:DROP|CREATE\s+OR\s+REPLACE)\s+(?:DATABASE|SCHEMA)\b", re.IGNORECASE)
NAME = rb"(`(?:[^`]|``)+`|[\w$\x80-\xff]+)"
_RENAME = re.compile(
    rb"\b(?:CHANGE|RENAME(?=\s+COLUMN))\s+(?:COLUMN\s+)?(?:IF\s+EXISTS\s+)?%b\s+(?:TO\s+)?%b"
    % (NAME, NAME),
    re.IGNORECASE,
)
_XA = re.compile(rb"XA (END|COMMIT|ROLLBACK) (X'\w*',X'\w*',\d+)")


class Reach(Enum):
    NOTHING = auto()
    NAMED_TABLES = auto()
    NAMED_DATABASES = auto()
    # A statement that changes rows may reach any table through a trigger, view or function.
    EVERYTHING = auto()


def without_lead(statement: bytes) -> bytes:
    lead = _LEAD.match(statement)
    return statement[lead.end() if lead else 0 :]


def reach_of(statement: bytes) -> Reach:
    text = without_lead(statement)
    if _HARMLESS.match(text):
        return Reach.NOTHING
    if _ON_DATABASE.match(text):
        return Reach.NAMED_DATABASES
    is_definition = _DEFINITION.match(text) and not _RUNS_A_QUERY.match(text)
    return Reach.NAMED_TABLES if is_definition else Reach.EVERYTHING


def may_touch(statement: bytes, reach: Reach, table: TableName) -> bool:
    if reach in (Reach.NOTHING, Reach.EVERYTHING):
        return reach is Reach.EVERYTHING
    name = table.table if reach is Reach.NAMED_TABLES else table.database
    # Quoting or the client's character set may respell other characters, so look for the rest.
    return all(
        re.search(rb"(?<![A-Za-z_])" + word + rb"(?![A-Za-z_])", statement, re.IGNORECASE)
        if name.isascii()
        else word.lower() in statement.lower()
        for word in re.findall(rb"[A-Za-z0-9_]+", name.encode())
    )


def renamed_columns(statement: bytes) -> list[tuple[str, str]]:
    """Old and new names. A false one does no harm: it applies only to a column that has gone."""
    return [(unquoted(old), unquoted(new)) for old, new in _RENAME.findall(statement) if old != new]


def unquoted(name: bytes) -> str:
    text = name.decode(errors="replace")
    return text[1:-1].replace("``", "`") if text.startswith("`") else text


def xa_step(statement: bytes) -> tuple[str, str] | None:
    """The verb and the transaction's id, which the server spells in hex."""
    found = _XA.match(statement)
    return (found[1].decode(), found[2].decode().lower()) if found else None
