"""The body of every op: its work, inside its pools and under the webhook's eye."""

from collections.abc import Iterator

import dagster as dg

from migration_assets.orchestration.execution import Locate, Operation, execute
from migration_assets.orchestration.notifying import notifying
from migration_assets.orchestration.pools import target_slot
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.record.events import Event


def step(
    context: dg.OpExecutionContext,
    project: Project,
    locate: Locate,
    operation: Operation,
    *,
    verifies: bool,
) -> Iterator[Event]:
    with target_slot(project, context):
        events = execute(context, project, locate, operation, verifies=verifies)
        yield from notifying(project, context, events)
