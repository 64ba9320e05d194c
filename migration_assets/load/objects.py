"""Views, dictionaries and other definitions, created once their data has arrived."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from migration_assets.load.driver import Work, move
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError
from migration_assets.model.outcome import Failed, Notice, Outcome
from migration_assets.model.table import TableName
from migration_assets.plan.dependencies import needs_of
from migration_assets.plan.objects import Draft, Review, State, stale_views, whole_catalogue
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.survey import Record, Survey, survey
from migration_assets.targets.base import ObjectHost

Records = Mapping[TableName, Mapping[str, Record]]

_NO_HOST = "this kind of target takes no ClickHouse views, dictionaries or other such objects"


@dataclass(frozen=True)
class ObjectPreview:
    name: str
    target: str
    engine: str
    exists: bool
    ddl: list[str]
    notes: list[str]


@dataclass
class ObjectsPreview:
    objects: list[ObjectPreview] = field(default_factory=list)
    not_migrated: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    warnings: list[Notice] = field(default_factory=list)


def move_with_objects(
    migration: Migration,
    catalogue: Catalogue,
    scope: Scope,
    state_store: StateStore,
    works: Sequence[Work],
) -> Iterator[list[Outcome]]:
    """A table whose columns need a dictionary follows it, as that follows its own table."""
    host = migration.target.objects()
    names = [name for name in catalogue.objects if scope.is_whole(name)]
    skipped = {name: why for name, why in catalogue.skipped.items() if scope.is_whole(name)}
    if host is None:
        yield from move(migration, works)
        yield [_left_out(*item) for item in (skipped | dict.fromkeys(names, _NO_HOST)).items()]
        return
    held = [w for w in works if w.state.plan.statements and needs_of(w.state.plan.source)]
    ready = [work for work in works if not any(work is other for other in held)]
    outcomes: list[Outcome] = []
    while True:
        yield from move(migration, ready)
        if not (names or held):
            break
        catalogue = whole_catalogue(migration, catalogue)
        look = _Pass(migration, host, catalogue, scope, state_store)
        created, outcomes, lacks = look.run(names, held)
        yield created
        ready = [work for work, lack in zip(held, lacks, strict=True) if not lack]
        if not ready:
            outcomes += [
                Failed(name, tuple(request.partitions), lack, cause="schema")
                for work, lack in zip(held, lacks, strict=True)
                for name, request in work.requests.items()
            ]
            break
        held = [work for work, lack in zip(held, lacks, strict=True) if lack]
    plans = [plan for work in works for plan in work.state.plans]
    stale = migration.retrying(lambda: stale_views(migration, host, catalogue, plans))
    yield [*outcomes, *(_left_out(*item) for item in skipped.items()), *stale]


def preview_objects(
    migration: Migration, catalogue: Catalogue, scope: Scope, state_store: StateStore, found: Survey
) -> ObjectsPreview:
    """As things will stand once the tables in scope have loaded."""
    names = [name for name in catalogue.objects if name in scope.tables]
    if not (host := migration.target.objects()):
        return ObjectsPreview(not_migrated={str(name): _NO_HOST for name in names})
    plans = [plan for state in found.targets for plan in state.plans if plan.name in scope.tables]
    result = ObjectsPreview(warnings=stale_views(migration, host, catalogue, plans))
    held = [plan.source for plan in plans if plan.statements and needs_of(plan.source)]
    if not (names or held):
        return result
    everything = survey(migration, catalogue, catalogue.tables)
    loaded = _loaded(everything, state_store.records(list(everything.partitions)))
    loaded |= {plan.name for plan in plans if scope.is_whole(plan.name)}
    loaded -= found.problems.keys()
    review = Review(
        migration,
        host,
        catalogue,
        everything,
        is_loaded=loaded.__contains__,
        is_wanted=scope.is_whole,
    )
    for name in names:
        draft, verdict = review.drafts[name], review.verdict(name)
        if verdict.state is State.FAILED:
            result.problems[str(name)] = verdict.reason
        elif verdict.state in (State.LEFT_OUT, State.WAITING):
            result.not_migrated[str(name)] = verdict.reason
        else:
            exists = verdict.state is State.EXISTS
            ddl = [] if exists else [draft.masked(text) for text in review.statements(draft)]
            notes = [] if exists else list(draft.source.notes)
            result.objects.append(
                ObjectPreview(str(name), str(draft.target), draft.source.engine, exists, ddl, notes)
            )
    result.problems |= {str(table.name): lack for table in held if (lack := review.lack_of(table))}
    return result


def due_objects(
    migration: Migration,
    catalogue: Catalogue,
    found: Survey,
    records: Records,
    is_followed: Callable[[TableName], bool],
) -> list[TableName]:
    """Those that a run could create now. `found` covers the whole catalogue."""
    names = [name for name in catalogue.objects if is_followed(name)]
    # Objects need every replica to answer. The refresh of tables must not wait for that.
    with suppress(MigrationError):
        if names and (host := migration.target.objects()):
            loaded = _loaded(found, records).__contains__
            review = Review(
                migration, host, catalogue, found, is_loaded=loaded, is_wanted=is_followed
            )
            return [name for name in names if review.verdict(name).state is State.DUE]
    return []


@dataclass
class _Pass:
    """Creates what can be created as things stand."""

    migration: Migration
    host: ObjectHost
    catalogue: Catalogue
    scope: Scope
    state_store: StateStore
    created: list[Outcome] = field(default_factory=list)

    def run(
        self, names: Collection[TableName], held: Sequence[Work]
    ) -> tuple[list[Outcome], list[Outcome], list[str]]:
        """What it created, what it did not, and what each held table still lacks."""

        def attempt() -> tuple[list[Outcome], list[Outcome], list[str]]:
            review = self._review()
            others: list[Outcome] = []
            for name in names:
                verdict = review.verdict(name)
                if verdict.state is State.FAILED:
                    others.append(Failed(name, (), verdict.reason, cause="schema"))
                elif verdict.state is State.LEFT_OUT:
                    others.append(_left_out(name, verdict.reason))
                elif verdict.state is State.WAITING:
                    others.append(Notice(name, f"Not created yet: {verdict.reason}."))
            return self.created, others, [review.lack_of(w.state.plan.source) for w in held]

        return self.migration.retrying(attempt)

    def _review(self) -> Review:
        found = survey(self.migration, self.catalogue, self.catalogue.tables)
        loaded = _loaded(found, self.state_store.records(list(found.partitions)))
        return Review(
            self.migration,
            self.host,
            self.catalogue,
            found,
            is_loaded=loaded.__contains__,
            is_wanted=self.scope.is_whole,
            act=self._create,
        )

    def _create(self, draft: Draft, statements: list[str]) -> None:
        self.host.create(draft.target.database, statements)
        message = f"Created {draft.source.kind.lower()} {draft.target}."
        self.created.append(Notice(draft.source.name, " ".join((message, *draft.source.notes))))


def _loaded(found: Survey, records: Records) -> set[TableName]:
    """Every partition has arrived once. It need not be fresh: a busy table never is."""

    def has_arrived(table: TableName, key: str) -> bool:
        record = records.get(table, {}).get(key, Record())
        return bool(record.partition) and not record.failed

    return {
        plan.name
        for state in found.targets
        for plan in state.plans
        if plan.target.uuid
        and all(has_arrived(plan.name, p.key) for p in state.partitions[plan.name].values())
    }


def _left_out(name: TableName, reason: str) -> Notice:
    return Notice(name, f"Not migrated: {reason}.")
