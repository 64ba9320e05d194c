"""Sorts the service's errors, adds the remedy, and bounds the waiting."""

import random
import threading
import time
from typing import Any

from migration_assets.model.errors import (
    AccessError,
    CancelledError,
    MigrationError,
    TransientError,
)

_LOGIN_CODES = {
    "Unauthorized",
    "AuthorizationRequired",
    "SignatureNotMatch",
    "AccessKeyIdNotFound",
    "AuthenticationRequestExpired",
}
_GRANT_CODES = {"NoPermission", "AccessDenied"}
_RESTART_CODES = {"StatusConflict", "TableModified", "DataVersionError"}
_BUSY_CODES = {"RequestQuotaExceeded", "SlotExceeded", "QPSExceeded", "FlowExceeded"}
_BUSY_STATUSES = {308, 408, 429, *range(500, 600)}
_REMEDIES = {
    "NoSuchProject": "Check source.project, and that source.endpoint is in its region.",
    "QuotaNotExist": "Check source.quota.",
    "RequestTimeTooSkewed": "Correct this machine's clock.",
    "MethodNotAllowed": "If Tunnel cannot download this kind of table, set `read_by_sql: true`.",
    "SchemaModified": "The next run takes up the new columns.",
}
_MAX_MESSAGE = 600
_LONGEST_PAUSE = 30


class GoneError(MigrationError):
    """No such table or partition."""


class RestartError(MigrationError):
    """The download has expired or its data has changed. Another has its own order of rows."""


class DeadlineError(MigrationError):
    """Terminal, because more tries would make the deadline mean nothing."""


class RefusedError(MigrationError):
    """The service will not do what was asked."""


def explain(error: Any) -> MigrationError:
    """Of one of pyodps's errors."""
    code = error.code or type(error).__name__
    names = {code, type(error).__name__}
    cause = " ".join(str(error.args[0]).split())[:_MAX_MESSAGE].rstrip(".")
    request = f" (request {error.request_id})" if error.request_id else ""
    text = f"MaxCompute says {code}: {cause}{request}. {_REMEDIES.get(code, '')}".strip()
    if names & _LOGIN_CODES or error.status_code == 401:
        return AccessError(f"{text} Check source.access_key and source.secret_key.")
    if names & _GRANT_CODES:
        return AccessError(f"{text} The account needs Describe, Select and Download on the table.")
    if names & _RESTART_CODES:
        return RestartError(text)
    if names & _BUSY_CODES or error.status_code in _BUSY_STATUSES:
        return TransientError(text)
    is_gone = error.code in ("NoSuchObject", "NoSuchTable", "NoSuchPartition")
    return (GoneError if is_gone else RefusedError)(text)


class Patience:
    """Growing pauses between tries, until a deadline that starts with the first failure."""

    def __init__(self, deadline: float, first_pause: float, cancelled: threading.Event) -> None:
        self._deadline, self._first_pause, self._cancelled = deadline, first_pause, cancelled
        self.renew()

    def renew(self) -> None:
        self._pause = max(self._first_pause, 0.01)
        self._ends_at: float | None = None

    def wait(self, cause: object) -> None:
        self._ends_at = self._ends_at or time.monotonic() + self._deadline
        if (left := self._ends_at - time.monotonic()) <= 0:
            raise DeadlineError(
                f"Gave up after {self._deadline:g} s with no progress. {str(cause).rstrip('.')}. "
                "Lower source.limits.concurrency, set source.quota, or raise "
                "source.retry_deadline."
            )
        if self._cancelled.wait(min(self._pause * random.uniform(1, 1.5), left)):  # noqa: S311
            raise CancelledError("The run was cancelled.")
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
