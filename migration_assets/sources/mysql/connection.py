"""Sessions on the server, never more at once than `limits.concurrency`."""

import re
import select
import socket
import ssl
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import pymysql
from pymysql.constants import COMMAND

from migration_assets.config.mysql import MySqlSettings
from migration_assets.model.errors import CancelledError
from migration_assets.model.table import TableName
from migration_assets.sources.mysql.failures import explain
from migration_assets.sources.mysql.quoting import identifier, literal, literals

Row = tuple[Any, ...]

UTC_ZONE = "+00:00"

_GREETING_SECONDS = 10
_NAMES_OF_UTC = ("UTC", "Etc/UTC", UTC_ZONE)
# A server's defaults must not be able to cut, pad, shift or reinterpret what we read.
_SET_UP = (
    # The driver sets autocommit only if the greeting shows it off, and init_connect runs later.
    (
        "SET NAMES utf8mb4, autocommit = 1, completion_type = 'NO_CHAIN', timestamp = DEFAULT, "
        "sql_mode = '', sql_select_limit = 18446744073709551615, sql_big_selects = 1, "
        "sql_auto_is_null = 0, sql_quote_show_create = 1, sql_buffer_result = 0, "
        "max_sort_length = 1024, wait_timeout = 28800, net_read_timeout = 3600, "
        "net_write_timeout = 3600, @line = _binary ''"
    ),
    "COMMIT",
    "UNLOCK TABLES",
    "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
)
# Only some servers have these.
_OPTIONAL_SETTINGS = {
    "query_cache_type": "OFF",
    "use_secondary_engine": "OFF",
    "wsrep_dirty_reads": "OFF",
    "show_gipk_in_create_table_and_information_schema": "ON",
    "max_execution_time": "0",
    "max_statement_time": "0",
    "information_schema_stats_expiry": "0",
    "idle_transaction_timeout": "0",
    "idle_readonly_transaction_timeout": "0",
    "skip_replication": "0",
    "system_versioning_asof": "DEFAULT",
}


class Connection(pymysql.Connection):
    def _create_ssl_ctx(self, given: object) -> ssl.SSLContext:
        """Optional TLS checks no certificate, yet PyMySQL would spend 40 ms loading every CA."""
        if given:
            return super()._create_ssl_ctx(given)  # type: ignore[misc, no-any-return]
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


class Session:
    """The only user of PyMySQL's private socket."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.id: int = connection.thread_id()
        # Raw bytes leave the driver out of step with the server.
        self.is_reusable = True
        # The zone that it had when it was opened, and the one that we last gave it.
        self.default_zone = self._zone = ""

    def use_time_zone(self, zone: str) -> None:
        if zone != self._zone:
            self.rows(f"SET time_zone = {literal(zone)}")
            self._zone = zone

    def rows(self, sql: str) -> list[Row]:
        with self._connection.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall())

    def records(self, sql: str) -> list[dict[str, Any]]:
        """Returns each row by its columns' names, in lower case."""
        with self._connection.cursor() as cursor:
            cursor.execute(sql)
            names = [column[0].lower() for column in cursor.description or ()]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def table_definition(self, name: TableName) -> str:
        """Returns SHOW CREATE TABLE, in which a binary default is bytes that need not be text."""
        self._connection.use_unicode = False
        try:
            [(_, definition, *_)] = self.rows(f"SHOW CREATE TABLE {identifier(*name)}")
        finally:
            self._connection.use_unicode = True
        return bytes(definition).decode(errors="replace")

    def value(self, sql: str) -> Any:
        return self.rows(sql)[0][0]

    def named(self, sql: str) -> dict[str, str]:
        """Of SHOW VARIABLES or SHOW STATUS."""
        return {name.lower(): value for name, value in self.rows(sql)}

    def send(self, payload: bytes, command: int = COMMAND.COM_QUERY) -> None:
        self.is_reusable = False
        self._connection._execute_command(command, payload)

    def receive(self, size: int) -> bytes:
        """Whatever has arrived, up to `size` bytes."""
        data: bytes = self._connection._rfile.read1(size)
        if not data:
            raise ConnectionResetError("it closed the connection")
        return data

    def has_data_within(self, seconds: float) -> bool:
        return bool(select.select([self._connection._sock], [], [], seconds)[0])

    def wait_without_limit(self) -> None:
        self._connection._read_timeout = None

    def interrupt(self) -> None:
        with suppress(OSError, AttributeError):
            socket.socket.shutdown(self._connection._sock, socket.SHUT_RDWR)

    def close(self) -> None:
        with suppress(pymysql.Error):
            self._connection.close()


class Server:
    def __init__(self, settings: MySqlSettings) -> None:
        self.settings = settings
        self._places = threading.BoundedSemaphore(settings.limits.concurrency)
        self._idle: list[Session] = []
        self._busy: set[Session] = set()
        self._cancelled = threading.Event()
        self._constants: dict[str, list[Row]] = {}
        weakref.finalize(self, _close_all, self._idle)

    def __str__(self) -> str:
        return f"source {self.settings.address}"

    @contextmanager
    def session(self, time_zone: str = UTC_ZONE) -> Iterator[Session]:
        """Waits for a place, so do not open one inside another."""
        with self._places, self._explained():
            self._check_not_cancelled()
            try:
                session = self._idle.pop()
            except IndexError:
                session = self._connect()
            self._busy.add(session)
            try:
                self._check_not_cancelled()
                session.use_time_zone(time_zone)
                yield session
            except BaseException:
                session.is_reusable = False
                raise
            finally:
                self._busy.discard(session)
                if session.is_reusable:
                    self._idle.append(session)
                else:
                    session.close()

    def rows(self, sql: str, time_zone: str = UTC_ZONE) -> list[Row]:
        with self.session(time_zone) as session:
            return session.rows(sql)

    def constant_rows(self, sql: str) -> list[Row]:
        """Runs a query in the default time zone, once."""
        if sql not in self._constants:
            self._constants[sql] = self.rows(sql, self.time_zone)
        return self._constants[sql]

    def status(self, *names: str) -> dict[str, str]:
        """Returns those of these global status variables that the server has."""
        with self.session() as session:
            return session.named(f"SHOW GLOBAL STATUS WHERE Variable_name IN {literals(names)}")

    def grant(self, privileges: str, on: str = "*.*") -> str:
        """Returns the statement that gives our user these privileges."""
        user, _, host = self.rows("SELECT CURRENT_USER()")[0][0].rpartition("@")
        return f"GRANT {privileges} ON {on} TO {identifier(user)}@{identifier(host)};"

    def cancel(self) -> None:
        self._cancelled.set()
        busy = list(self._busy)
        for session in busy:
            session.interrupt()
        # A scan that sends nothing would not notice that we have gone.
        for session in busy:
            with suppress(pymysql.Error, OSError):
                killer = self._connect()
                killer.rows(f"KILL {session.id}")
                killer.close()

    @cached_property
    def variables(self) -> dict[str, str]:
        return {name.lower(): value for name, value in self.rows("SHOW GLOBAL VARIABLES")}

    @cached_property
    def time_zone(self) -> str:
        """The zone of a session that sets none: the global one, unless init_connect changes it."""
        with self.session() as session:
            zone = session.default_zone
        name = self.variables["system_time_zone"] if zone == "SYSTEM" else zone
        return UTC_ZONE if name in _NAMES_OF_UTC else zone

    @property
    def is_mariadb(self) -> bool:
        return "mariadb" in self.variables["version"].lower()

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.variables["version"])[:3]))

    @property
    def identity(self) -> str:
        """The same however the server is addressed."""
        names = ("server_uuid",) if "server_uuid" in self.variables else ("hostname", "port")
        return "/".join(self.variables[name] for name in ("server_id", *names))

    def read_installation(self) -> str:
        """Reads what tells this data folder from a new one on the same host, if anything."""
        if not self.is_mariadb:
            return str(self.rows("SELECT @@server_uuid")[0][0])
        rows = self.rows(
            "SELECT CONCAT_WS('/', @@hostname, UNIX_TIMESTAMP(create_time)) "
            "FROM information_schema.tables WHERE table_schema = 'mysql' AND table_name = 'db'"
        )
        return str(rows[0][0]) if rows else ""

    def _connect(self) -> Session:
        settings = self.settings
        session = Session(
            Connection(
                host=settings.address.host,
                port=settings.address.port,
                user=settings.user,
                password=settings.password.get_secret_value().encode(),
                charset="utf8mb4",
                autocommit=True,
                read_timeout=_GREETING_SECONDS,
                ssl=self._tls,
                ssl_disabled=settings.secure is False,
                program_name="migration-assets",
            )
        )
        for sql in _SET_UP:
            session.rows(sql)
        known = session.named(
            f"SHOW VARIABLES WHERE Variable_name IN {literals([*_OPTIONAL_SETTINGS, 'time_zone'])}"
        )
        session.default_zone = known.pop("time_zone")
        session.rows("SET " + ", ".join(f"{name} = {_OPTIONAL_SETTINGS[name]}" for name in known))
        session.wait_without_limit()
        return session

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        if not (self.settings.secure or self.settings.ca_file):
            return None
        context = ssl.create_default_context(cafile=self.settings.ca_file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # MySQL's own certificates fail it.
        if not self.settings.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (pymysql.Error, ConnectionError, TimeoutError, ssl.SSLError) as error:
            self._check_not_cancelled()
            _close_all(self._idle)  # Whatever ended this session may have ended those.
            is_coded = isinstance(error, pymysql.Error) and len(error.args) > 1
            code, text = error.args[:2] if is_coded else (0, error)
            raise explain(code, str(text), str(self)) from None

    def _check_not_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError("The run was cancelled.") from None


def _close_all(sessions: list[Session]) -> None:
    with suppress(IndexError):
        while True:
            sessions.pop().close()
