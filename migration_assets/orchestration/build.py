"""Migrations as Dagster definitions."""

from collections.abc import Sequence

import dagster as dg

from migration_assets.orchestration.assets import source_asset, table_assets
from migration_assets.orchestration.folder import refuse_clashes
from migration_assets.orchestration.freshness import freshness_check
from migration_assets.orchestration.jobs import build_jobs
from migration_assets.orchestration.notifying import failure_sensor
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.schedules import load_schedules, verify_schedules
from migration_assets.orchestration.sensors import freshness_sensor
from migration_assets.orchestration.snapshot import current_snapshot


def build_location(projects: Sequence[Project]) -> dg.Definitions:
    refuse_clashes(projects)
    return dg.Definitions.merge(*map(build_definitions, projects))


def build_definitions(project: Project) -> dg.Definitions:
    jobs, tables = build_jobs(project), current_snapshot(project).tables
    project.keys.refuse_clashes(table.name for table in tables)
    moved = [table_assets(project, table, len(tables)) for table in tables]
    sensors = [] if project.settings.dry_run else [freshness_sensor(project, jobs["refresh"])]
    if project.settings.notify.webhook:
        assets = {key for own in moved for key in own.keys}
        sensors.append(failure_sensor(project, {job.name for job in jobs.values()}, assets))
    return dg.Definitions(
        assets=[*(source_asset(project, table, len(tables)) for table in tables), *moved],
        asset_checks=[
            freshness_check(project, t.name) for t in tables if project.syncs_rows(t.name)
        ],
        jobs=jobs.values(),
        sensors=sensors,
        schedules=[
            *load_schedules(project, jobs["refresh"]),
            *verify_schedules(project, jobs["verify"]),
        ],
    )
