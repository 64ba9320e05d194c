"""The export script's file."""

import re

from migration_assets.config.ini import shared
from migration_assets.config.ini.lines import IniFile, items, one_of
from migration_assets.config.ini.shared import Document
from migration_assets.config.staged import MAX_SPLIT_COUNT, codec_named

OWN_KEYS = (
    *("dryrun", "clickhouse_host", "clickhouse_port", "clickhouse_user", "clickhouse_password"),
    *("database_name", "table_names", "field_rules", "export_field_rules", "split_in_partition"),
    *("selected_partitions", "split_count", "split_column", "where", "limit", "file_format"),
    "filter_tables_by_engine",
    *(f"clickhouse_{name}" for name in shared.CONNECTION_KEYS),
)
ROUTES = {"parquet": "parquet", "jsoneachrow": "jsoneachrow"}

_BITMAP = re.compile(r"AggregateFunction\(\s*groupBitmap\s*,\s*(UInt\d+)\s*\)")
_TO_ARRAY = "bitmapToArray($value)"


def export_document(file: IniFile) -> Document:
    hosts = file.get("clickhouse_host", shared.hosts, None)
    port = file.number("clickhouse_port", 9000, 1, 65535)
    options, databases = _options(file), items(file.text("database_name", None))
    names = file.get(
        "table_names",
        lambda text: [shared.pattern(d, t) for d in databases for t in items(text)],
        None,
    )
    if not names:
        raise file.error("table_names", "database_name and table_names must each give a name")
    engines = {"engines": items(file.text("filter_tables_by_engine", "ReplacingMergeTree"))}
    return {
        "source": {
            "type": "clickhouse",
            **({"hosts": hosts} if hosts[1:] else {"host": hosts[0]}),
            "user": file.text("clickhouse_user", "default"),
            **shared.connection(file, "clickhouse", port),
            "limits": shared.limits(file, 4),
        },
        "staging": {**shared.staging(file), "layout": "vendor"},
        "target": {"type": "none"},
        "tables": [
            {"name": name, **(engines if name.endswith("*") else {}), **options}
            for name in dict.fromkeys(names)
        ],
        "conversions": _conversions(file),
        "retries": shared.retries(file, 10),
        "dry_run": file.flag("dryrun"),
        "resume": not file.flag("empty_status"),
    }


def _options(file: IniFile) -> Document:
    options: Document = {
        "route": file.get("file_format", one_of(ROUTES), "Parquet"),
        "compression": file.get("data_compression_method", codec_named, "auto"),
        "where": re.sub(r"(?i)^where\b\s*", "", file.text("where")).rstrip("; "),
        "partitions": items(file.text("selected_partitions")),
        "split_columns": items(file.text("split_column")),
        "limit": file.get("limit", _limit),
    }
    if (count := file.number("split_count", -1, -1, MAX_SPLIT_COUNT)) > 1:
        options["split_count"] = count
    if not file.flag("split_in_partition", "1"):
        options["split_by_partition"] = False
    return options


def _limit(text: str) -> int | None:
    match = re.fullmatch(r"(?i)(?:limit\s+)?([1-9][0-9]{0,17})", text)
    if text and not match:
        raise ValueError("expected a number of rows, 1 or more")
    return int(match[1]) if match else None


def _rules(text: str) -> dict[str, str]:
    rules = {}
    for item in items(text, ";"):
        kind, *rest = items(item, ":") or [""]
        if not rest:
            raise ValueError("expected Type:rule, separated by semicolons")
        rule = item.removeprefix(kind).strip().removeprefix(":").strip()
        rules[kind] = re.sub(r"(?i)\$Field\$", "$value", rule)
    return rules


def _conversions(file: IniFile) -> list[Document]:
    """Bitmaps need no rule: they travel as arrays anyway, and are bitmaps again on the target."""
    encoders, types = (file.get(key, _rules) for key in ("field_rules", "export_field_rules"))
    conversions = []
    for kind in {**encoders, **types}:
        bitmap = _BITMAP.fullmatch(kind)
        defaults = (_TO_ARRAY, f"Array({bitmap[1]})") if bitmap else ("$value", "")
        encode, to = encoders.get(kind, defaults[0]), types.get(kind, defaults[1])
        if not to:
            raise file.error("field_rules", f"give {kind} its new type in export_field_rules")
        if "$value" not in encode:
            raise file.error("field_rules", f"the rule for {kind} must use $Field$")
        if (encode, to) != defaults:
            encode = f"arraySort({encode})" if encode == _TO_ARRAY else encode
            conversions.append({"type": kind, "encode": encode, "to": to})
    return conversions
