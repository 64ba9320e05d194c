"""Applies TTLs to both sides at one instant, since each server applies its own when it likes."""

from collections.abc import Iterator
from dataclasses import dataclass

from migration_assets.clickhouse.definition import ttl_rules
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.row_hashes.schemes import Value
from migration_assets.clickhouse.sql_text import columns_in, substitute
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import Table


@dataclass(frozen=True)
class Unexpired:
    """A row's values after its column TTLs, and the conditions under which the row is kept."""

    values: dict[str, Value]
    conditions: tuple[str, ...]


def unexpired(plan: TablePlan, values: dict[str, Value], instant: int | None) -> Unexpired:
    """Rewrites `values`, by target column name, as they read once all that is due has expired.

    Each server applies TTLs when it likes, so both sides are read as of one instant. A TTL that
    only the target has is not applied, unless the file asks for it: what it removes is lost.
    """
    if instant is None:
        return Unexpired(values, ())
    blanked, conditions = dict(values), []
    expressions = {name: value[0] for name, value in values.items()}
    for column, due in _rules(plan, instant):
        condition = substitute(due, expressions)
        if not column:
            conditions.append(f"NOT {condition}")
            continue
        expression, source_type, stored_type = blanked[column]
        blank = f"defaultValueOfTypeName({literal(stored_type)})"
        chosen = f"CAST(if({condition}, {blank}, {expression}), {literal(stored_type)})"
        blanked[column] = (chosen, source_type, stored_type)
    return Unexpired(blanked, tuple(conditions))


def _rules(plan: TablePlan, instant: int) -> Iterator[tuple[str, str]]:
    """Yields each column (empty for the row) with a test that it is due, in the target's names."""
    on_target = {column.target_name: column.target_name for column in plan.columns}
    on_source = {column.source_name: column.target_name for column in plan.columns}
    sides = (plan.source, on_source, ()), (plan.target, on_target, plan.definition.foreign_ttls)
    for table, copied, ignored in sides:
        # Rows that GROUP BY rolls up stay for good, so they must be compared.
        deleting = (r for r in ttl_rules(table.ttl) if r.removes_rows and not r.rolls_up)
        rules = [("", rule.expires_at, rule.condition) for rule in deleting]
        rules += [(copied[c.name], c.ttl, "") for c in table.columns if c.ttl and c.name in copied]
        for column, expires_at, condition in (rule for rule in rules if rule[0] not in ignored):
            moment = f"toInt64(toDateTime64({expires_at}, 0, {literal(table.time_zone)}))"
            # To the engine, a moment of zero means never.
            due = f"ifNull({moment} BETWEEN 1 AND {instant} AND ({condition or 1}), 0)"
            if translated := _in_copied_columns(due, table, copied):
                yield column, translated


def _in_copied_columns(sql: str, table: Table, copied: dict[str, str]) -> str | None:
    """Translates to the target's names. None if it uses a column that the other side lacks."""
    if columns_in(sql, {column.name for column in table.columns}) - copied.keys():
        return None
    return substitute(sql, {name: identifier(target) for name, target in copied.items()})
