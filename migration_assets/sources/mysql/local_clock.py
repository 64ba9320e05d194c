"""ClickHouse's SQL for the time that a default MySQL session reads from the clock."""

import time
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise
from zoneinfo import ZoneInfo, available_timezones

from migration_assets.clickhouse.quoting import literal
from migration_assets.sources.mysql.connection import UTC_ZONE, Server

_HOUR = 3600
# Many zones change their clocks together. These are tried first, as the best known of each group.
_BEST_KNOWN = (
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "America/Halifax", "America/New_York"),
    *("America/Chicago", "America/Denver", "America/Los_Angeles", "Australia/Sydney"),
)

# Each moment at which the offset from UTC changes, and the seconds that it is from then on.
_Offsets = tuple[tuple[int, int], ...]


def local_now(server: Server, digits: int) -> str:
    """Returns the local time's digits as a DateTime64 in UTC. Empty if the zone is not known."""
    now = f"now64({digits}, 'UTC')"
    offsets = _read_offsets(server) if server.time_zone != UTC_ZONE else ((0, 0),)
    if len(offsets) == 1:
        return f"addSeconds({now}, {offsets[0][1]})" if offsets[0][1] else now
    zone = _matching_zone(server.time_zone, offsets)
    return zone and f"toDateTime64(toString({now}, {literal(zone)}), {digits}, 'UTC')"


def _read_offsets(server: Server) -> _Offsets:
    """Probes each hour of this year and the next: the zone SYSTEM shows only an abbreviation."""
    start = int(datetime(time.gmtime().tm_year, 1, 1, tzinfo=UTC).timestamp())
    digit = f"(SELECT {' UNION ALL SELECT '.join(f'{n} AS n' for n in range(26))})"
    moments = (
        f"SELECT {start} + {_HOUR} * (a.n + 26 * b.n + 676 * c.n) AS t "
        f"FROM {digit} a, {digit} b, {digit} c"
    )
    offset = "TIMESTAMPDIFF(SECOND, '1970-01-01', FROM_UNIXTIME({0})) - ({0})".format
    rows = server.constant_rows(
        f"SELECT t, {offset('t')} FROM ({moments}) hours "
        f"WHERE t = {start} OR {offset('t')} != {offset(f't - {_HOUR}')} ORDER BY t"
    )
    return tuple((int(moment), int(seconds)) for moment, seconds in rows)


@cache
def _matching_zone(name: str, offsets: _Offsets) -> str:
    known = available_timezones()
    before = [(t - _HOUR, seconds) for (_, seconds), (t, _) in pairwise(offsets)]
    for zone in (name, *_BEST_KNOWN, *sorted(zone for zone in known if "/" in zone)):
        if zone in known and all(_offset(zone, t) == own for t, own in (*offsets, *before)):
            return zone
    return ""


def _offset(zone: str, moment: int) -> float:
    local = datetime.fromtimestamp(moment, ZoneInfo(zone))
    return local.replace(tzinfo=UTC).timestamp() - moment
