"""Tells whether a `where` in MaxCompute SQL always chooses the same rows of unchanged data."""

import re
from collections.abc import Collection

_KEYWORDS = """
    and or not in is null true false like rlike regexp between case when then else end as div
    distinct from tinyint smallint int bigint float double decimal boolean string varchar char
    binary date datetime timestamp timestamp_ntz
"""
# Built-in functions whose result depends on their arguments alone.
_FUNCTIONS = """
    abs array array_contains ascii cast ceil char_length coalesce concat concat_ws crc32 date_add
    date_format date_sub dateadd datediff datepart datetrunc day decode floor from_unixtime
    get_json_object greatest hash hour if instr isdate isnotnull isnull keyvalue last_day lastday
    least length lengthb locate lower lpad ltrim map_keys map_values md5 minute month nullif nvl
    pmod pow quarter regexp_count regexp_extract regexp_instr regexp_replace regexp_substr replace
    reverse round rpad rtrim second sha1 sha2 sign size split split_part sqrt substr substring
    to_char to_date tolower toupper trim trunc upper weekday weekofyear year
"""
_WORDS = frozenset(_KEYWORDS.split())
_CALLS = _WORDS | frozenset(_FUNCTIONS.split())
_TOKEN = re.compile(
    r"""
    (?P<plain> '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" | --[^\n]* | \$\{[^}]*\} | \$\[[^]]*\]
      | \d+(?:\.\d*)?(?:e[-+]?\d+)?(?:bd|[lsyfd])?(?!\w) | [-+*/%=<>!&|^~,()\[\]\s] )
    | (?P<field>\.\s*)? (?P<name>\w+|`[^`]*`) (?P<call>\s*\()?
    | .
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def is_deterministic(where: str, columns: Collection[str]) -> bool:
    """True only if the filter uses nothing but literals, these columns and known functions."""
    known = _WORDS | {column.lower() for column in columns}
    for token in _TOKEN.finditer(where):
        name = (token["name"] or "").strip("`").lower()
        if token["call"]:
            if token["field"] or name not in _CALLS:
                return False
        elif not (token["plain"] or token["field"] or name in known):
            return False
    return True
