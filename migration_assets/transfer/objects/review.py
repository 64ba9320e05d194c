"""Where each view, dictionary and other object stands on the target, in dependency order."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from migration_assets.clickhouse.object_text import HIDDEN
from migration_assets.clickhouse.quoting import identifier
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.table import Table, TableName
from migration_assets.targets.objects import ObjectHost, Present
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.objects.drafts import Draft, Drafter, function_statement
from migration_assets.transfer.objects.needs import expected_name, needs_of
from migration_assets.transfer.planning.survey import Survey


class State(StrEnum):
    EXISTS = "exists"
    DUE = "due"
    WAITING = "waiting"
    LEFT_OUT = "left out"
    FAILED = "failed"


@dataclass(frozen=True)
class Verdict:
    state: State
    reason: str = ""


class Review:
    """`act` is called for each object that is due, after those that it needs."""

    def __init__(
        self,
        migration: Migration,
        host: ObjectHost,
        catalogue: Catalogue,
        found: Survey,
        *,
        is_loaded: Callable[[TableName], bool],
        is_wanted: Callable[[TableName], bool],
        act: Callable[[Draft, list[str]], None] = lambda _draft, _statements: None,
    ) -> None:
        self._settings, self._host, self._catalogue = migration.settings, host, catalogue
        self._is_loaded, self._is_wanted, self._act = is_loaded, is_wanted, act
        plans = {plan.name: plan for state in found.targets for plan in state.plans}
        drafter = Drafter(migration, catalogue, plans.get, spans_cluster=host.spans_cluster)
        self.drafts = {name: drafter.draft(source) for name, source in catalogue.objects.items()}
        drafts = self.drafts.values()
        self._present = host.find({n for d in drafts for n in (d.target, *d.others.values())})
        self._verdicts: dict[TableName, Verdict] = {}
        self._hazards: dict[TableName, str] = {}

    def verdict(self, name: TableName) -> Verdict:
        if name not in self._verdicts:
            self._verdicts[name] = Verdict(State.LEFT_OUT, "its definition leads back to itself")
            draft = self.drafts[name]
            try:
                verdict = self._judge(draft)
                if verdict.state is State.DUE:
                    self._act(draft, self.statements(draft))
            except TransientError as error:
                raise type(error)(draft.masked(str(error))) from None
            except MigrationError as error:
                verdict = Verdict(State.FAILED, draft.masked(str(error)))
            self._verdicts[name] = verdict
        return self._verdicts[name]

    def statements(self, draft: Draft) -> list[str]:
        absent = [
            function_statement(name, body)
            for name, body in draft.functions.items()
            if not _is_everywhere(self._functions.get(name))
        ]
        return [*absent, draft.statement]

    def lack_of(self, table: Table) -> str:
        """Why the table's own definition cannot be used on the target yet; empty if it can."""
        needs = {name: expected_name(self._settings, name) for name in sorted(needs_of(table))}
        present = self._host.find(set(needs.values()))
        for name, target in needs.items():
            why = "it is not among `tables`"
            if name in self._catalogue.tables:
                why = "" if self._is_loaded(name) else "it is not loaded yet"
            elif name in self.drafts:
                why = self.verdict(name).reason
            if why and not _is_everywhere(present.get(target)):
                return (
                    f"Its definition uses {name}, which the target lacks: {why}. Once {target} "
                    "exists there, run again; or list the column in exclude_columns."
                )
        return ""

    def _judge(self, draft: Draft) -> Verdict:
        present = self._present.get(draft.target)
        needed = {other: self.verdict(other) for other in sorted(draft.objects)}
        refusal = self._refusal(draft)
        if refusal:
            return (
                Verdict(State.EXISTS)
                if _is_everywhere(present)
                else Verdict(State.LEFT_OUT, refusal)
            )
        unloaded = [table for table in sorted(draft.tables) if not self._is_loaded(table)]
        if present and not unloaded:
            self._check_same(draft, present)
            self._check_functions(draft)
        if _is_everywhere(present):
            return Verdict(State.EXISTS)
        return self._judge_absent(draft, needed, unloaded)

    def _judge_absent(
        self, draft: Draft, needed: dict[TableName, Verdict], unloaded: list[TableName]
    ) -> Verdict:
        for other, target in draft.others.items():
            if not _is_everywhere(self._present.get(target)):
                why = self._catalogue.skipped.get(other, "it is not among `tables`")
                return Verdict(State.LEFT_OUT, f"it needs {other}, which the target lacks: {why}")
        for other, verdict in needed.items():
            if verdict.state is State.LEFT_OUT:
                return Verdict(State.LEFT_OUT, f"it needs {other}, which is left out")
            if verdict.state not in (State.EXISTS, State.DUE):
                return Verdict(State.WAITING, f"it needs {other}, which is not in place")
        if unloaded:
            return Verdict(State.WAITING, f"it needs {unloaded[0]}, which is not fully loaded")
        if not self._is_wanted(draft.source.name):
            return Verdict(State.WAITING, "this run does not cover it")
        self._check_functions(draft)
        return Verdict(State.DUE)

    def _refusal(self, draft: Draft) -> str:
        """A view on a queue is what starts to drain it, so a hazard passes to its readers."""
        external = [
            *(name for name in sorted(draft.objects) if self._hazards.get(name)),
            *(
                n
                for n, t in draft.others.items()
                if t in self._present and self._present[t].is_external
            ),
        ]
        hazard = draft.hazard or "".join(f"it uses {n}, which is external" for n in external[:1])
        self._hazards[draft.source.name] = hazard
        entry = self._settings.entry_for(draft.source.name)
        if hazard and not draft.obstacle and not (entry and entry.create_external):
            return f"{hazard}. Set `create_external: true` on its entry to create it"
        return draft.obstacle

    def _check_same(self, draft: Draft, present: Present) -> None:
        # What the target hides cannot be compared.
        texts = [text for text in present.texts if not (draft.hazard and HIDDEN in text)]
        if not all(self._host.is_same(draft.statement, text) for text in texts):
            raise MigrationError(
                f"The target has another definition of {draft.target}, which is kept. To take the "
                f"source's, drop {identifier(*draft.target)} there; otherwise list it in `exclude`."
            )

    def _check_functions(self, draft: Draft) -> None:
        for name, body in draft.functions.items():
            texts: Collection[str] = self._functions[name].texts if name in self._functions else ()
            wanted = function_statement(name, body)
            if not all(self._host.is_same(wanted, function_statement(name, t)) for t in texts):
                raise MigrationError(
                    f"It calls the function {name}, which the target defines differently. "
                    "Drop or rename the target's function."
                )

    @cached_property
    def _functions(self) -> dict[str, Present]:
        return self._host.functions()


def _is_everywhere(present: Present | None) -> bool:
    return present is not None and present.is_everywhere
