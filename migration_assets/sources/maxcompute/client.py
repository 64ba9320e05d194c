"""pyodps with a deadline on every retry, and with none of its process-wide options touched."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from typing import Any
from xml.etree.ElementTree import ParseError, fromstring

import requests
from odps import ODPS, errors
from odps.accounts import CloudAccount, StsAccount
from odps.models import Projects, SQLTask
from odps.rest import RestClient
from odps.tunnel.instancetunnel import InstanceDownloadSession
from odps.tunnel.retry import NoRetryPolicy, TunnelRetryHandler
from odps.tunnel.tabletunnel import TableDownloadSession, TableTunnel
from odps.types import PartitionSpec

from migration_assets.config.maxcompute import MaxComputeSettings
from migration_assets.model.errors import (
    AccessError,
    CancelledError,
    MigrationError,
    TransientError,
    UnreachableError,
)
from migration_assets.model.table import TableName
from migration_assets.sources.maxcompute.failures import (
    DeadlineError,
    GoneError,
    Patience,
    RestartError,
    explain,
)

_CONNECT_SECONDS, _READ_SECONDS = 10, 120
_LONGEST_POLL = 5
_HINTS = {
    "odps.sql.allow.fullscan": "true",
    "odps.sql.type.system.odps2": "true",
    "odps.sql.decimal.odps2": "true",
    "odps.sql.type.json.enable": "true",
}


class _Rest(RestClient):  # type: ignore[misc]
    def __init__(self, *arguments: Any, owner: "Client", **options: Any) -> None:
        super().__init__(*arguments, **options, retry_enabled=False)
        self._owner = owner

    def request(self, url: str, method: str, stream: bool = False, **options: Any) -> Any:
        owner, patience = self._owner, self._owner.patience()
        longest = max(min(_READ_SECONDS, owner.settings.retry_deadline), _CONNECT_SECONDS)
        while True:
            owner.check_not_cancelled()
            try:
                options["timeout"] = (_CONNECT_SECONDS, longest)
                response = super().request(url, method, stream, **options)
                if "expectmarker" in (options.get("params") or ()):
                    _check_listing(response.content)
            except TransientError as error:
                patience.wait(error)
            except requests.exceptions.SSLError:
                raise AccessError(
                    f"The TLS handshake with {self.endpoint} failed. Check the URL, or name its "
                    "certificate's authority in REQUESTS_CA_BUNDLE."
                ) from None
            except requests.RequestException as error:
                raise UnreachableError(
                    f"No answer from MaxCompute at {self.endpoint} ({type(error).__name__}). "
                    "Check source.endpoint and source.tunnel_endpoint."
                ) from None
            except errors.BaseODPSError as error:
                if not isinstance(failure := explain(error), TransientError):
                    raise failure from None
                patience.wait(failure)
            else:
                with suppress(ValueError):
                    owner.clock = parsedate_to_datetime(
                        response.headers.get("Date", "")
                    ).timestamp()
                return response


def _check_listing(page: bytes) -> None:
    """pyodps would take any other XML document for the last page of a list with no items."""
    with suppress(ParseError):
        if fromstring(page).tag in ("Partitions", "Tables"):  # noqa: S314
            return
    raise TransientError(f"MaxCompute answered with {page[:80]!r} in place of a list.")


class _OneTry(TunnelRetryHandler):  # type: ignore[misc]
    """The sessions' own handler would retry throttled requests for ever."""

    def get_retry_policy(self, status_code: int | None) -> Any:
        return NoRetryPolicy()


class _TableSession(TableDownloadSession):  # type: ignore[misc]
    retry_handler = _OneTry()


class _ResultSession(InstanceDownloadSession):  # type: ignore[misc]
    retry_handler = _OneTry()


class Client:
    """Connects on first use. Safe across threads."""

    def __init__(self, settings: MaxComputeSettings, first_pause: float) -> None:
        self.settings, self._first_pause = settings, first_pause
        # One for each open download request, as the service counts them.
        self.shard_partitions = threading.Semaphore(settings.limits.concurrency)
        # The service's time, as of its last answer.
        self.clock = time.time()
        self._cancelled = threading.Event()

    def patience(self) -> Patience:
        return Patience(self.settings.retry_deadline, self._first_pause, self._cancelled)

    def cancel(self) -> None:
        self._cancelled.set()

    def check_not_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError("The run was cancelled.")

    def find_tunnel(self) -> str:
        return str(self._tunnel.tunnel_rest.endpoint)

    def table_names(self, project: str) -> list[TableName]:
        with self._understood():
            tables = self._odps.list_tables(project, schema=self.settings.default_schema)
            return [TableName(project, table.name) for table in tables]

    def has_table(self, name: TableName) -> bool:
        try:
            self.load_table(name)
        except GoneError:
            return False
        return True

    def load_table(self, name: TableName) -> Any:
        """pyodps's object, which otherwise keeps what it read before."""
        with self._understood():
            table = self._table(name)
            table.reload()
        return table

    def open_partition(self, name: TableName, values: Mapping[str, str]) -> Any:
        table = self._tunnel._get_tunnel_table(self._table(name), self.settings.default_schema)
        spec = PartitionSpec(dict(values)) if values else None
        own = self.settings
        try:
            create = partial(_TableSession, self._tunnel.tunnel_rest, table, spec)
            return self._ready(partial(create, quota_name=own.quota, timeout=own.retry_deadline))
        except requests.Timeout:
            raise DeadlineError(
                f"Tunnel took over {own.retry_deadline:g} s to prepare the download. Merge the "
                "table's small files, or raise source.retry_deadline."
            ) from None

    def open_result(self, sql: str) -> Any:
        """Runs a job, which is billed. Without `limit=False` a result may stop at 10,000 rows."""
        rest = self._tunnel.tunnel_rest
        instance = Projects(client=rest)[self.settings.project].instances[self.execute(sql)]
        quota = self.settings.quota
        return self._ready(partial(_ResultSession, rest, instance, limit=False, quota_name=quota))

    def execute(self, sql: str) -> str:
        """Returns the job's id once it has succeeded."""
        own, task = self.settings, SQLTask(query=sql)
        hints = _HINTS | ({"odps.sql.timezone": own.time_zone} if own.time_zone else {})
        if own.default_schema:
            hints |= {"odps.namespace.schema": "true", "odps.sql.allow.namespace.schema": "true"}
        # With `glob`, pyodps would add the time zone that other code in this process has chosen.
        task.update_sql_settings(hints, glob=False)
        instance, pause = self._odps.get_project().instances.create(task=task), 0.05
        try:
            while not instance.is_terminated(retry=False):
                self._cancelled.wait(pause := min(pause * 2, _LONGEST_POLL))
            instance.wait_for_success()
        except errors.BaseODPSError as error:
            raise explain(error) from None
        except MigrationError:
            self._stop(instance.id)
            raise
        # pyodps takes a job with no tasks for a success.
        if not instance.get_task_statuses():
            raise TransientError(f"MaxCompute does not say whether job {instance.id} succeeded.")
        return str(instance.id)

    def _ready(self, create: Callable[[], Any]) -> Any:
        """Creates a download session. Its row count means something only in status NORMAL."""
        patience = self.patience()
        try:
            session = create()
            while session.status is session.Status.Initiating:
                patience.wait("Tunnel is still preparing the download")
                session.reload()
        except (ValueError, AttributeError) as error:
            raise RestartError(f"Tunnel's answer is unknown: {str(error)[:200]}.") from None
        if session.status is not session.Status.Normal:
            status = getattr(session.status, "value", None)
            raise RestartError(f"Tunnel gives the download the status {status}.")
        if not (session.id and session.schema is not None and str(session.count).isdigit()):
            raise RestartError("Tunnel's answer lacks the download's id, columns or row count.")
        return session

    def _table(self, name: TableName) -> Any:
        return self._odps.get_table(name.table, name.database, self.settings.default_schema)

    @contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, SyntaxError, KeyError) as error:
            raise MigrationError(
                f"pyodps cannot read the answer from {self.settings.endpoint}: "
                f"{str(error)[:200]}. Check that source.endpoint is MaxCompute's, with its /api."
            ) from None

    def _stop(self, job: str) -> None:
        """Through a client that has not been cancelled: a job left running is still billed."""
        briefly = self.settings.model_copy(update={"retry_deadline": 1})
        with suppress(MigrationError):
            Client(briefly, self._first_pause)._odps.stop_instance(job)

    @cached_property
    def _odps(self) -> Any:
        own = self.settings
        keys = (own.access_key.get_secret_value(), own.secret_key.get_secret_value())
        token = own.security_token
        return ODPS(
            StsAccount(*keys, token.get_secret_value()) if token else CloudAccount(*keys),
            project=own.project,
            endpoint=own.endpoint,
            # Neither is used, and by default they are other hosts.
            logview_host=own.endpoint,
            catalog_endpoint=own.endpoint,
            rest_client_cls=_Rest,
            rest_client_kwargs={"owner": self},
            overwrite_global=False,
        )

    @cached_property
    def _tunnel(self) -> Any:
        own = self.settings
        tunnel = TableTunnel(self._odps, endpoint=own.tunnel_endpoint, quota_name=own.quota)
        endpoint = tunnel.tunnel_rest.endpoint
        tunnel._tunnel_rest = _Rest(self._odps.account, endpoint, own.project, owner=self)
        return tunnel
