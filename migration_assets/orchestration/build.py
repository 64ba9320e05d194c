"""A project as Dagster definitions."""

import dagster as dg

from migration_assets.orchestration.assets import source_asset, table_assets
from migration_assets.orchestration.freshness import freshness_check
from migration_assets.orchestration.jobs import build_jobs
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.schedules import load_schedules
from migration_assets.orchestration.sensors import freshness_sensor, verify_schedule
from migration_assets.orchestration.snapshot import current_snapshot


def build_definitions(project: Project) -> dg.Definitions:
    settings, jobs = project.settings, build_jobs(project)
    tables = [table for table in current_snapshot(project).tables if settings.entry_for(table.name)]
    cron = settings.refresh.verify_cron
    return dg.Definitions(
        assets=[
            build(project, table) for table in tables for build in (source_asset, table_assets)
        ],
        asset_checks=[
            freshness_check(project, t.name) for t in tables if project.syncs_rows(t.name)
        ],
        jobs=jobs.values(),
        sensors=[freshness_sensor(project, jobs["refresh"])] * (not settings.dry_run),
        schedules=[
            *load_schedules(project, jobs["refresh"]),
            *([verify_schedule(cron, jobs["verify"])] if cron else []),
        ],
        # The servers do the work, so a process for each step would only add its start-up.
        executor=dg.in_process_executor,
    )
