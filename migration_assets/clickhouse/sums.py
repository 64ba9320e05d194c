"""Sums of columns, computed by a table's server."""

from collections.abc import Collection
from fractions import Fraction

from migration_assets.clickhouse.checksum import FINAL_SETTINGS, Reading
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.types import DataType, parse_type
from migration_assets.clickhouse.types.layout import (
    FLOAT_BITS,
    INTEGER_BITS,
    scale,
    to_count,
    underlying,
)
from migration_assets.model.column_sum import ColumnSum
from migration_assets.model.errors import UsageError


def summable(column: str, data_type: str) -> DataType:
    kind = underlying(parse_type(data_type))
    kind = underlying(kind.children[0]) if kind.name == "Nullable" else kind
    if kind.name not in (*INTEGER_BITS, *FLOAT_BITS, "Decimal"):
        raise UsageError(f"sum_columns: {column} is {data_type}. List only numbers.")
    return kind


def read_sum(node: Node, reading: Reading, ids: Collection[str], column: str) -> ColumnSum:
    value, _, stored_type = reading.values[column]
    kind, number = summable(column, stored_type), f"assumeNotNull({value})"
    is_float = kind.name in FLOAT_BITS
    # 256 bits, so that the sum is the true one and not its remainder.
    term = f"toFloat64({number})" if is_float else f"toInt256({to_count(number, kind)})"
    magnitude = f"sumIf(abs({term}), isNotNull({value}))" if is_float else "0"
    sums = f"toString(sumIf({term}, isNotNull({value}))), {magnitude}"
    found, digits = ColumnSum(), scale(kind)
    # Merges never cross partitions, so neither may FINAL.
    for group in [[key] for key in ids] if reading.is_final else [ids] if ids else []:
        settings = {**reading.settings, **FINAL_SETTINGS}
        [(text, size)] = node.rows(f"SELECT {sums} {reading.rows_sql(group)}", settings, heavy=True)
        found += ColumnSum(
            float(text) if is_float else Fraction(int(text), 10**digits), size, digits
        )
    return found
