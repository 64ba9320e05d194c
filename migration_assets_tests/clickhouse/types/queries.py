"""Running generated SQL the way its callers must."""

import uuid
from functools import cache

import clickhouse_connect
from clickhouse_connect.driver.httputil import get_pool_manager

from migration_assets.clickhouse.sql.quoting import literal
from migration_assets.clickhouse.types import TYPE_SETTINGS, format_settings, wire_column


@cache
def _client(server):
    return clickhouse_connect.get_client(
        host=server.host,
        port=server.http_port,
        username=server.user,
        password=server.password,
        pool_mgr=get_pool_manager(),
        autogenerate_session_id=False,
    )


def run(server, sql, settings=TYPE_SETTINGS):
    """The rows, as the server prints them."""
    client = _client(server)
    known = {name: value for name, value in settings.items() if name in client.server_settings}
    output = client.raw_query(sql, settings={**known, "flatten_nested": 0})
    return [line.split("\t") for line in output.decode(errors="replace").split("\n")[:-1]]


def column(server, sql):
    return [value for (value,) in run(server, sql)]


def new_table(server, columns, engine="Memory"):
    name = f"default.t_{uuid.uuid4().hex}"
    run(server, f"CREATE TABLE {name} ({columns}) ENGINE = {engine}")
    return name


@cache
def _filled_table(server, data_type, select):
    table = new_table(server, f"id UInt32, value {data_type}")
    run(server, f"INSERT INTO {table} {select}")
    return table


def table_of(server, case):
    """A table of `id` and `value`, shared by the tests: only read it."""
    return _filled_table(server, case.type, case.select())


def staged_file(s3, key, file_format, structure):
    arguments = (
        f"{s3.endpoint}/{s3.bucket}/{key}",
        s3.access_key,
        s3.secret_key,
        file_format,
        structure,
    )
    return f"s3({', '.join(map(literal, arguments))})"


def carry(source, s3, target, case, file_format, into=None):
    """Moves a case's values through a staged file, and returns the target's table."""
    wire, settings = wire_column(case.type, file_format), format_settings(file_format)
    file = staged_file(s3, f"types/{uuid.uuid4()}", file_format, f"id UInt32, c0 {wire.wire_type}")
    encoded, decoded = wire.encode.replace("$value", "value"), wire.decode.replace("$value", "c0")
    table = table_of(source, case)
    run(source, f"INSERT INTO FUNCTION {file} SELECT id, {encoded} FROM {table}", settings)
    loaded = new_table(target, f"id UInt32, value {into or case.type}")
    run(target, f"INSERT INTO {loaded} SELECT id, {decoded} FROM {file}", settings)
    return loaded
