"""Dagster's run launchers, telling its run monitor what only our heartbeat shows.

Celery reports a task as started for ever once its machine has gone. Both launchers take the run
of a command, which they did not launch, for a lost one.
"""

from collections.abc import Callable

import dagster as dg
from dagster._core.launcher import CheckRunHealthResult, WorkerStatus
from dagster_celery.launcher import CeleryRunLauncher
from dagster_k8s import K8sRunLauncher

from migration_assets.orchestration.liveness import GONE, has_heartbeat, is_alive

Check = Callable[[dg.DagsterRun], CheckRunHealthResult]


class CeleryLauncher(CeleryRunLauncher):  # type: ignore[misc]
    """The Celery launcher, which also notices a worker whose machine has gone."""

    def check_run_worker_health(self, run: dg.DagsterRun) -> CheckRunHealthResult:
        """Judges a run by its heartbeat, if it has one."""
        return _health(self._instance, run, super().check_run_worker_health)

    def terminate(self, run_id: str) -> bool:
        """Marks a run as cancelling and stops it. Unmarked, it would fail and be retried."""
        run = self._instance.get_run_by_id(run_id)
        if not run or run.is_finished or not run.job_code_origin:
            return False
        self._instance.report_run_canceling(run)
        return bool(super().terminate(run_id))


class KubernetesLauncher(K8sRunLauncher):  # type: ignore[misc]
    """The Kubernetes launcher, which leaves a command's own runs alone while they work."""

    def check_run_worker_health(self, run: dg.DagsterRun) -> CheckRunHealthResult:
        """Judges a run by its heartbeat, if it has one."""
        return _health(self._instance, run, super().check_run_worker_health)


def _health(instance: dg.DagsterInstance, run: dg.DagsterRun, stock: Check) -> CheckRunHealthResult:
    if run.job_code_origin and not has_heartbeat(run):
        return stock(run)
    record = instance.get_run_record_by_id(run.run_id)
    if record and is_alive(instance, record):
        return CheckRunHealthResult(WorkerStatus.RUNNING)
    return CheckRunHealthResult(WorkerStatus.FAILED, GONE)
