"""A local ClickHouse server."""

import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import clickhouse_connect
from clickhouse_connect.driver import Client
from clickhouse_connect.driver.httputil import get_pool_manager

from migration_assets.sandbox.clickhouse_xml import users_settings, write_xml
from migration_assets.sandbox.ports import free_port
from migration_assets.sandbox.server import Server
from migration_assets.sandbox.tls import TlsFront


class ClickHouseServer(Server):
    """Keeps its data in `folder`, and finds it again on the same ports after a restart.

    `user` may do everything. `users` maps further names to their GRANT statements; all share
    one password. `tls` is a PEM file with a key and its certificate chain: given one, the server
    also answers on `https_port` and `secure_tcp_port`.
    """

    user = "migrator"

    def __init__(
        self,
        folder: Path,
        *,
        timezone: str = "UTC",
        users: Mapping[str, Sequence[str]] | None = None,
        tls: Path | None = None,
        password: str | None = None,
    ) -> None:
        self.folder = folder.resolve()
        self.timezone = timezone
        self.password = password or secrets.token_hex(16)
        self.http_port = free_port()
        self.tcp_port = free_port()
        self.https_port = free_port()
        self.secure_tcp_port = free_port()
        self._tls = tls
        self._tls_fronts: list[TlsFront] = []
        self._grants = {self.user: ["GRANT ALL ON *.* WITH GRANT OPTION"], **(users or {})}
        self._clusters: dict[str, Any] = {}
        self._replication: dict[str, Any] = {}
        self._row_policies: dict[str, Any] = {}

    def add_cluster(self, name: str, shards: Sequence[Sequence["ClickHouseServer"]]) -> None:
        """Declares a cluster, as the replicas of each shard. Takes effect at the next start."""
        self._clusters[name] = {
            "shard": [{"replica": [node._as_replica() for node in shard]} for shard in shards]
        }

    def use_keeper(self, port: int, replica: str) -> None:
        """Names a local ZooKeeper and the `{replica}` macro. Takes effect at the next start."""
        self._replication = {
            "zookeeper": {"node": {"host": self.host, "port": port}},
            "macros": {"shard": "1", "replica": replica},
            "default_replica_path": "/clickhouse/tables/{database}/{table}",
        }

    def add_row_policy(self, user: str, database: str, table: str, condition: str) -> None:
        """Shows the user only the rows that meet the condition. Takes effect at the next start."""
        tables = self._row_policies.setdefault(user, {}).setdefault(database, {})
        tables[table] = {"filter": condition}

    def start(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        users = users_settings(self.password, self._grants)
        for user, databases in self._row_policies.items():
            users["users"][user]["databases"] = databases
        write_xml(self.folder / "users.xml", users)
        write_xml(self.folder / "config.xml", self._settings())
        self._spawn(
            "chdb",
            [],
            ports=[self.http_port, self.tcp_port],
            environment={"TZ": self.timezone},
            folder=self.folder,
        )
        if self._tls is not None:
            self._tls_fronts = [
                TlsFront(self.https_port, self.http_port, self._tls),
                TlsFront(self.secure_tcp_port, self.tcp_port, self._tls),
            ]

    def kill(self) -> None:
        super().kill()
        while self._tls_fronts:
            self._tls_fronts.pop().close()

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        return [tuple(row) for row in self._client.query(sql).result_rows]

    def execute(self, sql: str) -> None:
        self._client.command(sql)

    def dump(self, sql: str) -> bytes:
        """The server's own output: tab-separated, unless the query names a format."""
        return self._client.raw_query(sql)

    def config(self) -> dict[str, Any]:
        """The `source:` or `target:` section of a migration file."""
        return {
            "type": "clickhouse",
            "host": self.host,
            "port": self.http_port,
            "user": self.user,
            "password": self.password,
        }

    @cached_property
    def _client(self) -> Client:
        return clickhouse_connect.get_client(
            host=self.host,
            port=self.http_port,
            username=self.user,
            password=self.password,
            autogenerate_session_id=False,  # A session would allow one query at a time.
            pool_mgr=get_pool_manager(),  # Unlike the default pool, it ignores proxy variables.
            send_receive_timeout=3600,
        )

    def _as_replica(self) -> dict[str, Any]:
        return {
            "host": self.host,
            "port": self.tcp_port,
            "user": self.user,
            "password": self.password,
        }

    def _settings(self) -> dict[str, Any]:
        return {
            "listen_host": self.host,
            "http_port": self.http_port,
            "tcp_port": self.tcp_port,
            "timezone": self.timezone,
            "users_config": self.folder / "users.xml",
            "remote_servers": self._clusters,
            "query_log": {"database": "system", "table": "query_log"},
            "backups": {"allow_concurrent_backups": 1, "allow_concurrent_restores": 1},
            "s3": {"use_environment_credentials": 0},
            **self._replication,
        }
