"""A migration driven by the vendor's two files, and the vendor's own way to export."""

import re
from contextlib import suppress
from pathlib import Path

from migration_assets_tests.scenario import Scenario

SAMPLES = Path(__file__).with_name("samples")


def filled(sample, **keys):
    """The sample's text, with these keys set. None removes one."""
    text = (SAMPLES / f"{sample}.ini").read_text()
    for key, value in keys.items():
        text = re.sub(rf"(?m)^{key}=.*\n", "", text) + ("" if value is None else f"{key}={value}\n")
    return text


class Vendor(Scenario):
    """Commands get the files last passed to `use`. `$db_b` is a second database."""

    def use(self, *files):
        self.file, *self.others = files
        return self

    def cli(self, command, *options, expect=0):
        return super().cli(command, *map(str, self.others), *options, expect=expect)

    def spawn(self, command, *options, **popen):
        return super().spawn(command, *self.others, *options, **popen)

    def export_ini(self, name="export", **keys):
        source = {
            "clickhouse_host": self.source.host,
            "clickhouse_port": self.source.tcp_port,
            "clickhouse_user": self.source.user,
            "clickhouse_password": self.source.password,
            "database_name": "$db",
            "table_names": "*",
        }
        return self._write(name, "export", source | keys)

    def import_ini(self, tables="events", **keys):
        target = {
            "bytehouse_host": self.target.host,
            "bytehouse_username": self.target.user,
            "bytehouse_password": self.target.password,
            "database_table_name": f"$db:{tables}",
            "s3_database_name": "$db_scratch",
            "empty_status": 0,
            **dict.fromkeys(("s3_database_path", "table_insert_models", "s3_table_format"), ""),
        }
        if hasattr(self.target, "warehouse"):
            own = {"target_type": "bytehouse", "bytehouse_ca_file": self.target.ca_file}
            return self._write(
                "import", "import", target | own | {"bytehouse_port": self.target.port} | keys
            )
        return self._write(
            "import", "import", target | {"bytehouse_port": self.target.tcp_port} | keys
        )

    def _write(self, name, sample, keys):
        staging = {f"s3_{key}": value for key, value in self.s3.config(self.db).items()}
        path = self.file.with_name(f"{name}.ini")
        path.write_text(self.expand(filled(sample, **staging | {"retry_delay_seconds": 0} | keys)))
        return path

    def clean_up(self):
        super().clean_up()
        for server in (self.source, self.target):
            with suppress(Exception):
                server.execute(f"DROP DATABASE IF EXISTS {self.db}_b")

    def files(self, table="events"):
        """The names that the vendor's import would find."""
        return sorted(
            k.rsplit("/", 1)[1].replace(self.db, "db") for k in self.staged(f"{self.db}/{table}/")
        )

    def s3_sql(self, key, *arguments):
        keys = self.s3.config(self.db)
        quoted = (f"{keys['url']}/{key}", keys["access_key"], keys["secret_key"], *arguments)
        return "s3(" + ", ".join("'" + text.replace("'", "\\'") + "'" for text in quoted) + ")"

    def put(self, key, select, file_format="Parquet"):
        """Writes a file with a plain INSERT, as the vendor's script does."""
        into = self.s3_sql(key, file_format)
        self.on_source(f"INSERT INTO FUNCTION {into} SETTINGS s3_truncate_on_insert = 1 {select}")
