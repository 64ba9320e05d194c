"""Sessions on the server, never more at once than `limits.concurrency`, and their errors."""

import re
import ssl
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import pymysql

from migration_assets.model.errors import (
    AccessError,
    CancelledError,
    MigrationError,
    TransientError,
    UnreachableError,
)
from migration_assets.model.table import TableName
from migration_assets.sources.mysql.quoting import identifier, joined, literal, literals
from migration_assets.sources.mysql.settings import MySqlSettings
from migration_assets.sources.mysql.wire import LINE_END, Link, read_lines
from migration_assets.sources.sql.database import UTC_ZONE, LogGoneError, Row, Server, Session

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

_LOGIN_CODES = {1045, 1130, 1698, 1820, 1862, 3118, 4151}
# MySQL answers XA RECOVER with 1401, a fatal error in the branch, if the user lacks its grant.
_GRANT_CODES = {1044, 1142, 1143, 1227, 1401}
_NO_ANSWER_CODES = {0, 1053, 1927, 2003, 2006, 2013, 2014, 4031}
_TRANSIENT_CODES = {
    1040: "too many connections",
    1203: "too many connections for the user",
    1205: "lock wait timeout",
    1213: "deadlock",
    1226: "the user's resource limit",
    1317: "killed",
    1412: "the table's definition has changed",
}
_TLS_REQUIRED, _NO_TLS, _LOG_UNREADABLE = 3159, 2026, 1236
_MAX_MESSAGE = 600


class _Connection(pymysql.Connection):
    def _create_ssl_ctx(self, given: object) -> ssl.SSLContext:
        """Optional TLS checks no certificate, yet PyMySQL would spend 40 ms loading every CA."""
        if given:
            return super()._create_ssl_ctx(given)  # type: ignore[misc, no-any-return]
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


class MySqlSession(Link, Session):
    """One connection, with our settings applied."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self.id: int = connection.thread_id()
        # The zone that it had when it was opened, and the one that we last gave it.
        self.default_zone = self._zone = ""

    def rows(self, sql: str) -> list[Row]:
        with self._connection.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall())

    def stream(self, fields: Sequence[str], rows: str) -> Iterator[bytes]:
        return read_lines(self, f"SELECT CONCAT({joined(fields)}, {literal(LINE_END)}) {rows}")

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        self.rows("START TRANSACTION WITH CONSISTENT SNAPSHOT")
        yield  # After an error the session is closed, which ends the transaction.
        self.rows("ROLLBACK")

    def use_time_zone(self, zone: str) -> None:
        """Sets the session's time zone, unless it has that one already."""
        if zone != self._zone:
            self.rows(f"SET time_zone = {literal(zone)}")
            self._zone = zone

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

    def named(self, sql: str) -> dict[str, str]:
        """Returns the values of SHOW VARIABLES or SHOW STATUS by their names, in lower case."""
        return {name.lower(): value for name, value in self.rows(sql)}

    def close(self) -> None:
        """Closes the connection, even if it is broken."""
        with suppress(pymysql.Error):
            self._connection.close()


class MySqlClient(Server):
    """One MySQL or MariaDB server."""

    kind = "mysql"

    def __init__(self, settings: MySqlSettings) -> None:
        self.settings, self.concurrency = settings, settings.limits.concurrency
        self._places = threading.BoundedSemaphore(self.concurrency)
        self._idle: list[MySqlSession] = []
        self._busy: set[MySqlSession] = set()
        self._cancelled = threading.Event()
        self._constants: dict[str, list[Row]] = {}
        weakref.finalize(self, _close_all, self._idle)

    def __str__(self) -> str:
        return f"source {self.settings.address}"

    @contextmanager
    def session(self, time_zone: str = UTC_ZONE) -> Iterator[MySqlSession]:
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
        names = ("server_uuid",) if "server_uuid" in self.variables else ("hostname", "port")
        return "/".join(self.variables[name] for name in ("server_id", *names))

    def read_installation(self) -> str:
        if not self.is_mariadb:
            return str(self.rows("SELECT @@server_uuid")[0][0])
        rows = self.rows(
            "SELECT CONCAT_WS('/', @@hostname, UNIX_TIMESTAMP(create_time)) "
            "FROM information_schema.tables WHERE table_schema = 'mysql' AND table_name = 'db'"
        )
        return str(rows[0][0]) if rows else ""

    def _connect(self) -> MySqlSession:
        settings = self.settings
        session = MySqlSession(
            _Connection(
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
            raise _explain(code, str(text), str(self)) from None

    def _check_not_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError("The run was cancelled.") from None


def _close_all(sessions: list[MySqlSession]) -> None:
    with suppress(IndexError):
        while True:
            sessions.pop().close()


def _explain(code: int, text: str, server: str) -> MigrationError:
    """Sorts one of MySQL's errors into terminal or transient, and adds the remedy."""
    text = text[:_MAX_MESSAGE].rstrip(".")
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return AccessError(
            f"The TLS certificate of the {server} is not trusted, or is for another host name. "
            "Set ca_file to the certificate of its authority."
        )
    if code in (_TLS_REQUIRED, _NO_TLS):
        return AccessError(f"The {server} and source.secure disagree about TLS: {text}.")
    if code in _LOGIN_CODES:
        return AccessError(
            f"The {server} refused the login. Check its user and password, and whether it requires "
            "TLS."
        )
    if code in _GRANT_CODES:
        return AccessError(f"The user lacks a grant on the {server}: {text}.")
    if code in _NO_ANSWER_CODES:
        return UnreachableError(
            f"No answer from the {server} ({text}). Check that it is up, and its host and port."
        )
    kind = TransientError if code in _TRANSIENT_CODES else MigrationError
    return (LogGoneError if code == _LOG_UNREADABLE else kind)(f"The {server} says: {text}.")
