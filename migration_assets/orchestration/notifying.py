"""Tells a webhook of failed runs and checks. Its URL is a secret, and is never quoted."""

import html
import json
import logging
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from http.client import HTTPException

import dagster as dg

from migration_assets.model.secrets import redact
from migration_assets.orchestration.events import Event
from migration_assets.orchestration.liveness import PROJECT_TAG
from migration_assets.orchestration.project import Project

_NOTIFIED_TAG = ".dagster/migration_notified"
_TIMEOUT_SECONDS = 10
_MOST_CHECKS = 20
_MOST_CHARACTERS = 2000


def notifying(
    project: Project, context: dg.OpExecutionContext, events: Iterator[Event]
) -> Iterator[Event]:
    """Passes a step's events on, and tells the webhook if it fails. Needs no daemon."""
    failed: list[dg.AssetCheckEvaluation] = []
    try:
        for event in events:
            if isinstance(event, dg.AssetCheckEvaluation) and _is_error(event):
                failed.append(event)
            yield event
    except Exception as error:
        reason = error.description if isinstance(error, dg.Failure) else repr(error)
        if _post(project, context.log, reason or "", failed, context.run):
            context.instance.add_run_tags(context.run_id, {_NOTIFIED_TAG: "true"})
        raise


def failure_sensor(
    project: Project, jobs: set[str], assets: set[dg.AssetKey]
) -> dg.SensorDefinition:
    """Builds the sensor that tells the webhook of runs that could not tell it themselves."""

    @dg.run_failure_sensor(
        name=project.named("notify_of_failures"),
        description="Tells the webhook of runs that died, or that could not reach it themselves.",
        # A command's runs belong to no code location.
        monitor_all_code_locations=True,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def notify(context: dg.RunFailureSensorContext) -> None:
        run = context.dagster_run
        if _NOTIFIED_TAG in run.tags:
            return
        # A run carries our tags only once it has begun its work.
        seems_ours = run.job_name in jobs or not assets.isdisjoint(run.asset_selection or ())
        if run.tags.get(PROJECT_TAG, seems_ours and project.id) == project.id:
            reason = "\n".join(map(_reason, context.get_step_failure_events()))
            _post(project, context.log, reason or context.failure_event.message or "", [], run)

    return notify


def notify_of_new_failures(
    project: Project, context: dg.SensorEvaluationContext, checks: Sequence[dg.AssetCheckEvaluation]
) -> None:
    """Tells the webhook of the sensor's checks that turn red. Call it before storing them."""
    if project.settings.notify.webhook and (failed := list(filter(_is_error, checks))):
        storage = context.instance.event_log_storage
        last = storage.get_latest_asset_check_execution_by_key([c.asset_check_key for c in failed])
        known = {key for key, record in last.items() if record.status.value == "FAILED"}
        if new := [check for check in failed if check.asset_check_key not in known]:
            reason = "\n".join(f"{c.asset_key.to_user_string()}: {c.description}" for c in new)
            _post(project, context.log, reason, new, None)


def _reason(step_failure: dg.DagsterEvent) -> str:
    data = step_failure.step_failure_data
    if data.user_failure_data:
        return data.user_failure_data.description or ""
    return data.error.message if data.error else ""


def _is_error(check: dg.AssetCheckEvaluation) -> bool:
    return not check.passed and check.severity is dg.AssetCheckSeverity.ERROR


def _post(
    project: Project,
    log: logging.Logger,
    reason: str,
    checks: Sequence[dg.AssetCheckEvaluation],
    run: dg.DagsterRun | None,
) -> bool:
    """Posts a failure to the webhook, and returns whether it arrived."""
    if not (webhook := project.settings.notify.webhook):
        return False
    reason, what = redact(reason)[:_MOST_CHARACTERS], "check" if checks else "run"
    body = {
        "format": 1,
        "event": f"{what}_failed",
        "migration": project.name,
        # Slack and its kin show this field, and would obey a <mention> in it.
        "text": html.escape(f"Migration {project.name}: a {what} failed.\n{reason}", quote=False),
        "reason": reason,
        "job": run and run.job_name,
        "run_id": run and run.run_id,
        "failed_checks": len(checks),
        "checks": [
            {"asset": c.asset_key.to_user_string(), "check": c.check_name, "partition": c.partition}
            for c in checks[:_MOST_CHECKS]
        ],
    }
    request = urllib.request.Request(  # noqa: S310 - the settings allow only http and https
        webhook.get_secret_value(), json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        problem = f"it answered {error.code}"
    except (OSError, HTTPException, ValueError) as error:
        problem = type(getattr(error, "reason", error)).__name__
    else:
        return True
    message = f"The webhook was not told of this failure ({problem}). Check notify.webhook."
    log.warning(message)
    project.listener.on_warning(message)
    return False


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """One would turn the POST into a GET with no body, and look like a success."""

    def redirect_request(self, *_: object) -> None:
        return None
