"""Enough of MaxCompute SQL: one table, a WHERE clause that SQLite judges, and a few aggregates."""

import re
import sqlite3
from contextlib import closing
from zoneinfo import ZoneInfo

import pyarrow as pa

from migration_assets_tests.sources.maxcompute.stand_in.store import Table, column

PROJECT_ZONE = "Asia/Shanghai"

_SELECT = re.compile(r"(?:EXPLAIN )?SELECT (.+?) FROM ([^\s;]+)(?: WHERE (.+?))?;?", re.DOTALL)
_LITERAL = re.compile(r"'((?:[^'\\]|\\.)*)'")
_AGGREGATES = {
    r"COUNT\(\*\)": ("bigint", len),
    r"COUNT\(`(\w+)`\)": ("bigint", len),
    r"SUM\(LENGTHB\(`(\w+)`\)\)": ("bigint", lambda values: sum(map(len, values))),
    r"CAST\(SUM\(CAST\(`(\w+)` AS DECIMAL\(38,0\)\)\) AS STRING\)": (
        "string",
        lambda v: str(sum(v)),
    ),
    r"CAST\(MIN\(`(\w+)`\) AS STRING\)": ("string", lambda values: str(min(values))),
    r"CAST\(MAX\(`(\w+)`\) AS STRING\)": ("string", lambda values: str(max(values))),
    r"MIN\(`(\w+)`\)": (None, min),
    r"MAX\(`(\w+)`\)": (None, max),
}


def run(sql, hints, tables):
    """The result as a table. Raises sqlite3.Error for a bad condition."""
    selected, name, condition = _SELECT.fullmatch(sql.strip()).groups()
    names = name.replace("`", "").split(".")
    table = tables[names[0]][names[-1]]
    zone = ZoneInfo(hints.get("odps.sql.timezone", PROJECT_ZONE))
    blank = pa.table({n: column(kind, []) for n, kind in table.columns.items()})
    rows = pa.concat_tables(
        _filtered(table, values, rows, condition, zone)
        for values, rows in [((), blank), *((v, part.rows) for v, part in table.parts.items())]
    )
    if " AS a0" in selected:
        found = [
            _aggregate(text, table, rows) for text in re.findall(r"(.+?) AS a\d+(?:, |$)", selected)
        ]
        result = Table({f"a{n}": kind for n, (kind, _) in enumerate(found)}, {})
        result.write([[value for _, value in found]])
    else:
        result = Table({name: table.columns[name] for name in re.findall(r"`(\w+)`", selected)}, {})
        result.write(rows.select(list(result.columns)))
    return result


def _filtered(table, values, rows, condition, zone):
    if not condition:
        return rows
    cells = {
        name: [_for_sqlite(value, zone) for value in rows[name].to_pylist()]
        for name in table.columns
        if re.search(rf"\b{name}\b", condition)
    }
    for position, (level, kind) in enumerate(table.levels.items()):
        cells[level] = [(int if "int" in kind else str)(values[position]) for _ in range(len(rows))]
    cells["_row"] = range(len(rows))
    texts = [re.sub(r"\\(.)", r"\1", text) for text in _LITERAL.findall(condition)]
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"CREATE TABLE t ({', '.join(cells)})")
        marks = ", ".join("?" * len(cells))
        db.executemany(f"INSERT INTO t VALUES ({marks})", zip(*cells.values(), strict=True))
        chosen = db.execute(f"SELECT _row FROM t WHERE {_LITERAL.sub('?', condition)}", texts)
        return rows.take(pa.array([number for (number,) in chosen], pa.int64()))


def _for_sqlite(value, zone):
    if hasattr(value, "tzinfo"):
        return f"{value.replace(tzinfo=ZoneInfo('UTC')).astimezone(zone):%Y-%m-%d %H:%M:%S}"
    return value.decode() if isinstance(value, bytes) else value


def _aggregate(text, table, rows):
    for pattern, (kind, function) in _AGGREGATES.items():
        if match := re.fullmatch(pattern, text):
            values = _present(rows[match[1]]) if match.groups() else rows
            result = function(values) if len(values) or function is len else None
            return kind or table.columns[match[1]], result
    raise sqlite3.Error(f"no function for {text}")


def _present(values):
    values = values.drop_null()
    if pa.types.is_struct(values.type):
        return [value["sec"] * 10**9 + value["nano"] for value in values.to_pylist()]
    return [v.value if pa.types.is_temporal(v.type) else v.as_py() for v in values]
