"""What every op and asset does around its work."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import dagster as dg

from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.outcome import Failed, Notice, Outcome, Verified
from migration_assets.orchestration.events import Event, events_of
from migration_assets.orchestration.liveness import beating, run_tags
from migration_assets.orchestration.notifying import notifying
from migration_assets.orchestration.pools import target_slot
from migration_assets.orchestration.project import Project
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.seals import locate_unsealed

Locate = Callable[[Migration], tuple[Catalogue, Scope]]
Operation = Callable[[Migration, Catalogue, Scope, StateStore], Iterator[list[Outcome]]]

_SHOWN_FAULTS = 5


def step(
    context: dg.OpExecutionContext,
    project: Project,
    locate: Locate,
    operation: Operation,
    *,
    verifies: bool,
) -> Iterator[Event]:
    """Runs an operation as a Dagster step: in its pools, with a heartbeat and the webhook."""
    with target_slot(project, context):
        events = _execute(context, project, locate, operation, verifies=verifies)
        yield from notifying(project, context, events)


def _execute(
    context: dg.OpExecutionContext,
    project: Project,
    locate: Locate,
    operation: Operation,
    *,
    verifies: bool,
) -> Iterator[Event]:
    """Reports everything that finishes, and only then fails if anything did."""
    migration, faults = Migration(project.settings), list[str]()
    state_store = project.state_store(context.instance)
    try:
        if project.settings.dry_run and not verifies:
            raise UsageError("Nothing moves while dry_run (dryrun or debug in an INI file) is set.")
        catalogue, scope, sealed = (
            (*locate(migration), []) if verifies else locate_unsealed(migration, locate)
        )
        with beating(context.instance, context.run_id, run_tags(project.id, scope.tables)):
            for outcomes in chain[Sequence[Outcome]](
                [sealed], operation(migration, catalogue, scope, state_store)
            ):
                yield from events_of(context, project, outcomes)
                project.listener.on_outcomes(outcomes)
                faults += _faults_in(_judged(context, outcomes), verifies=verifies)
    except MigrationError as error:
        project.listener.on_stop(error)
        faults.insert(0, str(error))
    finally:
        migration.cancel()
    if faults:
        more = [f"... and {len(faults) - _SHOWN_FAULTS:,} more"] if faults[_SHOWN_FAULTS:] else []
        raise dg.Failure("\n".join(faults[:_SHOWN_FAULTS] + more), allow_retries=False)


def _judged(context: dg.OpExecutionContext, outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
    """Leaves out changes in flight under a schedule, which always finds a CDC table moving."""
    if "dagster/schedule_name" not in context.run_tags:
        return outcomes
    return [o for o in outcomes if not (isinstance(o, Verified) and o.verdict == "in flight")]


def _faults_in(outcomes: Sequence[Outcome], *, verifies: bool) -> list[str]:
    """Lists what fails the step. Rows that only the target has fail `verify` alone."""
    faults = []
    for outcome in outcomes:
        if isinstance(outcome, Failed):
            faults.append(f"{outcome.subject}: {outcome.message}")
        elif isinstance(outcome, Verified) and outcome.verdict != "equal":
            faults.append(
                f"{outcome.plan.name} [{outcome.partition.key}]: {outcome.verdict}: "
                f"{outcome.comparison}"
            )
        elif isinstance(outcome, Notice) and outcome.is_difference and verifies:
            faults.append(f"{outcome.table}: {outcome.message}")
    return faults
