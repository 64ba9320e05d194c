"""Decides whether an expression always gives the same value for the same row.

A server tells that only by accepting a stored generated column, which is a write. So an expression
is stable if each of its words is a column of the table, or is listed here.
"""

import re
from collections.abc import Sequence

from migration_assets.sources.mysql.columns import MySqlColumn
from migration_assets.sources.mysql.quoting import unquoted
from migration_assets.sources.mysql.schema import MySqlTable
from migration_assets.sources.sql.database import Form

_TOKEN = re.compile(
    r"""(?P<blank> \s+ | (?:\#|--(?=\s|$))[^\n]* | /\*(?![!+]|M!).*?\*/ )
    | (?P<literal> (?:_[a-z0-9]+\s*|[nxb])? (?:'(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*")
        | (?:0x[0-9a-f]+ | 0b[01]+ | (?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) (?![\w$]) )
    | (?P<quoted> `(?:[^`]|``)*` )
    | (?P<word> [\w$]+ )
    | (?P<operator> /(?!\*) | [-+*%&|^~!<>=(),.] )
    | (?P<unknown> . )""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_KEYWORDS = """
    and or xor not is null true false unknown between in like escape regexp rlike sounds div mod
    case when then else end as using collate binary interval from for both leading trailing member
    of returning signed unsigned integer int char nchar varchar character charset set decimal double
    float real json date datetime time timestamp microsecond second minute hour day week month
    quarter year second_microsecond minute_microsecond minute_second hour_microsecond hour_second
    hour_minute day_microsecond day_second day_minute day_hour year_month
"""
_PLAIN_FUNCTIONS = """
    if ifnull nullif coalesce isnull greatest least cast convert row
    abs sign ceil ceiling floor round truncate pow power sqrt exp ln log log2 log10 pi sin cos tan
    cot asin acos atan atan2 degrees radians conv bin oct bit_count
    ascii ord length bit_length octet_length char_length character_length concat concat_ws lower
    lcase upper ucase left right mid substr substring substring_index trim ltrim rtrim lpad rpad
    repeat replace reverse insert instr locate position space strcmp field elt find_in_set make_set
    format quote soundex hex unhex to_base64 from_base64 crc32 md5 sha sha1 sha2
    regexp_like regexp_instr regexp_replace regexp_substr
    inet_aton inet_ntoa inet6_aton inet6_ntoa is_ipv4 is_ipv6 is_uuid bin_to_uuid uuid_to_bin
    json_array json_object json_extract json_unquote json_quote json_value json_query json_exists
    json_contains json_contains_path json_overlaps json_keys json_length json_depth json_type
    json_valid json_search json_compact json_set json_insert json_replace json_remove
    point st_x st_y st_srid st_astext st_geomfromtext st_contains st_within st_intersects
    st_distance st_distance_sphere mbrcontains mbrwithin
    maketime sec_to_time time_to_sec time_format
"""
_DATE_FUNCTIONS = """
    date datetime timestamp year quarter month week weekofyear yearweek day dayofmonth dayofweek
    dayofyear weekday dayname monthname last_day extract adddate subdate date_add date_sub addtime
    subtime datediff timediff timestampadd timestampdiff period_add period_diff date_format
    str_to_date makedate to_days from_days to_seconds from_unixtime unix_timestamp convert_tz
"""
_WORDS, _FOR_DATES = frozenset(_KEYWORDS.split()), frozenset(_DATE_FUNCTIONS.split())
_FUNCTIONS = frozenset(_PLAIN_FUNCTIONS.split()) | _FOR_DATES | _WORDS
# Unquoted, these never name a column, even if the table has one of that name.
_RESERVED = re.compile(
    r"select|table|values|with|localtime(stamp)?|(current|utc)_(date|time|timestamp|user|role)"
)
_BEFORE_CHARSET = ("using", "collate", "charset", "set")


def is_stable(table: MySqlTable, expression: str) -> bool:
    """Returns whether the expression's value follows from one row of the table and nothing else."""
    tokens = [
        (str(found.lastgroup), found[0].lower())
        for found in _TOKEN.finditer(expression)
        if found.lastgroup != "blank"
    ]
    columns = _columns_read(table, tokens)
    if columns is None:
        return False
    # Where a date is wanted, the server joins a TIME to today's.
    has_dates = any(c.form is Form.DATE for c in columns) or any(t in _FOR_DATES for _, t in tokens)
    if has_dates and any(column.form is Form.DURATION for column in columns):
        return False
    return all(is_stable_column(table, column) for column in columns)


def is_stable_column(table: MySqlTable, column: MySqlColumn) -> bool:
    """Returns whether a column follows from its row. MariaDB's virtual ones may read the clock."""
    return not (column.is_virtual and column.generated_as) or is_stable(table, column.generated_as)


def _columns_read(table: MySqlTable, tokens: Sequence[tuple[str, str]]) -> list[MySqlColumn] | None:
    """Returns None if any token is not known to stay within the row."""
    columns, texts = [], ["", *(text for _, text in tokens), "", ""]
    for place, (kind, text) in enumerate(tokens):
        before, after = texts[place], texts[place + 2 : place + 4]
        name = unquoted(text) if kind == "quoted" else text
        if kind in ("literal", "operator"):
            continue
        if kind == "unknown" or (kind == "word" and _RESERVED.fullmatch(text)):
            return None
        if after[0] == "(":
            reads_clock = text == "unix_timestamp" and after[1] == ")"
            is_known = text in _FUNCTIONS and before != "." and not reads_clock
        elif after[0] == ".":
            is_known = name in map(str.lower, table.name)
        elif (column := table.column(name)) and column.is_known:
            is_known = True
            columns.append(column)
        else:
            is_known = before != "." and (text in _WORDS or before in _BEFORE_CHARSET)
        if not is_known:
            return None
    return columns
