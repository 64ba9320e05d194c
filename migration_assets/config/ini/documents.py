"""One or more INI files as the document that the same migration's YAML would hold."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from migration_assets.config.ini import export_file, import_file
from migration_assets.config.ini.lines import IniFile, read_lines
from migration_assets.config.ini.shared import SHARED_KEYS, Document
from migration_assets.config.patterns import parse_pattern
from migration_assets.config.settings import MigrationSettings
from migration_assets.config.staging import locate
from migration_assets.model.errors import UsageError

_KINDS = {"export": export_file.OWN_KEYS, "import": import_file.OWN_KEYS}
_KNOWN = {*SHARED_KEYS, *export_file.OWN_KEYS, *import_file.OWN_KEYS}
_SUFFIXES = (".ini", ".cfg", ".conf")


def is_ini(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def read_ini(paths: Sequence[Path]) -> MigrationSettings:
    return settings_of(read_document(paths), paths)


def settings_of(document: Document, paths: Sequence[Path]) -> MigrationSettings:
    try:
        return MigrationSettings.model_validate(document)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
    raise UsageError(f"{' and '.join(map(str, paths))}: {reason}")


def read_document(paths: Sequence[Path]) -> Document:
    """Export files, each for some tables, and at most one import file."""
    files: dict[str, list[IniFile]] = {kind: [] for kind in _KINDS}
    for path in sorted(set(paths)):
        if not is_ini(path):
            raise UsageError(
                f"{path} is not an .ini file. A YAML file stands alone; choose tables with --table."
            )
        file = read_lines(path, _KNOWN)
        counts = {kind: len(file.values.keys() & keys) for kind, keys in _KINDS.items()}
        if not any(counts.values()):
            raise UsageError(f"{path} has neither clickhouse_host nor bytehouse_host.")
        kind = max(counts, key=counts.__getitem__)
        file.refuse_unknown((*_KINDS[kind], *SHARED_KEYS), kind)
        files[kind].append(file)
    exports, imports = files["export"], files["import"]
    if imports[1:]:
        raise UsageError(f"{imports[0].path} and {imports[1].path} both import. Give one of them.")
    if not exports:
        return _without_blanks(import_file.import_document(imports[0]))
    exporting = _all_exports(exports)
    return _without_blanks(_pipeline(exporting, imports[0]) if imports else exporting)


def _all_exports(files: Sequence[IniFile]) -> Document:
    whole, *others = map(export_file.export_document, files)
    for file, other in zip(files[1:], others, strict=True):
        for section in ("source", "staging", "conversions"):
            if other[section] != whole[section]:
                raise UsageError(
                    f"{files[0].path} and {file.path} differ in their {section} settings. Make "
                    "those the same, or run each by itself."
                )
        whole["tables"] += other["tables"]
        _join_policies(whole, other)
    return whole


def _join_policies(whole: Document, other: Document) -> None:
    whole["retries"] = {k: max(v, other["retries"][k]) for k, v in whole["retries"].items()}
    whole["dry_run"] |= other["dry_run"]
    whole["resume"] &= other["resume"]


def _pipeline(exporting: Document, file: IniFile) -> Document:
    importing = import_file.import_document(file)
    ours, theirs = exporting["staging"], importing["staging"]
    written, read = locate(ours["url"]), locate(theirs["url"])
    if (written.bucket, written.prefix) != (read.bucket, read.prefix):
        raise file.error("s3_url", f"s3_url must lead to the export's folder, {ours['url']}")
    own_way = {key: value for key, value in theirs.items() if key != "layout"}
    exporting["target"] = importing["target"] | ({"staging": own_way} if theirs != ours else {})
    exporting["tables"] = _paired(exporting["tables"], importing["tables"], file)
    _join_policies(exporting, importing)
    return exporting


def _paired(exported: list[Document], imported: list[Document], file: IniFile) -> list[Document]:
    """A table that either file names must be one that the other covers."""
    exports, imports = ({entry["name"]: entry for entry in side} for side in (exported, imported))
    if len(exports) < len(exported) or len(imports) < len(imported):
        raise file.error("database_table_name", "two entries stand for one source table")
    entries = []
    for name in {**exports, **imports}:
        database = name.removesuffix(_table_part(name))
        leaving, arriving = (
            side.get(name) or side.get(f"{database}*") for side in (exports, imports)
        )
        if leaving and arriving:
            entries.append({**_entry(leaving, arriving, file), "name": name})
        elif not name.endswith("*") or not any(
            other.startswith(database) for other in (imports if leaving else exports)
        ):
            lack = (
                f"{name} is exported but not imported. List it here, or leave it out of the export"
                if leaving
                else f"no export file covers {name}. Give that file too, or take it off the list"
            )
            raise file.error("database_table_name", lack)
    return entries


def _table_part(name: str) -> str:
    table = parse_pattern(name).table.text
    return f"`{table.replace('`', '``')}`" if name.endswith("`") else table


def _entry(leaving: Document, arriving: Document, file: IniFile) -> Document:
    if arriving["path"]:
        raise file.error("table_paths", "an export has no Hive folders. Import those by themselves")
    entry = {"name": "", **leaving}
    entry |= {key: arriving[key] for key in ("to", "mode", "query_settings")}
    # Only the import's file can give each table a format of its own.
    route = (arriving["format"] or leaving["route"]).lower()
    if route not in export_file.ROUTES:
        raise file.error("s3_table_format", "an export is either Parquet or JSONEachRow")
    return entry if route == leaving["route"] else entry | {"route": route, "compression": None}


def _without_blanks(document: Document) -> Document:
    def pruned(value: Any) -> Any:
        if isinstance(value, list):
            return [pruned(item) for item in value]
        if isinstance(value, dict):
            return {k: pruned(v) for k, v in value.items() if v not in (None, "", [], {})}
        return value

    defaults = (("dry_run", False), ("resume", True))
    return {key: value for key, value in pruned(document).items() if (key, value) not in defaults}
