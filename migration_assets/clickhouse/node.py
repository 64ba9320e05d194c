"""Talks to one ClickHouse server, within the limits that the user set for it."""

import logging
import queue
import re
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from migration_assets.clickhouse.sql.quoting import identifier
from migration_assets.clickhouse.types import TYPE_SETTINGS
from migration_assets.config.servers import Address, ClickHouseSettings
from migration_assets.model.errors import (
    AccessError,
    CancelledError,
    MigrationError,
    TransientError,
    UnreachableError,
)
from migration_assets.model.secrets import redact

if TYPE_CHECKING:
    from clickhouse_connect.driver.client import Client

Row = Sequence[Any]
QuerySettings = Mapping[str, str | int]

_CONNECT_SECONDS = 10
# BACKUP is silent until it ends. TCP keep-alive notices a dead server.
_REPLY_SECONDS = 24 * 3600

# Both drivers log failed statements, which may hold keys. We report failures ourselves.
for _library in ("clickhouse_connect", "clickhouse_driver"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)


class StatementError(Exception):
    """A driver's failure, with the server's error code, or None if it gave no answer."""

    def __init__(self, code: int | None, message: str) -> None:
        super().__init__(message)
        self.code = code


class Transport(ABC):
    """A way to send statements to one server, from any thread."""

    def __init__(self, address: Address, settings: ClickHouseSettings, *, tls: bool) -> None:
        self._address, self._settings, self._tls = address, settings, tls

    @abstractmethod
    def send(self, sql: str, settings: QuerySettings, query_id: str, *, read: bool) -> list[Row]:
        """Runs a statement, and returns its rows if `read`. Raises StatementError."""

    @abstractmethod
    def close_idle(self) -> None:
        """Closes the connections that are not in use."""


class HttpTransport(Transport):
    """The HTTP protocol, through clickhouse-connect."""

    @cached_property
    def _client(self) -> "Client":
        import clickhouse_connect
        from clickhouse_connect.driver import httputil

        ca_file = self._settings.ca_file
        pool = httputil.get_pool_manager(
            maxsize=4 * self._settings.limits.concurrency,
            verify=self._settings.verify,
            ca_cert=str(ca_file) if ca_file else None,
        )
        return clickhouse_connect.get_client(
            host=self._address.host,
            port=self._address.port,
            interface="https" if self._tls else "http",
            username=self._settings.user,
            password=self._settings.password.get_secret_value(),
            pool_mgr=pool,
            autogenerate_session_id=False,
            compress=False,
            query_retries=0,
            connect_timeout=_CONNECT_SECONDS,
            send_receive_timeout=_REPLY_SECONDS,
            client_name="migration-assets",
        )

    def send(self, sql: str, settings: QuerySettings, query_id: str, *, read: bool) -> list[Row]:
        from clickhouse_connect.driver.exceptions import ClickHouseError
        from urllib3.exceptions import HTTPError

        # An error late in a streamed reply would follow a 200.
        options = {**settings, "query_id": query_id, "wait_end_of_query": 1}
        try:
            if read:
                return list(self._client.query(sql, settings=options).result_rows)
            self._client.command(sql, settings=options)
        except (ClickHouseError, HTTPError, OSError) as error:
            raise StatementError(getattr(error, "code", None), str(error)) from None
        return []

    def close_idle(self) -> None:
        if "_client" in vars(self):
            self._client.close_connections()


class NativeTransport(Transport):
    """The native protocol, through a pool of clickhouse-driver's connections."""

    def __init__(self, address: Address, settings: ClickHouseSettings, *, tls: bool) -> None:
        super().__init__(address, settings, tls=tls)
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def _take_client(self) -> Any:
        from clickhouse_driver import Client

        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return Client(
                host=self._address.host,
                port=self._address.port,
                user=self._settings.user,
                password=self._settings.password.get_secret_value(),
                secure=self._tls,
                verify=self._settings.verify,
                ca_certs=self._settings.ca_file,
                connect_timeout=_CONNECT_SECONDS,
                send_receive_timeout=_REPLY_SECONDS,
                tcp_keepalive=True,
                client_name="migration-assets",
            )

    def send(self, sql: str, settings: QuerySettings, query_id: str, *, read: bool) -> list[Row]:
        from clickhouse_driver.errors import Error, ServerException

        client = self._take_client()
        try:
            rows = client.execute(sql, settings=dict(settings), query_id=query_id)
        except ServerException as error:
            raise StatementError(error.code, error.message.split("Stack trace:")[0]) from None
        except (Error, OSError, EOFError) as error:
            raise StatementError(None, str(error)) from None
        self._idle.put(client)
        return list(rows) if read else []

    def close_idle(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._idle.get_nowait().disconnect()


_LOGIN_CODES = {192, 193, 194, 195, 516}
_GRANT_CODES = {164, 291, 497}
_MEMORY_LIMIT, _S3_ERROR = 241, 499
_TRANSIENT_CODES = {
    159: "TIMEOUT_EXCEEDED",
    202: "TOO_MANY_SIMULTANEOUS_QUERIES",
    203: "NO_FREE_CONNECTION",
    209: "SOCKET_TIMEOUT",
    210: "NETWORK_ERROR",
    216: "QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING",
    236: "ABORTED",
    242: "TABLE_IS_READ_ONLY",
    252: "TOO_MANY_PARTS",
    279: "ALL_CONNECTION_TRIES_FAILED",
    319: "UNKNOWN_STATUS_OF_INSERT",
    384: "PART_IS_TEMPORARILY_LOCKED",
    394: "QUERY_WAS_CANCELLED",
    439: "CANNOT_SCHEDULE_TASK",
    473: "DEADLOCK_AVOIDED",
    517: "CANNOT_ASSIGN_ALTER",
    745: "SERVER_OVERLOADED",
    999: "KEEPER_EXCEPTION",
    1000: "POCO_EXCEPTION",
}
_S3_REFUSAL = re.compile(
    r"code: 40[0134]|Access ?Denied|NoSuch(Key|Bucket)|InvalidAccessKey|SignatureDoesNot"
    r"|does not exist|RESOURCE_NOT_FOUND",
    re.IGNORECASE,
)
_NOISE = re.compile(
    r"^.*?DB::Exception: |\s*\(version [^\n]*|\s*\(for url [^)]*\)|:? Expected one of:.*", re.DOTALL
)
# A syntax error echoes the statement cut at any byte, where a secret no longer matches whole.
_ECHOED_CALL = re.compile(r"\b(s3|S3|CnchS3)\('.*", re.DOTALL)
_MAX_MESSAGE = 900


def explain(error: StatementError, server: str) -> MigrationError:
    """Turns a driver's failure into the error that the user sees, with no secret in it."""
    text = _NOISE.sub("", redact(str(error))).strip().rstrip(".")
    if error.code == 62:
        text = _ECHOED_CALL.sub(r"\1(...)", text)
    text = text[:_MAX_MESSAGE]
    if error.code is None:
        return _no_answer(text, server)
    if error.code in _LOGIN_CODES:
        return AccessError(f"The {server} refused the login. Check its user and password.")
    if error.code in _GRANT_CODES:
        return AccessError(f"The user lacks a grant on the {server}: {text}")
    if error.code == _MEMORY_LIMIT:
        kind = TransientError if "total" in text else MigrationError
        return kind(f"The {server} ran out of memory: {text}. Lower its limits.concurrency.")
    # The next try gets new temporary keys.
    is_refusal = _S3_REFUSAL.search(text) and "ExpiredToken" not in text
    passing_s3_fault = error.code == _S3_ERROR and not is_refusal
    kind = TransientError if error.code in _TRANSIENT_CODES or passing_s3_fault else MigrationError
    return kind(f"The {server} says: {text}")


def _no_answer(text: str, server: str) -> MigrationError:
    if "CERTIFICATE_VERIFY_FAILED" in text or "certificate verify failed" in text:
        return AccessError(
            f"The TLS certificate of the {server} is not trusted, or is for another host name. "
            "Set ca_file to the certificate of its authority."
        )
    if "is for clickhouse-client program" in text:
        return AccessError(
            f"The {server} speaks the native protocol on that port. Set `protocol: native`, "
            "or give its HTTP port."
        )
    cause = re.search(r"\[(?:Errno -?\d+|SSL[^\]]*)\] ([^'\"(]+)", text)
    return UnreachableError(
        f"No answer from the {server} ({cause[1].strip() if cause else text}). "
        "Check that it is up, and its host, port, protocol and secure."
    )


NO_UUID = "00000000-0000-0000-0000-000000000000"
# A condition on system.tables. Listing a database of another engine could reach another server.
IN_LOCAL_DATABASES = (
    "database IN (SELECT name FROM system.databases "
    "WHERE engine IN ('Atomic', 'Ordinary', 'Replicated', 'Shared'))"
)

_OVERFLOW_MODES = ("read", "result", "timeout", "set", "join", "group_by", "sort", "distinct")

# A user's profile must not be able to cut, cache, reorder or reinterpret what we read and write.
PINNED_SETTINGS: QuerySettings = {
    **TYPE_SETTINGS,
    **{f"{kind}_overflow_mode": "throw" for kind in _OVERFLOW_MODES},
    "read_overflow_mode_leaf": "throw",
    "limit": 0,
    "offset": 0,
    "final": 0,
    "use_query_cache": 0,
    "apply_deleted_mask": 1,
    "apply_patch_parts": 1,
    "apply_mutations_on_fly": 0,
    "enable_parallel_replicas": 0,
    "allow_experimental_parallel_reading_from_replicas": 0,
    "use_skip_indexes_if_final": 0,
    "optimize_move_to_prewhere_if_final": 0,
    "async_insert": 0,
    "insert_deduplicate": 0,
    "insert_null_as_default": 0,
    "optimize_on_insert": 0,
    "data_type_default_nullable": 0,
    "flatten_nested": 0,
    "aggregate_functions_null_for_empty": 0,
    "empty_result_for_aggregation_by_empty_set": 0,
    "join_use_nulls": 0,
    "use_hive_partitioning": 0,
    "s3_ignore_file_doesnt_exist": 0,
    "s3_skip_empty_files": 0,
    "use_cache_for_count_from_files": 0,
}
_DEFAULT_SETTINGS: QuerySettings = {
    "force_index_by_date": 0,
    "force_primary_key": 0,
    # The servers' own hundreds of tries would hide an outage for half an hour.
    "s3_retry_attempts": 8,
    "backup_restore_s3_retry_attempts": 8,
    # Keeps proxies from closing a connection that looks idle.
    "http_headers_progress_interval_ms": 30_000,
}
_BANDWIDTH_SETTINGS = (
    "max_remote_read_network_bandwidth",
    "max_remote_write_network_bandwidth",
    "max_backup_bandwidth",
)


class Node:
    """One server. Every statement gets the user's limits and the pinned settings."""

    def __init__(
        self, role: str, address: Address, settings: ClickHouseSettings, *, native: bool, tls: bool
    ) -> None:
        self.role, self.address = role, address
        self._settings = settings
        kind = NativeTransport if native else HttpTransport
        self._transport: Transport = kind(address, settings, tls=tls)
        self._places = threading.BoundedSemaphore(settings.limits.concurrency)
        self._running: set[str] = set()
        self._granted: set[str] = set()
        self._cancelled = threading.Event()

    def __str__(self) -> str:
        return f"{self.role} {self.address}"

    def rows(
        self, sql: str, settings: QuerySettings | None = None, *, heavy: bool = False
    ) -> list[Row]:
        """Runs a query. A heavy one waits for a place under `limits.concurrency`."""
        with self._running_as(None, heavy=heavy) as query_id:
            return self._send(sql, self._usable(settings), query_id, read=True)

    def execute(
        self,
        sql: str,
        settings: QuerySettings | None = None,
        *,
        heavy: bool = False,
        displacing: str | None = None,
    ) -> None:
        """Runs a statement. Those with one `displacing` id stop each other, whoever sent them."""
        if displacing:
            settings = {**(settings or {}), "replace_running_query": 1}
        with self._running_as(displacing, heavy=heavy) as query_id:
            self._send(sql, self._usable(settings), query_id, read=False)

    def cancel(self) -> None:
        """Stops our heavy statements. Taking over a query's id needs no grant, unlike KILL."""
        self._cancelled.set()
        for query_id in list(self._running):
            with suppress(MigrationError):
                self._send("SELECT 1", {"replace_running_query": 1}, query_id, read=True)
        self._transport.close_idle()

    def has_grant(self, grant: str) -> bool:
        """Returns whether our user has a grant, or True if the server is too old to tell."""
        if grant in self._granted or self.version < (24, 11):
            return True
        if is_granted := bool(int(self.rows(f"CHECK GRANT {grant}")[0][0])):
            self._granted.add(grant)
        return is_granted

    def grant_statement(self, grant: str) -> str:
        """Returns the statement that gives our user a grant, such as `SELECT ON a.b`."""
        return f"GRANT {grant} TO {identifier(self._settings.user)};"

    def knows_setting(self, name: str) -> bool:
        """Returns whether the server has the setting and lets our user change it."""
        return name in self._changeable

    @cached_property
    def version(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self._about[0].split(".")[:3])

    @property
    def time_zone(self) -> str:
        return str(self._about[1])

    @cached_property
    def identity(self) -> str:
        """Identifies the server, however it is addressed."""
        _, _, server_uuid, host_name, port = self._about
        return f"{host_name}:{port}" if server_uuid == NO_UUID else str(server_uuid)

    @cached_property
    def _about(self) -> Row:
        return self.rows(
            "SELECT version(), timezone(), toString(serverUUID()), hostName(), tcpPort()"
        )[0]

    @cached_property
    def _changeable(self) -> frozenset[str]:
        sql = "SELECT name FROM system.settings WHERE NOT readonly AND NOT is_obsolete"
        return frozenset(row[0] for row in self._send(sql, {}, str(uuid.uuid4()), read=True))

    @cached_property
    def _limits(self) -> QuerySettings:
        limits, caps = self._settings.limits, dict[str, int]()
        if limits.threads:
            caps |= {"max_threads": limits.threads, "max_insert_threads": limits.threads}
        if limits.memory:
            caps["max_memory_usage"] = max(1, limits.memory // limits.concurrency)
        if limits.bandwidth:
            caps |= dict.fromkeys(
                _BANDWIDTH_SETTINGS, max(1, limits.bandwidth // limits.concurrency)
            )
        return caps

    def _usable(self, settings: QuerySettings | None) -> QuerySettings:
        merged = {
            **_DEFAULT_SETTINGS,
            **self._settings.query_settings,
            **self._limits,
            **(settings or {}),
            **PINNED_SETTINGS,
        }
        return {name: value for name, value in merged.items() if name in self._changeable}

    @contextmanager
    def _running_as(self, query_id: str | None, *, heavy: bool) -> Iterator[str]:
        query_id = query_id or f"migration-{uuid.uuid4()}"
        with self._places if heavy else nullcontext():
            try:
                if heavy:
                    self._running.add(query_id)
                    if self._cancelled.is_set():
                        raise CancelledError("The run was cancelled.")
                yield query_id
            finally:
                self._running.discard(query_id)

    def _send(self, sql: str, settings: QuerySettings, query_id: str, *, read: bool) -> list[Row]:
        try:
            return self._transport.send(sql, settings, query_id, read=read)
        except StatementError as error:
            failure = explain(error, str(self))
        # Raised out here so that the driver's error, which may hold keys, is not chained to it.
        raise CancelledError("The run was cancelled.") if self._cancelled.is_set() else failure
