"""Dagster's PostgreSQL event log, with its connections kept open.

Dagster logs in again for each statement, which costs many times as much as the statement.
"""

from functools import cache
from typing import Any

import sqlalchemy as db

# For the life of the process, which opens the instance anew at each tick of the sensor.
_engines: dict[str, db.Engine] = {}


def pool_connections(log: Any) -> None:
    """Leaves any other kind of log as it is."""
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
