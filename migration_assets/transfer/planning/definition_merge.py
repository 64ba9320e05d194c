"""Follows the source's definition while keeping the user's changes: a three-way merge.

The three are the source's definition as the target should have it, the target's own, and the
record of both when they were last in step.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from migration_assets.clickhouse.definition_items import items_of, same_item
from migration_assets.clickhouse.sql_text import rename_columns
from migration_assets.model.definitions import (
    ELEMENT_KINDS,
    DefinitionRecord,
    Item,
    ItemRecord,
    Kind,
    Refusal,
)
from migration_assets.model.table import Table


@dataclass(frozen=True)
class Merge:
    """For one target table. The record is read only if the two sides' texts differ."""

    # The items that each source table gives the target.
    wanted: Sequence[Mapping[Item, str]]
    # As it will be once its stored columns have been altered.
    target: Table
    is_compared: Callable[[Item], bool]
    renamed: Mapping[str, str]
    read_record: Callable[[], DefinitionRecord | None]
    was_loaded: Callable[[], bool]

    @cached_property
    def actual(self) -> dict[Item, str]:
        return items_of(self.target)

    @cached_property
    def items(self) -> list[Item]:
        return sorted(filter(self.is_compared, set(self.actual).union(*self.wanted)))

    @cached_property
    def differing(self) -> list[Item]:
        """The items in which the target is out of step with any of its sources."""
        return [
            item
            for item in self.items
            if not all(self.is_in_step(item, wanted) for wanted in self.wanted)
        ]

    def is_in_step(self, item: Item, wanted: Mapping[Item, str]) -> bool:
        source, target = wanted.get(item, ""), self.actual.get(item, "")
        if same_item(item, source, target):
            return True
        if item.kind is Kind.COLUMN_ORDER:
            return False  # Both may be as recorded, and differ in the place of a new column.
        # A server may print an expression otherwise than it was given.
        last = self._last(item)
        return (
            last.was_in_step
            and same_item(item, last.source, source)
            and same_item(item, last.target, target)
        )

    def was_ever_in_step(self, item: Item) -> bool:
        return self._last(item).was_in_step

    def may_follow(self, item: Item) -> bool:
        """Whether the sources agree on the item, and the target's text is not the user's."""
        source, target = self.wanted[0].get(item, ""), self.actual.get(item, "")
        if not all(same_item(item, source, other.get(item, "")) for other in self.wanted):
            return False
        if self._record is None:
            # Loaded before records were kept. To fill in what is absent overwrites nothing.
            return item.kind in (Kind.COLUMN, Kind.DEFAULT) and not target and self.was_loaded()
        last = self._last(item)
        is_untouched = same_item(item, last.target, target) or (
            last.is_being_replaced and not target
        )
        return last.was_in_step and is_untouched and not self.refusal(item)

    def refusal(self, item: Item) -> Refusal | None:
        now = (item, self.wanted[0].get(item, ""), self.actual.get(item, ""))
        refusals = self._record.refusals if self._record else ()
        return next((r for r in refusals if (r.item, r.source, r.target) == now), None)

    def record(self, followed: Collection[Item]) -> DefinitionRecord:
        """What to store before the followed items are altered."""
        records = []
        for item in self.items:
            target = self.actual.get(item, "")
            in_step = [wanted for wanted in self.wanted if self.is_in_step(item, wanted)]
            if in_step:
                last = ItemRecord(item, in_step[0].get(item, ""), target)
            elif item in followed and self._record is None:
                last = ItemRecord(item)
            else:
                last = self._last(item)
            if item in followed and item.kind in ELEMENT_KINDS:
                last = replace(last, is_being_replaced=True)
            if last != ItemRecord(item):
                records.append(last)
        refusals = filter(None, map(self.refusal, self.differing))
        return DefinitionRecord(items=tuple(records), refusals=tuple(refusals))

    @cached_property
    def _record(self) -> DefinitionRecord | None:
        return self.read_record()

    @cached_property
    def _recorded(self) -> dict[Item, ItemRecord]:
        records = (_renamed(r, self.renamed) for r in (self._record.items if self._record else ()))
        return {record.item: record for record in records}

    def _last(self, item: Item) -> ItemRecord:
        return self._recorded.get(item) or ItemRecord(item, was_in_step=self._record is not None)


def _renamed(record: ItemRecord, names: Mapping[str, str]) -> ItemRecord:
    if not names:
        return record
    kind, name = record.item
    if kind not in ELEMENT_KINDS:
        record = replace(record, item=Item(kind, names.get(name, name)))
    if kind in (Kind.COMMENT, Kind.CODEC):
        return record
    source, target = (rename_columns(text, names) for text in (record.source, record.target))
    return replace(record, source=source, target=target)
