"""Creates views, dictionaries and other definitions, once their data has arrived."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from migration_assets.load.driver import move
from migration_assets.load.job import Work
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError
from migration_assets.model.outcome import Failed, Notice, Outcome
from migration_assets.model.table import TableName
from migration_assets.plan.discovery import needs_of
from migration_assets.plan.objects import Draft, Review, State, stale_views, whole_catalogue
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.survey import Record, Records, Survey, survey
from migration_assets.targets.capabilities import ObjectHost

_NO_HOST = "this kind of target takes no ClickHouse views, dictionaries or other such objects"


@dataclass(frozen=True)
class ObjectPreview:
    """What `plan` shows of one object."""

    name: str
    target: str
    engine: str
    exists: bool
    ddl: list[str]
    notes: list[str]


@dataclass
class ObjectsPreview:
    """What `plan` shows of all the objects in scope."""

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
    """Loads tables and creates objects in turns, since a table may need a dictionary first."""
    host = ObjectHost.optional(migration.target)
    names = [name for name in catalogue.objects if scope.is_whole(name)]
    skipped = {name: why for name, why in catalogue.skipped.items() if scope.is_whole(name)}
    if host is None:
        yield from move(migration, works)
        yield [_left_out(*item) for item in (skipped | dict.fromkeys(names, _NO_HOST)).items()]
        return
    held = [w for w in works if w.state.plan.statements and needs_of(w.state.plan.source)]
    ready = [work for work in works if not any(work is other for other in held)]
    created, outcomes = list[Outcome](), list[Outcome]()

    def create(draft: Draft, statements: list[str]) -> None:
        host.create(draft.target.database, statements)
        message = f"Created {draft.source.kind.lower()} {draft.target}."
        created.append(Notice(draft.source.name, " ".join((message, *draft.source.notes))))

    def create_what_is_due() -> tuple[list[Outcome], list[str]]:
        """Returns why the other objects were not created, and what each held table still lacks."""
        found, is_wanted = survey(migration, catalogue, catalogue.tables), scope.is_whole
        loaded = _loaded(found, state_store.records(list(found.partitions))).__contains__
        review = Review(
            migration, host, catalogue, found, is_loaded=loaded, is_wanted=is_wanted, act=create
        )
        return [*_not_created(review, names)], [review.lack_of(w.state.plan.source) for w in held]

    while True:
        yield from move(migration, ready)
        if not (names or held):
            break
        catalogue = whole_catalogue(migration, catalogue)
        outcomes, lacks = migration.retrying(create_what_is_due)
        yield created
        created = []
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
    """Says what will become of each object, once the tables in scope have loaded."""
    names = [name for name in catalogue.objects if name in scope.tables]
    if not (host := ObjectHost.optional(migration.target)):
        return ObjectsPreview(not_migrated={str(name): _NO_HOST for name in names})
    plans = [plan for state in found.targets for plan in state.plans if plan.name in scope.tables]
    result = ObjectsPreview(warnings=stale_views(migration, host, catalogue, plans))
    held = [plan.source for plan in plans if plan.statements and needs_of(plan.source)]
    if not (names or held):
        return result
    whole = survey(migration, catalogue, catalogue.tables)
    loaded = _loaded(whole, state_store.records(list(whole.partitions)))
    loaded |= {plan.name for plan in plans if scope.is_whole(plan.name)}
    loaded -= found.problems.keys()
    review = Review(
        migration, host, catalogue, whole, is_loaded=loaded.__contains__, is_wanted=scope.is_whole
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
    """Returns the objects that a run could create now. `found` covers the whole catalogue."""
    names = [name for name in catalogue.objects if is_followed(name)]
    # Objects need every replica to answer. The refresh of tables must not wait for that.
    with suppress(MigrationError):
        if names and (host := ObjectHost.optional(migration.target)):
            loaded = _loaded(found, records).__contains__
            review = Review(
                migration, host, catalogue, found, is_loaded=loaded, is_wanted=is_followed
            )
            return [name for name in names if review.verdict(name).state is State.DUE]
    return []


def _not_created(review: Review, names: Collection[TableName]) -> Iterator[Outcome]:
    for name in names:
        verdict = review.verdict(name)
        if verdict.state is State.FAILED:
            yield Failed(name, (), verdict.reason, cause="schema")
        elif verdict.state is State.LEFT_OUT:
            yield _left_out(name, verdict.reason)
        elif verdict.state is State.WAITING:
            yield Notice(name, f"Not created yet: {verdict.reason}.")


def _loaded(found: Survey, records: Records) -> set[TableName]:
    """Returns the tables whose partitions have all arrived once. A busy table is never fresh."""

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
