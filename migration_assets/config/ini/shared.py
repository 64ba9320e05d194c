"""The keys that both of the vendor's files have. Each reader returns what YAML would hold."""

import re
from typing import Any

from pydantic import TypeAdapter

from migration_assets.config.ini.lines import IniFile, items, one_of
from migration_assets.config.patterns import exact_pattern
from migration_assets.config.servers import Host
from migration_assets.config.staging import StagingUrl
from migration_assets.config.values import normal_key
from migration_assets.model.table import TableName

Document = dict[str, Any]

SHARED_KEYS = (
    *("s3_access_key", "s3_secret_key", "s3_url", "data_compression_method", "empty_status"),
    *("max_retries", "retry_delay_seconds", "s3_insert_settings", "parallelism"),
)
# Our own keys for a connection, each after clickhouse_ or bytehouse_.
CONNECTION_KEYS = ("protocol", "secure", "verify", "ca_file")

_HTTP_PORTS = (80, 443, 8123, 8443)
# Each would hide a misnamed column, or is moot because no file is written twice.
_SET_ASIDE = re.compile(
    r"input_format_\w+_allow_missing_columns|s3_truncate_on_insert"
    r"|output_format_json_quote_64bit_integers"
)


def pattern(database: str, table: str) -> str:
    """A name is literal, apart from a lone *."""
    database, table = (name.strip().strip("`") for name in (database, table))
    if not database or not table:
        raise ValueError("a database or table name is empty")
    if table == "*":
        return exact_pattern(TableName(database, "x")).removesuffix("x") + "*"
    return exact_pattern(TableName(database, table))


def query_settings(text: str) -> dict[str, str]:
    settings = {}
    for item in items(text):
        name, _, value = item.partition("=")
        if not re.fullmatch(r"\w+", name := normal_key(name)) or not value.strip():
            raise ValueError("expected name=value, separated by commas")
        if not _SET_ASIDE.fullmatch(name):
            settings[name] = value.strip().strip("'")
    return settings


def hosts(text: str) -> list[str]:
    return [TypeAdapter(Host).validate_python(host) for host in items(text) or [""]]


def connection(file: IniFile, side: str, port: int) -> Document:
    """The vendor's scripts speak the native protocol, on whichever port."""
    implied = "http" if port in _HTTP_PORTS else "native"
    protocols = one_of({name: name for name in ("native", "http")})
    found: Document = {"port": port, "protocol": file.get(f"{side}_protocol", protocols, implied)}
    for name in ("secure", "verify"):
        if file.text(f"{side}_{name}"):
            found[name] = file.flag(f"{side}_{name}")
    if name := file.text(f"{side}_ca_file"):
        if not (path := file.path.resolve().parent / name).is_file():
            raise file.error(f"{side}_ca_file", f"there is no file {path}")
        found["ca_file"] = str(path)
    return found | {
        "password": file.text(f"{side}_password"),
        "query_settings": file.get("s3_insert_settings", query_settings),
    }


def staging(file: IniFile) -> Document:
    keys = {name: file.text(f"s3_{name}") for name in ("access_key", "secret_key")}
    for name, value in keys.items():
        if not value and any(keys.values()):
            raise file.error(f"s3_{name}", f"s3_{name} needs a value")
    return {"url": file.get("s3_url", TypeAdapter(StagingUrl).validate_python, None), **keys}


def limits(file: IniFile, default: int) -> Document:
    return {"concurrency": file.number("parallelism", default, 1, 64)}


def retries(file: IniFile, default: int) -> Document:
    return {
        "attempts": file.number("max_retries", default, 0, 99) + 1,
        "delay": file.number("retry_delay_seconds", 5, 0, 3600),
    }
