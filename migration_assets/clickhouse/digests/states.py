"""Stricter row hashes for aggregate states whose bytes `clickhouse-1` takes in any order.

They are only compared, and never stored: a reload or a merge may reorder a correct copy's bytes.
"""

from collections.abc import Callable, Sequence

from migration_assets.clickhouse.types import parse_type, row_hash
from migration_assets.clickhouse.types.hashing import ignores_byte_order

_Values = Sequence[tuple[str, str, str]]


def _bytes_hash(values: _Values) -> str:
    """Hashes the row with the exact bytes of such states."""
    return _with_states(values, lambda expression, _: expression)


def _results_hash(values: _Values) -> str:
    """Hashes the row with the final values of such states, or in a collection their bytes."""
    return _with_states(
        values,
        lambda expression, name: (
            f"finalizeAggregation({expression})" if name == "AggregateFunction" else expression
        ),
    )


def _with_states(values: _Values, shown: Callable[[str, str], str]) -> str:
    terms = [
        f"formatRow('RowBinary', {shown(expression, kind.name)})"
        for expression, data_type, _ in values
        if ignores_byte_order(kind := parse_type(data_type))
    ]
    return f"cityHash64({', '.join([row_hash(values), *terms])})"


# Agreement under either is enough.
STATE_HASHES = {"state-bytes": _bytes_hash, "state-results": _results_hash}
