"""What a deployment's workers are given, other than by the sensor."""

from collections.abc import Iterator

import dagster as dg

from migration_assets.config.patterns import exact_pattern
from migration_assets.model.table import TableName
from migration_assets.orchestration.jobs import Selection, run_config
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.snapshot import read_snapshot
from migration_assets.transfer.looking.shares import Piece, Share, pack


def spread_by_table(project: Project, schedule: dg.ScheduleDefinition) -> dg.ScheduleDefinition:
    """The same schedule, as several runs. Tables that share a target stay in one."""
    if not (deployment := project.settings.deployment):
        return schedule

    def requests(_: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest]:
        groups: dict[TableName, Share] = {}
        for name in read_snapshot(project).names:
            groups.setdefault(project.settings.target_of(name), {})[name] = []
        shares = pack([Piece(group, len(group)) for group in groups.values()], deployment.runs)
        # With no list of tables to go by, one run takes them all.
        for number, share in enumerate(shares or [{}]):
            due = {exact_pattern(table): keys for table, keys in sorted(share.items())}
            yield dg.RunRequest(str(number), run_config(schedule.job_name, Selection(due=due)))

    return dg.ScheduleDefinition(
        name=schedule.name,
        job=schedule.job,
        cron_schedule=schedule.cron_schedule,
        execution_timezone=schedule.execution_timezone,
        execution_fn=requests,
        description=schedule.description,
        default_status=schedule.default_status,
    )
