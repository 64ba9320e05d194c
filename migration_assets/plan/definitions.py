"""Plans the ALTERs that keep a target's definition in step with its source's.

The three are the source's definition as the target should have it, the target's own, and the
record of both when they were last in step.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from migration_assets.clickhouse.definition_items import (
    column_moves,
    expires_no_sooner,
    items_of,
    same_item,
    with_item,
)
from migration_assets.clickhouse.sql_text import columns_in, key_items, rename_columns, unquote
from migration_assets.config.row_sync import Ddl
from migration_assets.config.tables import TableSettings
from migration_assets.migration import Migration
from migration_assets.model.cdc import OWN_COLUMNS
from migration_assets.model.definitions import (
    ELEMENT_KINDS,
    DefinitionPlan,
    DefinitionRecord,
    Item,
    ItemRecord,
    Kind,
    Refusal,
)
from migration_assets.model.plan import Design, Mode
from migration_assets.model.table import Column, Engine, Table
from migration_assets.plan.schema_evolution import changed
from migration_assets.staging.commit_records import CommitRecords, DefinitionRecords
from migration_assets.targets.base import ColumnChanges, ItemChange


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


_TABLE_TTL = Item(Kind.TTL)


@dataclass(frozen=True)
class Wanted:
    """One source table's definition in the target's column names, with no key of the file's."""

    table: Table
    entry: TableSettings
    # The TTL that the file asks for, if it does; empty for `none`.
    configured_ttl: str | None
    # Columns that the file adds, or gives another type.
    computed: frozenset[str]
    # Staged files have no definition: theirs is read from the target.
    is_from_files: bool


def for_new_table(table: Table) -> DefinitionPlan:
    items = {item: text for item, text in items_of(table).items() if item.name not in OWN_COLUMNS}
    constraints = frozenset(item.name for item in items if item.kind is Kind.CONSTRAINT)
    return DefinitionPlan(written=items, shared_constraints=constraints)


class DefinitionPlanner:
    """For a target table that exists, and the changes that are due in its stored columns."""

    def __init__(
        self,
        migration: Migration,
        wanted: Sequence[Wanted],
        existing: Table,
        changes: ColumnChanges,
    ) -> None:
        self._migration, self.existing, self.wanted = migration, existing, wanted
        self._entry = wanted[0].entry
        # Another database stores a new column's default, such as the time, once and for all.
        varying = [c.name for c in changes.added if c.native_type and c.default.endswith(")")]
        self._changes = replace(
            changes,
            added=self._with_dependencies(changes.added),
            materialized=varying if existing.engine.has_parts else [],
        )
        self._table = changed(existing, self._changes)
        self._columns = {column.name: column for column in self._table.columns}
        self._sources = {column.name: column for column in wanted[0].table.columns}
        self.tables = [self._as_designed(own) for own in wanted]
        self.merge = Merge(
            [items_of(table) for table in self.tables],
            self._table,
            self._is_compared,
            changes.renamed,
            lambda: DefinitionRecords(migration.bucket).read(existing),
            lambda: CommitRecords(migration.bucket, existing).written_columns() is not None,
        )

    def design(self, *, follows: bool = True) -> Design:
        """The altered table and its statements. Without `follows`, only stored columns change."""
        followed = self.followed if follows else []
        wanted, actual = self.merge.wanted[0], self.merge.actual
        alter, table = self._migration.target.alter, self._table
        # What is dropped may stand in the way of a column's ALTER; what is set may need it.
        dropped = [i for i in followed if i in actual and (i not in wanted or _is_element(i))]
        first = {
            statement: item
            for item in reversed(self._in_order(dropped, actual))
            for statement in self.statements(item, "", before_renames=True)
        }
        last: dict[str, Item] = {}
        for item in self._in_order([i for i in followed if i in wanted], wanted):
            last |= dict.fromkeys(self.statements(item, wanted[item], table), item)
            table = with_item(table, item, wanted[item], self.tables[0])
        for item in (i for i in followed if i not in wanted):
            table = with_item(table, item, "", self.tables[0])
        new = {c.name for c in table.columns if c.name not in self._columns} | self._added
        with_new_columns = [i for i in self.merge.items if i.name in new and not _is_element(i)]
        ttls = [item for item in followed if item.kind is Kind.TTL]
        plan = DefinitionPlan(
            record=self.merge.record(followed),
            written={item: wanted.get(item, "") for item in (*followed, *with_new_columns)},
            optional=first | last,
            shorter_ttls=frozenset(
                i for i in ttls if not expires_no_sooner(wanted.get(i, ""), actual.get(i, ""))
            ),
            affects_rows=bool(ttls) or any(map(_is_element, dropped)),
            foreign_ttls=frozenset(
                item.name
                for item in self.merge.differing
                if item.kind is Kind.TTL
                and item not in followed
                and not all(
                    expires_no_sooner(actual.get(item, ""), own.get(item, ""))
                    for own in self.merge.wanted
                )
            ),
            shared_constraints=frozenset(
                item.name
                for item in self.merge.items
                if item.kind is Kind.CONSTRAINT and item not in self.merge.differing
            ),
        )
        before = alter(self.existing, ColumnChanges(materialized=self._to_materialize(followed)))
        statements = (*before, *first, *alter(self.existing, self._changes), *last)
        return Design(table, statements, definition=plan)

    @cached_property
    def followed(self) -> list[Item]:
        merge = self.merge
        due = [i for i in merge.differing if merge.may_follow(i) and not self.obstacle(i)]
        # A server refuses to change the type of a column that an index or projection reads.
        rebuilt = [
            item
            for item in merge.items
            if item.kind in (Kind.INDEX, Kind.PROJECTION)
            and item not in merge.differing
            and columns_in(merge.actual.get(item, ""), self._changes.widened)
        ]
        return [*due, *rebuilt]

    def obstacle(self, item: Item) -> str:
        """Why a change that is the source's alone is not followed; empty if it is."""
        text, table = self.merge.wanted[0].get(item, ""), self._table
        if item == _TABLE_TTL and self.wanted[0].configured_ttl is not None:
            return "The file's `ttl` is applied only when the table is created."
        if item.kind is Kind.TTL and columns_in(text, self._added):
            return "It follows at the next run, once its column has been loaded."
        if item.kind is Kind.TIME_ZONE and any(
            unquote(part) != item.name and columns_in(part, [item.name])
            for key in (table.partition_by, table.order_by)
            for part in key_items(key)
        ):
            return "A key of the target's table depends on this zone."
        return ""

    def statements(
        self, item: Item, text: str, table: Table | None = None, *, before_renames: bool = False
    ) -> list[str]:
        """The ALTERs that give one item this text, or remove it, once the target is `table`."""
        table = table or self._table
        old = table.column(item.name)
        new = with_item(table, item, text, self.tables[0]).column(item.name)
        moves = column_moves(table, text) if item.kind is Kind.COLUMN_ORDER else []
        if before_renames and not _is_element(item):
            item = Item(item.kind, self._old_name(item.name))
        change = ItemChange(item, text, old, new, tuple(moves))
        return list(self._migration.target.alter(self.existing, ColumnChanges(items=[change])))

    def _old_name(self, name: str) -> str:
        return next((old for old, new in self._changes.renamed.items() if new == name), name)

    def _to_materialize(self, followed: Sequence[Item]) -> list[str]:
        """The columns whose default changes, if no later comparison would mend their values.

        A part that is older than a column reads whatever its default is at the time.
        """
        table = self.existing
        if not (self._entry.syncs_rows or self._entry.mode is Mode.APPEND):
            return []
        names = {self._old_name(item.name) for item in followed if item.kind is Kind.DEFAULT}
        keys = ", ".join([table.partition_by, table.order_by, *table.engine.arguments])
        names -= columns_in(keys, names)
        return [c.name for c in table.columns if c.name in names and c.is_ordinary]

    @cached_property
    def _added(self) -> set[str]:
        return {column.name for column in self._changes.added}

    def _is_compared(self, item: Item) -> bool:
        entry, kind = self._entry, item.kind
        if self.wanted[0].is_from_files or not self._table.supports(item):
            return False
        if entry.syncs_rows and kind is Kind.COMMENT:
            return False  # `cdc_plan.follow_ddl` sees to those.
        if entry.syncs_rows and kind is Kind.DEFAULT and Ddl.MODIFY_COLUMN not in entry.ddl:
            return False
        if kind is Kind.COLUMN_ORDER:
            return len(self.wanted) == 1
        return not item.name or _is_element(item) or self._is_compared_in_column(item)

    def _is_compared_in_column(self, item: Item) -> bool:
        kind = item.kind
        ours, theirs = self._columns.get(item.name), self._sources.get(item.name)
        if kind is Kind.COLUMN:
            return not (theirs and theirs.is_stored)
        if not theirs or item.name in OWN_COLUMNS:
            return False
        if not ours or not theirs.is_stored:
            return bool(ours) and kind is Kind.COMMENT
        if kind is not Kind.TTL and item.name in self.wanted[0].computed:
            return False
        if kind is Kind.TIME_ZONE:
            # A type with no zone, or with more of them, is a matter of conversion.
            on_target, on_source = self.merge.actual, self.merge.wanted[0]
            return on_target.get(item, "").count("'") == on_source.get(item, "").count("'")
        return True

    def _as_designed(self, wanted: Wanted) -> Table:
        """With the file's TTL, and without what this target would leave out of a new table."""
        table, existing = wanted.table, self._table
        if wanted.configured_ttl is not None and not same_item(_TABLE_TTL, table.ttl, existing.ttl):
            table = replace(table, ttl=wanted.configured_ttl)
        if wanted.entry.engine and not existing.engine.has_parts:
            columns = tuple(replace(column, ttl="") for column in table.columns)
            table = replace(table, columns=columns, ttl="", elements=())
        defaults = {column.name: column.default for column in existing.columns}
        if same_item(_TABLE_TTL, table.ttl, existing.ttl) and all(
            column.default in ("", defaults.get(column.name)) for column in table.columns
        ):
            return table
        # The keys are the target's, since its design is not in question.
        in_key = columns_in(existing.partition_by, self._columns.keys() - self._sources.keys())
        sketch = replace(
            table,
            engine=Engine("MergeTree"),
            partition_by=existing.partition_by,
            order_by="",
            primary_key="",
            columns=(*table.columns, *(self._columns[name] for name in in_key)),
        )
        entry = wanted.entry.model_copy(update={"ttl": None} if existing.lacks else {})
        designed = self._migration.target.design(sketch, entry).table
        columns = tuple(column for column in designed.columns if table.column(column.name))
        return replace(table, columns=columns, ttl=designed.ttl)

    def _with_dependencies(self, added: Sequence[Column]) -> list[Column]:
        """New stored columns, each after the new ALIAS and EPHEMERAL columns that it reads."""
        if not added:
            return []
        source = self.wanted[0].table
        absent = (c for c in source.columns if not c.is_stored and not self.existing.column(c.name))
        new = {column.name: column for column in (*absent, *added)}
        sql = {name: f"{column.default}, {column.ttl}" for name, column in new.items()}
        return [new[name] for name in _after_dependencies([c.name for c in added], sql)]

    @staticmethod
    def _in_order(items: Sequence[Item], texts: Mapping[Item, str]) -> list[Item]:
        """Columns first, each after those that it reads."""
        sql = {i.name: text for i, text in texts.items() if i.kind is Kind.COLUMN and i in items}
        ordered = [Item(Kind.COLUMN, name) for name in _after_dependencies(list(sql), sql)]
        return [*ordered, *(item for item in items if item.kind is not Kind.COLUMN)]


def _after_dependencies(names: Sequence[str], sql: Mapping[str, str]) -> list[str]:
    """The names in their order, each preceded by those columns of `sql` that it reads."""
    ordered: list[str] = []
    unseen = set(sql)

    def add(name: str) -> None:
        if name in unseen:
            unseen.remove(name)
            for other in sorted(columns_in(sql[name], unseen)):
                add(other)
            ordered.append(name)

    for name in names:
        add(name)
    return ordered


def _is_element(item: Item) -> bool:
    return item.kind in ELEMENT_KINDS
