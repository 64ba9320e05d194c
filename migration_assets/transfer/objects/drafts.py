"""An object's definition as the target should have it, and what that rests on."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from migration_assets.clickhouse.object_mentions import Merged, Rewriter, Role
from migration_assets.clickhouse.object_text import (
    create_statement,
    doubtful_strings,
    with_global_joins,
)
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.sql_text import tokens
from migration_assets.config.patterns import NamePart, Pattern
from migration_assets.model.catalogue import Catalogue, SchemaObject
from migration_assets.model.plan import TablePlan
from migration_assets.model.secrets import redact
from migration_assets.model.table import TableName
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.objects.needs import expected_name

# A pattern that starts so cannot match a scratch table.
_ANCHORED = re.compile(r"\^[A-Za-z0-9](?![*?{])[^|]*")
_ANY = NamePart("*", is_wild=True)


@dataclass
class Draft:
    source: SchemaObject
    target: TableName
    hazard: str
    obstacle: str
    statement: str = ""
    # What follows AS in the functions that it calls, those that others call first.
    functions: dict[str, str] = field(default_factory=dict)
    # By the source's names: the tables and the objects that this migration brings.
    tables: set[TableName] = field(default_factory=set)
    objects: set[TableName] = field(default_factory=set)
    # What it does not bring, with the name that each would have on the target.
    others: dict[TableName, TableName] = field(default_factory=dict)
    # How often it names a table that only the target spreads over shards.
    newly_sharded: int = 0

    def masked(self, text: str) -> str:
        whole = " ".join((*self.functions.values(), self.statement))
        strings = doubtful_strings(whole, is_external=bool(self.hazard))
        for string in sorted(strings, key=len, reverse=True):
            text = text.replace(string, "'[hidden]'")
            if len(string) > 7:  # an error may repeat it without its quotes
                text = re.sub(rf"(?<![\w`]){re.escape(string[1:-1])}(?![\w`])", "[hidden]", text)
        return redact(text)


def function_statement(name: str, body: str) -> str:
    return f"CREATE FUNCTION IF NOT EXISTS {identifier(name)} AS {body}"


class Drafter:
    def __init__(
        self,
        migration: Migration,
        catalogue: Catalogue,
        plan_of: Callable[[TableName], TablePlan | None],
        *,
        spans_cluster: bool,
    ) -> None:
        self._migration, self._catalogue, self._plan_of = migration, catalogue, plan_of
        self._spans_cluster = spans_cluster
        self._databases = {name.database for name in catalogue.names}
        # The rows of a table under a Distributed one move under the latter's name.
        self._carriers = {table.stored_in: name for name, table in catalogue.tables.items()}
        self._carriers |= {name: name for name in (*catalogue.tables, *catalogue.problems)}
        self._listings: dict[NamePart, list[TableName]] = {}

    def draft(self, source: SchemaObject) -> Draft:
        target = self._migration.settings.target_of(source.name)
        draft = Draft(source, target, source.hazard, source.obstacle)
        if source.is_refreshable and self._spans_cluster:
            draft.obstacle = "every node would refresh it, and so repeat its rows"
        is_triggered = source.engine == "MaterializedView" and not source.is_refreshable
        body = self._rewritten(draft, source.body, is_triggered=is_triggered)
        if (
            source.kind == "VIEW"
            and draft.newly_sharded + len(draft.objects) > 1
            and self._spans_cluster
        ):
            body = with_global_joins(body)
        draft.statement = create_statement(source.kind, target, body)
        return draft

    def _rewritten(self, draft: Draft, sql: str, *, is_triggered: bool = False) -> str:
        rewriter = Rewriter(
            sql,
            draft.source.name.database,
            lambda name, role: self._rename(draft, name, role),
            lambda merged: self._remerge(draft, merged),
            is_triggered=is_triggered,
        )
        if rewriter.external and not draft.hazard:
            draft.hazard = f"a function of its reaches outside through {rewriter.external[0]}()"
        for name in sorted(rewriter.calls & self._catalogue.functions.keys()):
            if name not in draft.functions:
                draft.functions[name] = ""  # ends a circle of calls
                body = self._rewritten(draft, self._catalogue.functions[name])
                del draft.functions[name]
                draft.functions[name] = body
        return rewriter.text

    def _rename(
        self, draft: Draft, name: TableName, role: Role, merged: frozenset[TableName] = frozenset()
    ) -> TableName:
        if role is Role.PERHAPS and name.database not in self._databases:
            return name
        if name in self._carriers and role is not Role.FOLLOWS:
            return self._table(draft, name, role, merged)
        target = expected_name(self._migration.settings, name)
        if name in self._catalogue.objects:
            draft.objects.add(name)
        else:
            draft.others[name] = target
        if role in (Role.TRIGGER, Role.WRITES) and target == name and self._is_one_server:
            draft.hazard = draft.hazard or f"it would attach itself to the source's own {name}"
        return target

    def _table(
        self, draft: Draft, name: TableName, role: Role, merged: frozenset[TableName]
    ) -> TableName:
        carrier = self._carriers[name]
        draft.tables.add(carrier)
        if not (plan := self._plan_of(carrier)):
            return self._migration.settings.target_of(carrier)
        draft.obstacle = draft.obstacle or self._misfit(draft, plan, role, merged)
        draft.newly_sharded += name == carrier and not plan.source.cluster
        # A view on the local table sees each row once, by whichever way it was inserted.
        is_local = name != carrier or (role is Role.TRIGGER and not plan.source.cluster)
        return plan.target.stored_in if is_local and self._spans_cluster else plan.target.name

    def _misfit(
        self, draft: Draft, plan: TablePlan, role: Role, merged: frozenset[TableName]
    ) -> str:
        settings = self._migration.settings
        if plan.shared and role is not Role.WRITES:
            target = settings.target_of(plan.name)
            feeders = {n for n in self._catalogue.tables if settings.target_of(n) == target}
            if not feeders <= merged:
                return f"it reads {plan.name}, whose target holds other tables' rows too"
        if plan.target.cluster and plan.target.engine.name == "Join":
            return f"it uses the Join table {plan.name}, of which each node holds only a share"
        entry = settings.entry_for(plan.name)
        changed = {
            column.name
            for column in plan.source.columns
            if entry and (column.name in entry.rename or not entry.copies(column.name))
        }
        if used := changed and changed & {token.name for token in tokens(draft.source.body)}:
            return f"it uses column {min(used)} of {plan.name}, which is renamed or not copied"
        return ""

    def _remerge(self, draft: Draft, merged: Merged) -> Merged:
        """On the target the same pattern could miss a renamed table, or meet one's rows twice."""
        try:
            members = frozenset(self._members(merged)) - {draft.source.name}
        except re.error:
            members = frozenset()
        if not members or not merged.tables:
            draft.obstacle = draft.obstacle or "its Merge pattern matches no table that we can see"
            return merged
        targets = {self._rename(draft, name, Role.READS, members) for name in sorted(members)}
        databases = sorted({name.database for name in targets})
        tables = sorted({name.table for name in targets})
        if len(targets) != len(databases) * len(tables):
            draft.obstacle = draft.obstacle or "no one Merge pattern fits its tables' new names"
        if len(databases) > 1:
            return Merged(_one_of(databases), _one_of(tables), is_database_pattern=True)
        is_as_before = tables == sorted(name.table for name in members)
        if is_as_before and _ANCHORED.fullmatch(merged.tables):
            matched = {
                name
                for name in self._target_names - {draft.target}
                if name.database == databases[0] and re.search(merged.tables, name.table)
            }
            if matched <= targets:
                return Merged(databases[0], merged.tables)
        return Merged(databases[0], _one_of(tables))

    def _members(self, merged: Merged) -> list[TableName]:
        part = _ANY if merged.is_database_pattern else NamePart(merged.database, is_wild=False)
        if part not in self._listings:
            self._listings[part] = self._migration.source.list_tables([Pattern(part, _ANY)])
        return [
            name
            for name in self._listings[part]
            if re.search(merged.tables, name.table)
            and (not merged.is_database_pattern or re.search(merged.database, name.database))
        ]

    @cached_property
    def _target_names(self) -> set[TableName]:
        plans = filter(None, map(self._plan_of, self._catalogue.tables))
        names = {name for plan in plans for name in (plan.target.name, plan.target.stored_in)}
        return names | set(map(self._migration.settings.target_of, self._catalogue.objects))

    @cached_property
    def _is_one_server(self) -> bool:
        ours, theirs = self._migration.source_facts, self._migration.target_facts
        return not set(ours.names).isdisjoint(theirs.names)


def _one_of(names: list[str]) -> str:
    escaped = (re.sub(r"[\\.^$*+?()[\]{}|]", r"\\\g<0>", name) for name in names)
    return f"^({'|'.join(escaped)})$"
