"""SQL that reads and finds TIMESTAMP values exactly in a session that is not in UTC.

There the server prints and compares them as local times, and an hour of those repeats when
daylight saving ends. UNIX_TIMESTAMP gives a column's stored value, but no index can serve it. So
each condition pairs it with a wider range of local times.
"""

from datetime import UTC, datetime
from decimal import Decimal

from migration_assets.sources.mysql.columns import MySqlColumn
from migration_assets.sources.mysql.quoting import identifier

_GREATEST_OFFSET = "INTERVAL 16 HOUR"
# More than any clock is put back.
_SHIFT_SECONDS = 3 * 3600


def utc_text(column: MySqlColumn) -> str:
    """The text that a session in UTC would print, also for NULL and for the zero date."""
    name = identifier(column.name)
    moment = f"TIMESTAMP '1970-01-01 00:00:00' + INTERVAL UNIX_TIMESTAMP({name}) SECOND"
    text = f"CONCAT(CAST({moment} AS DATETIME({column.sizes[0]})))"
    return f"IF(UNIX_TIMESTAMP({name}) > 0, {text}, CONCAT({name}))"


def is_from(column: MySqlColumn, day: str) -> str:
    """Whether the value is on or after a day in UTC, which is given as a literal."""
    return (
        f"{identifier(column.name)} >= {day} - {_GREATEST_OFFSET} AND {utc_text(column)} >= {day}"
    )


def is_before(column: MySqlColumn, day: str) -> str:
    """Whether the value is before a day in UTC, which is given as a literal."""
    return f"{identifier(column.name)} < {day} + {_GREATEST_OFFSET} AND {utc_text(column)} < {day}"


def is_at(column: MySqlColumn, text: str) -> str:
    """Whether the value is this time in UTC. The range is one point unless clocks change nearby."""
    name, seconds, shift = identifier(column.name), _epoch_seconds(text), _SHIFT_SECONDS
    exact = f"UNIX_TIMESTAMP({name}) = {seconds}"
    if not seconds:
        return exact
    around = f"FROM_UNIXTIME({int(seconds) - shift}), FROM_UNIXTIME({int(seconds) + shift})"
    reach = f"INTERVAL IF(TIMESTAMPDIFF(SECOND, {around}) = {2 * shift}, 0, {shift}) SECOND"
    local = local_time(text)
    return f"{name} BETWEEN {local} - {reach} AND {local} + {reach} AND {exact}"


def local_time(text: str) -> str:
    """A time in UTC as the session shows it."""
    seconds = _epoch_seconds(text)
    return f"FROM_UNIXTIME({seconds})" if seconds else "CAST('0000-00-00' AS DATETIME)"


def _epoch_seconds(text: str) -> Decimal:
    whole, _, fraction = text.partition(".")
    if whole.startswith("0000"):
        return Decimal(0)
    seconds = int(datetime.fromisoformat(whole).replace(tzinfo=UTC).timestamp())
    return Decimal(f"{seconds}.{fraction}")
