"""Speeds up Dagster's SQLite and PostgreSQL event logs by keeping their connections open.

Dagster logs in again for each statement, which costs many times as much as the statement.

Dagster builds a new engine for each event, which costs several times as much as storing it.
The files are the same, so the stock storage reads and writes them too.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any

import dagster as dg
import sqlalchemy as db
from alembic.config import Config
from alembic.script import ScriptDirectory
from dagster._core.storage.event_log.sqlite.sqlite_event_log import (
    INDEX_SHARD_NAME,
    SqliteEventLogStorage,
)
from dagster._core.storage.sqlite import SQLITE_BUSY_TIMEOUT_SECONDS

# For the life of the process, which opens the instance anew at each tick of the sensor.
_engines: dict[str, db.Engine] = {}


def pool_connections(log: Any) -> None:
    """Gives a PostgreSQL event log a connection pool. Leaves any other log as it is."""
    if not (url := getattr(log, "postgres_url", None)) or log._engine is _engines.get(url):
        return
    if url not in _engines:
        from dagster_postgres.utils import create_pg_engine

        # The ping lets a run outlive a restart of the server, as it does with no pool.
        _engines[url] = create_pg_engine(
            url, log._token_provider, isolation_level="AUTOCOMMIT", pool_size=2, pool_pre_ping=True
        )
    log._engine = _engines[url]
    log.has_table = cache(log.has_table)


_OPEN_SHARDS = 4
_load_scripts_anew = ScriptDirectory.from_config
_scripts: dict[str | None, ScriptDirectory] = {}


def keep_connections_open(instance: dg.DagsterInstance) -> None:
    """Changes an instance's event log in place, so that launched runs gain too."""
    storage = getattr(instance.event_log_storage, "_storage", None)
    log = storage.event_log_storage if storage else instance.event_log_storage
    pool_connections(log)
    if type(log) is SqliteEventLogStorage:
        log.__class__ = _KeptOpenEventLog


@contextmanager
def quick_set_up() -> Iterator[None]:
    """Speeds up the opening of an instance. It patches alembic for the rest of the process."""
    # Dagster would run all its migration scripts again for each database that it opens.
    ScriptDirectory.from_config = _load_scripts  # type: ignore[method-assign]
    db.event.listen(db.Engine, "connect", _wait_less_for_the_disk)
    try:
        yield
    finally:
        db.event.remove(db.Engine, "connect", _wait_less_for_the_disk)


def _load_scripts(config: Config) -> ScriptDirectory:
    folder = config.get_main_option("script_location")
    return _scripts.get(folder) or _scripts.setdefault(folder, _load_scripts_anew(config))


def _wait_less_for_the_disk(link: object, _: object) -> None:
    """A power cut may then lose the last events, whose work is checked again, but no more."""
    if isinstance(link, sqlite3.Connection):
        link.execute("PRAGMA synchronous = NORMAL")
        # Dagster turns this on too, but only after it has created every table.
        with suppress(sqlite3.OperationalError):
            link.execute("PRAGMA journal_mode = WAL")


class _KeptOpenEventLog(SqliteEventLogStorage):
    @cached_property
    def _engines(self) -> dict[str, db.Engine]:
        return {}

    @contextmanager
    def _connect(self, shard: str) -> Iterator[db.Connection]:
        with self._db_lock:
            # Taken out and put back, so that the first is the one longest unused.
            self._engines[shard] = engine = self._engines.pop(shard, None) or self._open(shard)
            if len(self._engines) > _OPEN_SHARDS:
                self._engines.pop(next(iter(self._engines))).dispose()
            with engine.begin() as connection:
                yield connection

    def _open(self, shard: str) -> db.Engine:
        options = {"timeout": SQLITE_BUSY_TIMEOUT_SECONDS, "check_same_thread": False}
        engine = db.create_engine(self.conn_string_for_shard(shard), connect_args=options)
        db.event.listen(engine, "connect", _wait_less_for_the_disk)
        # The index was set up with the storage, and looking again loads every migration script.
        if shard != INDEX_SHARD_NAME and shard not in self._initialized_dbs:
            self._initdb(engine)
            self._initialized_dbs.add(shard)
        return engine

    @cached_property
    def _known_tables(self) -> set[str]:
        # Asked for inside other transactions, so it cannot wait for their lock.
        return set(db.inspect(self._open(INDEX_SHARD_NAME)).get_table_names())

    def has_table(self, table_name: str) -> bool:
        return table_name in self._known_tables

    @cached_property
    def _asset_columns(self) -> set[str]:
        return {
            c["name"] for c in db.inspect(self._open(INDEX_SHARD_NAME)).get_columns("asset_keys")
        }

    def _has_asset_key_col_on_connection(self, conn: db.Connection, column_name: str) -> bool:
        return column_name in self._asset_columns

    def dispose(self) -> None:
        super().dispose()
        while self._engines:
            self._engines.popitem()[1].dispose()
