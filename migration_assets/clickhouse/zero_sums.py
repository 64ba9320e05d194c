"""A merge drops a SummingMergeTree row whose sums are all zero, but FINAL may still show it."""

import re

from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.sql_text import columns_in, key_items
from migration_assets.model.table import Table

_SUMMABLE = re.compile(r"(Nullable\()?(U?Int\d+|B?Float\d+|Decimal\(.*?\)|Bool)\)?")


def survives_merges(table: Table) -> str:
    """A condition on the rows that FINAL shows; empty if all of them survive."""
    if table.engine.name != "SummingMergeTree":
        return ""
    names = [column.name for column in table.stored_columns]
    in_keys = {item.removesuffix(" DESC").strip("`") for item in key_items(table.order_by)}
    in_keys |= columns_in(table.partition_by, names)
    listed = columns_in(", ".join(table.engine.arguments), names) or set(names)
    tests = []
    for column in table.stored_columns:
        if column.name in in_keys:
            continue
        if "AggregateFunction(" in column.type or re.search(r"Map\.", column.name):
            return ""
        if column.name in listed and (match := _SUMMABLE.fullmatch(column.type)):
            name = identifier(column.name)
            tests.append(f"isNotNull({name})" if match[1] else f"{name} != 0")
    return " OR ".join(tests)
