"""Works out from binlog events which partitions changed. What it cannot read, it widens."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.model.table import TableName
from migration_assets.sources.mysql.binlog import events, rows
from migration_assets.sources.mysql.binlog.events import Kind, UnreadableEventError
from migration_assets.sources.mysql.binlog.rows import ABSENT, ROWS_KINDS, Change, RowReader
from migration_assets.sources.mysql.cascades import Cascade
from migration_assets.sources.mysql.catalogue import Layout
from migration_assets.sources.mysql.index import Batch
from migration_assets.sources.mysql.rows.definitions import definition_in
from migration_assets.sources.mysql.statements import (
    Reach,
    may_touch,
    reach_of,
    renamed_columns,
    xa_step,
)

# Stands for every partition of a table.
EVERY = "*"

_MALFORMED = (UnreadableEventError, IndexError, ValueError, TypeError, RuntimeError, struct.error)
_MOST_TABLE_MAPS = 10_000

Handler = Callable[[bytes, Change], None]


class KeyCollector(Protocol):
    def add(self, cells: tuple[rows.Cell, ...], event: bytes, change: Change) -> None: ...

    def finish(self) -> list[Batch]: ...


@dataclass
class Marks:
    """What a stretch of the log did to one table."""

    inserted: set[str] = field(default_factory=set)
    # By an update or a delete, or by something unknown.
    rewritten: set[str] = field(default_factory=set)
    # By id, what each XA transaction that is yet to end will change.
    prepared: dict[str, list[str]] = field(default_factory=dict)
    renamed_columns: list[tuple[str, str]] = field(default_factory=list)
    # Under `sync: rows` it takes the row events, which then mark nothing here.
    collector: KeyCollector | None = None

    def batches(self) -> list[Batch]:
        try:
            return self.collector.finish() if self.collector and EVERY not in self.rewritten else []
        except _MALFORMED:
            self.rewritten.add(EVERY)
            return []


class Marker:
    def __init__(
        self, layouts: Iterable[Layout], marks: dict[TableName, Marks], *, folds_case: bool
    ) -> None:
        self._layouts, self._marks = list(layouts), marks
        self._folds_case = folds_case
        self._own = {self._spelling(layout.name): layout for layout in self._layouts}
        self._children: dict[TableName, list[tuple[TableName, Cascade]]] = defaultdict(list)
        for layout in self._layouts:
            for cascade in layout.cascades:
                self._children[self._spelling(cascade.parent)].append((layout.name, cascade))
        self._handlers_for = lru_cache(maxsize=_MOST_TABLE_MAPS)(self._make_handlers)
        self._mapped: dict[bytes, list[Handler]] = {}
        self._transaction: set[tuple[TableName, str]] = set()
        self._xid = ""

    def read(self, log: Iterable[bytes]) -> None:
        for event in log:
            kind = event[events.KIND_AT]
            try:
                if kind in ROWS_KINDS:
                    for handle in self._handlers_of(event):
                        handle(event, ROWS_KINDS[kind].change)
                elif kind == Kind.TABLE_MAP:
                    self._mapped[event[rows.TABLE_ID]] = self._handlers_for(event[events.BODY :])
                elif kind in events.TRANSACTION_STARTS:
                    self._transaction.clear()
                    self._mapped.clear()
                elif kind not in events.HARMLESS:
                    self._read_other(event, kind)
            except _MALFORMED:
                self._widen(self._marks)

    def _spelling(self, name: TableName) -> TableName:
        return TableName(*map(str.lower, name)) if self._folds_case else name

    def _handlers_of(self, event: bytes) -> list[Handler]:
        handlers = self._mapped.get(event[rows.TABLE_ID])
        if handlers is None:
            raise UnreadableEventError("rows with no table map")
        return handlers

    def _read_other(self, event: bytes, kind: int) -> None:
        if kind in (Kind.QUERY, Kind.COMPRESSED_QUERY):
            self._read_statement(events.statement(event), event)
        elif kind == Kind.PAYLOAD:
            self.read(events.unpacked(event))
        elif kind == Kind.PARTIAL_UPDATE:
            for handle in self._handlers_of(event):
                handle(event, "update")
        elif kind == Kind.XA_PREPARE:
            if not event[events.BODY]:  # Otherwise it commits in this one phase.
                for name, marks in self._marks.items():
                    marks.prepared[self._xid] = sorted(k for t, k in self._transaction if t == name)
        elif not event[events.FLAGS_AT] & events.IGNORABLE_FLAG:
            raise UnreadableEventError(f"an event of kind {kind}")

    def _read_statement(self, text: bytes, event: bytes) -> None:
        if text == b"BEGIN":
            return
        if step := xa_step(text):
            verb, self._xid = step
            for marks in self._marks.values() if verb != "END" else ():
                # Its rows were logged when it was prepared, but only now can a reader see them.
                changed = marks.prepared.pop(self._xid, [EVERY])
                marks.rewritten.update(changed if verb == "COMMIT" else ())
            return
        reach = reach_of(text)
        if reach is Reach.NAMED_TABLES and (renames := renamed_columns(text)):
            for name, marks in self._marks.items():
                marks.renamed_columns += renames if may_touch(text, reach, name) else ()
        self._widen(t.name for t in self._layouts if self._is_touched(t, text, reach, event))

    def _is_touched(self, layout: Layout, text: bytes, reach: Reach, event: bytes) -> bool:
        names = (layout.name, *(cascade.parent for cascade in layout.cascades))
        skipped = layout.entry.skipped_changes
        if skipped and text.startswith(b"ROLLBACK"):  # Its images were logged, but never stood.
            return (layout.name, EVERY) in self._transaction
        if layout.locator and reach is Reach.NAMED_TABLES:
            # A hot table is not compared for nothing.
            found = definition_in(text, events.default_database(event))
            if found and (found.verb == "keep" or (found.verb == "truncate" and skipped)):
                return False
            if found:
                return not {*map(self._spelling, found.tables)}.isdisjoint(
                    map(self._spelling, names)
                )
        return any(may_touch(text, reach, name) for name in names)

    def _widen(self, tables: Iterable[TableName]) -> None:
        for name in tables:
            self._marks[name].rewritten.add(EVERY)
            self._transaction.add((name, EVERY))

    def _make_handlers(self, body: bytes) -> list[Handler]:
        table_map = bytes(events.BODY) + body
        name = self._spelling(rows.table_name(table_map))
        handlers = [
            self._guarded(child, lambda c=child, k=cascade: self._cascader(table_map, c, k))  # type: ignore[misc]
            for child, cascade in self._children.get(name, ())
        ]
        if layout := self._own.get(name):
            handlers.append(self._guarded(layout.name, lambda: self._locator(table_map, layout)))
        return handlers

    def _guarded(self, name: TableName, make: Callable[[], Handler]) -> Handler:
        """Rows that cannot be read widen only the table that they concern."""
        marks, made = self._marks[name], lru_cache(maxsize=1)(make)

        def handle(event: bytes, change: Change) -> None:
            if EVERY in marks.rewritten:
                self._transaction.add((name, EVERY))
                return
            try:
                made()(event, change)
            except _MALFORMED:
                self._widen([name])

        return handle

    def _locator(self, table_map: bytes, layout: Layout) -> Handler:
        name, marks, cut = layout.name, self._marks[layout.name], layout.partitioning

        if collector := marks.collector:
            logged = rows.table_cells(table_map)

            def collect(event: bytes, change: Change) -> None:
                collector.add(logged, event, change)
                self._transaction.add((name, EVERY))

            return collect

        def note(key: str, change: Change) -> None:
            (marks.inserted if change == "insert" else marks.rewritten).add(key)
            self._transaction.add((name, key))

        column = cut.column
        if column is None:
            return lambda _, change: note(WHOLE_TABLE, change)
        cells = rows.table_cells(table_map)
        if column.is_virtual or len(cells) < len(layout.table.columns):
            raise UnreadableEventError("the log lacks the partition column")
        reader = RowReader(cells, (column.position,))
        decode = rows.decoder(cells[column.position], is_unsigned=column.is_unsigned)
        id_of_value = lru_cache(maxsize=2**14)(cut.id_of)
        id_of = lru_cache(maxsize=2**14)(
            lambda raw: id_of_value(raw if raw is None else decode(raw))
        )

        def locate(event: bytes, change: Change) -> None:
            for number, (raw,) in enumerate(reader.images(event)):
                if raw is not ABSENT:
                    note(id_of(raw), change)
                elif change != "update" or number % 2 == 0:
                    # Only the image after an update may omit it: there it has not changed.
                    raise UnreadableEventError("an image without the partition column")

        return locate

    def _cascader(self, table_map: bytes, child: TableName, cascade: Cascade) -> Handler:
        reader = RowReader(rows.table_cells(table_map), cascade.on_update)

        def follow(event: bytes, change: Change) -> None:
            if change == "delete" and cascade.on_delete:
                self._widen([child])
            elif change == "update" and cascade.on_update:
                images = reader.images(event)
                if any(map(_differ, images[::2], images[1::2])):
                    self._widen([child])

        return follow


def _differ(before: list[Any], after: list[Any]) -> bool:
    return any(new is not ABSENT and new != old for old, new in zip(before, after, strict=True))
