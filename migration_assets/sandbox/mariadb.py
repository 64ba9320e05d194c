"""Local MariaDB and MySQL servers, from programs that are already installed. Linux only."""

import getpass
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import pymysql

from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.sandbox.server import Server, free_port, is_listening

READER_GRANTS = "SELECT, SHOW VIEW, REPLICATION SLAVE, REPLICATION CLIENT"
# Where `make` puts MySQL.
MYSQL_FOLDER = Path(sys.prefix, "mysql", "bin")

_OPTIONS = (
    "--skip-name-resolve",
    "--server-id=1",
    "--log-bin=binlog",
    "--binlog-format=ROW",
    "--sync-binlog=0",
    "--innodb-flush-log-at-trx-commit=2",
    "--character-set-server=utf8mb4",
    "--max-allowed-packet=256M",
    "--local-infile=1",
    "--performance-schema=OFF",
    "--socket=server.sock",
    "--pid-file=server.pid",
)


class MariaDbServer(Server):
    """A MariaDB server in `folder`. `user` has the grants that a migration needs, `admin` all."""

    user, admin = "reader", "admin"
    program: ClassVar[str] = "mariadbd"
    _search_path: ClassVar[str] = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
    _own_options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, folder: Path, *options: str, timezone: str = "UTC") -> None:
        self.folder = folder.resolve()
        self.port = free_port()
        self.password = secrets.token_hex(16)
        self._options, self._timezone = options, timezone

    @classmethod
    def is_installed(cls) -> bool:
        """Returns whether the server's program can be found."""
        return shutil.which(cls.program, path=cls._search_path) is not None

    def start(self) -> None:
        data, accounts = self.folder / "data", self.folder / "accounts.sql"
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        common = ["--no-defaults", f"--datadir={data}", f"--user={getpass.getuser()}"]
        # A server that starts deletes the temporary tables that it finds, even those of another.
        common.append(f"--tmpdir={self.folder}")
        if not data.exists():
            done = subprocess.run(self._installer(common), capture_output=True, check=False)
            if done.returncode:
                raise MigrationError(f"No data folder for {self.program}: {done.stderr.decode()}")
        accounts.write_text("".join(f"{line};\n" for line in self._accounts()))
        command = [self._find(self.program), *common, *_OPTIONS, *self._own_options]
        command += [f"--bind-address={self.host}", f"--port={self.port}", f"--init-file={accounts}"]
        self._spawn(
            "pymysql",
            [*command, *self._options],
            ports=[self.port],
            environment={"TZ": self._timezone},
        )
        self.execute("DO 1")  # The port opens before the accounts exist, but answers only after.

    def kill(self) -> None:
        super().kill()
        while is_listening(self.port):
            time.sleep(0.02)

    @contextmanager
    def session(self) -> Iterator["pymysql.cursors.Cursor"]:
        """Opens a session as `admin`, in UTC."""
        with pymysql.connect(
            host=self.host,
            port=self.port,
            user=self.admin,
            password=self.password,
            autocommit=True,
            local_infile=True,
            # Merely offering TLS costs 40 ms.
            ssl_disabled="--require-secure-transport" not in self._options,
            init_command="SET time_zone = '+00:00'",
        ) as connection:
            yield connection.cursor()

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        """Runs a query, and returns its rows."""
        with self.session() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall())

    def execute(self, *statements: str) -> None:
        """Runs statements in one session."""
        with self.session() as cursor:
            for sql in statements:
                cursor.execute(sql)

    def config(self) -> dict[str, Any]:
        """Returns the `source:` section of a migration file."""
        return {
            "type": "mysql",
            "host": self.host,
            "port": self.port,
            "user": self.user,
            "password": self.password,
        }

    def _accounts(self) -> Iterator[str]:
        yield "SET sql_log_bin = 0"
        for name, grants in ((self.admin, "ALL"), (self.user, READER_GRANTS)):
            yield f"DROP USER IF EXISTS {name}"
            yield f"CREATE USER {name} IDENTIFIED BY '{self.password}'"
            yield f"GRANT {grants} ON *.* TO {name}" + " WITH GRANT OPTION" * (grants == "ALL")
        yield "DELETE FROM mysql.db WHERE user = ''"
        # Installers leave accounts that need no password.
        yield "DROP USER IF EXISTS root@localhost, root@'127.0.0.1', root@'::1'"

    def _installer(self, common: Sequence[str]) -> list[str]:
        return [self._find("mariadb-install-db"), *common, "--skip-test-db", "--force"]

    def _find(self, program: str) -> str:
        found = shutil.which(program, path=self._search_path)
        if found is None:
            raise UsageError(f"{program} is not installed. Run `make servers`.")
        return found


class MySqlServer(MariaDbServer):
    """MySQL itself, where `make servers` could install it."""

    program = "mysqld"
    _search_path = str(MYSQL_FOLDER)
    _own_options = ("--mysqlx=OFF",)

    def _installer(self, common: Sequence[str]) -> list[str]:
        return [self._find(self.program), *common, "--initialize-insecure"]
