"""Brings the change index up to the present."""

import logging
import math
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from migration_assets.model.cdc import Departure
from migration_assets.model.checksum import EMPTY
from migration_assets.model.hashing import short_hash
from migration_assets.model.table import TableName
from migration_assets.sources.mysql.binlog.stream import LogReader, Position
from migration_assets.sources.mysql.catalogue import Layout
from migration_assets.sources.mysql.connection import UTC_ZONE, Server
from migration_assets.sources.mysql.failures import LogGoneError
from migration_assets.sources.mysql.index import (
    INDEX_KEY,
    Batch,
    ChangeIndex,
    Entry,
    TableIndex,
    batches_folder,
)
from migration_assets.sources.mysql.listing import NO_LIMIT, list_partitions
from migration_assets.sources.mysql.log_access import LogAccess, visible_end
from migration_assets.sources.mysql.marking import EVERY, Marker, Marks
from migration_assets.sources.mysql.polling import checksum_text, poll
from migration_assets.sources.mysql.rows.departures import departure_in
from migration_assets.sources.mysql.schema import read_tables
from migration_assets.staging.bucket import Bucket, UnreadableError
from migration_assets.staging.exports import Exports
from migration_assets.staging.keys import folder

# Far longer than a commit waits for a replica by default.
_LONGEST_COMMIT_SECONDS = 120
_RENAMES_KEPT = 100
# How often a table under `sync: partitions` is compared if a filter may hide its DDL.
_FILTERED_SECONDS = 3600
_BATCHES_KEPT = 1000

_log = logging.getLogger(__name__)


class Tracker:
    """For one look at some tables."""

    def __init__(self, server: Server, access: LogAccess, bucket: Bucket) -> None:
        self._server, self._access, self._bucket = server, access, bucket
        self._index = ChangeIndex()

    def look(
        self, layouts: Sequence[Layout], listed: Mapping[TableName, dict[str, int]] | None = None
    ) -> list[TableIndex]:
        """Updates these tables' entries. `listed` has partitions that were found in the tables."""
        before = deepcopy(self._load())
        logged = [layout for layout in layouts if not self._access.obstacle_for(layout)]
        if logged:
            self._follow(logged)
        for layout in layouts:
            if self._access.obstacle_for(layout) or layout.unstable_part:
                self._poll(layout)
            elif listed and layout.name in listed:
                self._index.tables[folder(*layout.name)].add_unlogged(listed[layout.name])
        if self._index != before:
            self._bucket.write(INDEX_KEY, self._index)
        return [self._index.tables[folder(*layout.name)] for layout in layouts]

    def outdate(self, table: TableName, ids: Collection[str]) -> None:
        """Gives these partitions new versions."""
        state = self._load().tables.get(folder(*table))
        for key in state.partitions.keys() & ids if state else ():
            self._index.tables[folder(*table)].partitions[key].rewritten = secrets.token_hex(8)
        self._bucket.write(INDEX_KEY, self._index)

    def departures(self) -> list[Departure]:
        states = {state.table: state for state in self._load().tables.values() if state.table}
        gone = states.keys() - read_tables(self._server, states).keys()
        if news := [name for name in gone if not states[name].is_missing]:
            end = visible_end(self._server)[0]
            for name in news:
                state, start = states[name], states[name].position
                state.is_missing = True
                if start and self._is_same_server(state):
                    with suppress(LogGoneError), self._server.session() as session:
                        log = LogReader(start, end).read(session, self._access.lock)
                        state.departure = departure_in(log, name)
            self._bucket.write(INDEX_KEY, self._index)
        return [found for name in sorted(gone) if (found := states[name].departure)]

    def bequeath(self, table: TableName, heir: TableName) -> None:
        tables = self._load().tables
        # With no basis it starts over, from the partitions that it knows.
        tables[folder(*heir)] = replace(tables[folder(*table)], table=heir, basis="", batches=[])
        self._bucket.write(INDEX_KEY, self._index)

    def dismiss(self, table: TableName) -> None:
        self._load().tables.pop(folder(*table), None)
        self._bucket.write(INDEX_KEY, self._index)

    @cached_property
    def _installation(self) -> str:
        return self._server.read_installation()

    def _is_same_server(self, state: TableIndex) -> bool:
        known = {state.installation, self._installation} - {""}
        return state.server == self._server.identity and len(known) < 2

    def _load(self) -> ChangeIndex:
        with suppress(UnreadableError):
            self._index = self._bucket.read(INDEX_KEY, ChangeIndex) or self._index
        return self._index

    def _follow(self, layouts: Sequence[Layout]) -> None:
        end, is_settled = visible_end(self._server)
        waiting: dict[Position, list[Layout]] = {}
        marks = {}
        for layout in layouts:
            state = self._index.tables.get(folder(*layout.name))
            if state and state.position and self._is_same_server(state):
                waiting.setdefault(state.position, []).append(layout)
                marks[layout.name] = Marks(
                    prepared=state.prepared, renamed_columns=state.renamed_columns
                )
                if layout.locator and state.basis == self._basis(layout):
                    from migration_assets.sources.mysql.rows.batches import Collector

                    marks[layout.name].collector = Collector(layout, self._bucket)
        # Tables that lag catch up with the next ones, so that no stretch is read twice.
        reached = None
        while waiting:
            start = min(waiting, key=lambda position: position.order)
            group = waiting.pop(start)
            ahead = [p for p in waiting if start.order < p.order < end.order]
            goal = min(ahead, key=lambda position: position.order, default=end)
            try:
                position = self._read(start, goal, group, {t.name: marks[t.name] for t in group})
            except LogGoneError as error:
                _log.warning("%s Comparing checksums instead.", error)
                for layout in group:
                    del marks[layout.name]
            else:
                if goal is end:
                    reached = position
                else:
                    waiting.setdefault(position, []).extend(group)
        reached = reached or self._read(end, end, [], {})
        for layout in layouts:
            self._advance(layout, marks.get(layout.name), reached, is_settled=is_settled)

    def _read(
        self, start: Position, end: Position, layouts: list[Layout], marks: dict[TableName, Marks]
    ) -> Position:
        folds_case = self._server.variables["lower_case_table_names"] != "0"
        reader = LogReader(start, end)
        with self._server.session() as session:
            log = reader.read(session, self._access.lock)
            Marker(layouts, marks, folds_case=folds_case).read(log)
        return reader.position

    def _advance(
        self, layout: Layout, marks: Marks | None, end: Position, *, is_settled: bool
    ) -> None:
        """With no marks, anything may have happened."""
        state = self._index.tables.get(folder(*layout.name))
        if not state or not marks or state.basis != self._basis(layout):
            state = self._start_over(layout)
            marks = Marks(rewritten={EVERY}, renamed_columns=marks.renamed_columns if marks else [])
        state.renamed_columns = marks.renamed_columns[-_RENAMES_KEPT:]
        state.position, state.prepared = end, marks.prepared
        state.installation = self._installation or state.installation
        state.table = layout.name if layout.entry.syncs_rows else None
        state.is_missing, state.departure = False, None
        batches = marks.batches()
        now = int(time.time())
        pause = layout.entry.max_lag / 2 if layout.entry.syncs_rows else _FILTERED_SECONDS
        if self._access.is_filtered and now >= state.doubted_at + pause:
            # A check must not vouch for what only a comparison can show.
            state.doubted_at = now
            marks.rewritten.add(EVERY)
        token = short_hash(state.epoch, end.order, state.doubted_at)
        unsettled = {k: e.unsettled_since for k, e in state.partitions.items() if e.unsettled_since}
        for key, since in unsettled.items():
            entry = state.partitions[key]
            entry.changed = entry.rewritten = secrets.token_hex(8)
            entry.is_sure = False
            if is_settled or now - since > _LONGEST_COMMIT_SECONDS:
                entry.unsettled_since = 0
        if EVERY in marks.rewritten:
            found = list_partitions(self._server, layout.table, layout.partitioning, NO_LIMIT)
            for key in state.partitions.keys() | found.keys():
                old = state.partitions.get(key)
                state.partitions[key] = Entry(
                    changed=token,
                    rewritten=token,
                    rows=found.get(key, 0),
                    unkeyed_times=old.unkeyed_times if old else [],
                )
            changed = set(state.partitions)
        else:
            changed = marks.inserted.union(marks.rewritten, *(batch.keys for batch in batches))
            for key in changed:
                entry = state.partitions.setdefault(key, Entry(changed=token, rewritten=token))
                entry.changed, entry.is_sure = token, True
                entry.rewritten = token if key in marks.rewritten else entry.rewritten
        unkeyed = changed if EVERY in marks.rewritten else marks.rewritten
        # An image does not wait to be visible.
        for key in () if is_settled else unkeyed if layout.entry.skipped_changes else changed:
            state.partitions[key].unsettled_since = now
        for key in {*unkeyed, *marks.inserted, *unsettled} if layout.entry.syncs_rows else ():
            entry = state.partitions[key]
            entry.keyed_from, entry.unkeyed_times = end.order, _thinned(entry.unkeyed_times, now)
        self._keep_batches(layout, state, batches, end)

    def _keep_batches(
        self, layout: Layout, state: TableIndex, new: list[Batch], end: Position
    ) -> None:
        """One whose file is gone has been applied. If not, its partitions are compared."""
        if state.batches:
            files = [file.key for file in self._bucket.files(batches_folder(layout.name))]
            surplus = [] if layout.entry.skipped_changes else files[:-_BATCHES_KEPT]
            self._bucket.delete(surplus)
            state.drop_batches({*files} - {*surplus})
        state.batches += [replace(batch, end=end.order) for batch in new]

    def _poll(self, layout: Layout) -> None:
        state = self._index.tables.get(folder(*layout.name))
        has_lost_log = state and state.position and self._access.obstacle_for(layout)
        if not state or has_lost_log or state.basis != self._basis(layout):
            state = self._start_over(layout)
        found = poll(self._server, layout)
        if found is None:
            rows = list_partitions(self._server, layout.table, layout.partitioning, NO_LIMIT)
        else:
            rows = {key: checksum.rows for key, checksum in found.items()}
        state.add_unlogged(rows)
        for key, entry in state.partitions.items():
            entry.rows, entry.is_sure = rows.get(key, 0), False
            entry.rewritten = entry.rewritten or state.epoch
            entry.checksum = (
                secrets.token_hex(8) if found is None else checksum_text(found.get(key, EMPTY))
            )

    def _start_over(self, layout: Layout) -> TableIndex:
        """A partition that has lost all its rows meanwhile must still be listed, to be emptied."""
        old = self._index.tables.get(folder(*layout.name))
        known = {*(old.partitions if old else ()), *Exports(self._bucket, layout.name).partitions()}
        state = TableIndex(
            server=self._server.identity,
            basis=self._basis(layout),
            epoch=secrets.token_hex(8),
            position=None,
        )
        for key in filter(layout.partitioning.has_id, known):
            state.partitions[key] = Entry(changed="", rewritten="")
        self._index.tables[folder(*layout.name)] = state
        return state

    def _basis(self, layout: Layout) -> str:
        columns = [(c.name, c.declared, c.charset, c.is_raw) for c in layout.table.columns]
        policies = (layout.entry.zero_dates, layout.entry.out_of_range_dates)
        cascades = [(*c.parent, c.on_delete, c.on_update) for c in layout.cascades]
        skipped = layout.entry.skipped_changes
        logged = (
            [c.name for c in (layout.copied if skipped else ())],
            [c.name for c in layout.locator],
        )
        rows = [(skipped, logged)] if layout.entry.syncs_rows else []
        zone = layout.table.time_zone
        # A table that skips changes cannot be compared again, and would stop.
        zones = [] if zone == UTC_ZONE or skipped else [zone]
        return short_hash(columns, layout.partitioning.key(), policies, cascades, *rows, *zones)


def _thinned(times: list[int], now: int) -> list[int]:
    """With `now`. Those left out make a lag seem at most a fifth shorter than it is."""
    kept = [now]
    for moment, earlier in pairwise([*reversed(times), -math.inf]):
        if kept[-1] - earlier > (now - earlier) / 5 or earlier == -math.inf:
            kept.append(int(moment))
    return sorted(set(kept))
