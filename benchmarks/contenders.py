"""Ways to copy one table into an empty target. Only ours checks what arrived."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.command import run_migration
from benchmarks.comparison import partition_ids
from benchmarks.rig import Rig
from migration_assets.clickhouse.quoting import literal

# Returns its peak resident bytes, if it has a process of its own.
Contender = Callable[[Rig, str], int | None]

_RECIPE_WORKERS = 4


def vendor_recipe(rig: Rig, table: str) -> None:
    """ByteHouse's migration guide: every partition out to Parquet by s3(), then every one in."""
    staging = rig.staging

    def file(partition: str) -> str:
        url = f"{staging.endpoint}/{staging.bucket}/recipe/{partition}.parquet"
        arguments = (url, staging.access_key, staging.secret_key, "Parquet")
        return f"s3({', '.join(map(literal, arguments))})"

    def export(partition: str) -> None:
        rig.source.execute(
            f"INSERT INTO FUNCTION {file(partition)} SELECT * FROM {table} "
            f"WHERE _partition_id = {literal(partition)} SETTINGS s3_truncate_on_insert = 1"
        )

    def load(partition: str) -> None:
        rig.target.execute(f"INSERT INTO {table} SELECT * FROM {file(partition)}")

    _create_on_target(rig, table)
    partitions = partition_ids(rig.source, table)
    with ThreadPoolExecutor(_RECIPE_WORKERS) as pool:
        list(pool.map(export, partitions))
        list(pool.map(load, partitions))


def remote_insert(rig: Rig, table: str) -> None:
    source = rig.source
    arguments = (f"{source.host}:{source.tcp_port}", table, source.user, source.password)
    _create_on_target(rig, table)
    rig.target.execute(
        f"INSERT INTO {table} SELECT * FROM remote({', '.join(map(literal, arguments))})"
    )


def whole_command(rig: Rig, table: str) -> int:
    return run_migration(rig, [table])


def _create_on_target(rig: Rig, table: str) -> None:
    database, _ = table.split(".")
    [(definition,)] = rig.source.rows(f"SHOW CREATE TABLE {table}")
    rig.target.execute(f"CREATE DATABASE {database}")
    rig.target.execute(definition)


CONTENDERS: dict[str, Contender] = {
    "recipe": vendor_recipe,
    "remote": remote_insert,
    "migration-assets": whole_command,
}
