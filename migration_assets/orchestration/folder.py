"""Loads a folder of migrations, which use one Dagster instance and one code location."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from migration_assets.config.ini_file import is_ini
from migration_assets.model.errors import UsageError
from migration_assets.model.plan import Mode
from migration_assets.orchestration.project import FOLDER_STATE, Project, chosen_home
from migration_assets.orchestration.snapshot import TableEntry, current_snapshot

_DAGSTERS_OWN = ("dagster", "workspace", "defs")


def members(folder: Path) -> list[Path]:
    """Lists a folder's migration files."""
    try:
        files = sorted(file for file in folder.iterdir() if file.is_file())
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}") from None
    return [
        file
        for file in files
        if (is_ini(file) or file.suffix.lower() in (".yaml", ".yml"))
        and file.stem not in _DAGSTERS_OWN
        and not file.name.startswith(".")
    ]


def migrations_in(folder: Path) -> list[list[Path]]:
    """Groups a folder's files: each YAML file is one migration, and all INI files are another."""
    files = members(folder)
    if not files:
        raise UsageError(f"{folder} holds no migration: no file ends in .yaml, .yml or .ini.")
    groups = [*([file] for file in files if not is_ini(file)), list(filter(is_ini, files))]
    return [group for group in groups if group]


def load_projects(paths: Sequence[Path]) -> list[Project]:
    """Loads one migration's files, or every migration in a folder."""
    if paths[1:] or not paths[0].is_dir():
        return [Project.load(*paths)]
    home = chosen_home() or paths[0].resolve() / FOLDER_STATE
    return [
        replace(Project.load(*files), home=home, is_embedded=True)
        for files in migrations_in(paths[0])
    ]


def refuse_clashes(projects: Sequence[Project]) -> None:
    """Raises if two migrations have one name, asset key or target table."""
    if not projects[1:]:
        return
    listed = [(project, current_snapshot(project).tables) for project in projects]
    _refuse_shared_targets(listed)
    owners: dict[Hashable, Project] = {}
    for project, tables in listed:
        for name, problem in _unique_names(project, tables):
            if (first := owners.setdefault(name, project)) is not project:
                raise UsageError(f"{_both(first, project)} {problem}")


def _refuse_shared_targets(listed: Sequence[tuple[Project, Sequence[TableEntry]]]) -> None:
    writers: dict[Hashable, tuple[Project, bool]] = {}
    for project, tables in listed:
        for table in tables:
            entry = project.settings.entry_for(table.name)
            appends = entry is not None and entry.mode is Mode.APPEND
            for server in _target_servers(project):
                first, both_append = writers.setdefault((server, table.target), (project, appends))
                if first is not project and not (both_append and appends):
                    raise UsageError(
                        f"{_both(first, project)} both write to {table.target} on {server}, and "
                        "would replace each other's rows. In one of them, exclude the table or "
                        "give it another `to`. Or set `mode: append` in both."
                    )


def _unique_names(project: Project, tables: Sequence[TableEntry]) -> Iterator[tuple[Hashable, str]]:
    yield (
        ("name", project.name),
        f"are both called {project.name}. Give one of them `dagster: {{name: another}}`.",
    )
    yield (
        ("id", project.id),
        "are one migration, or have one deployment.name. Remove or rename one.",
    )
    for key in (key for table in tables for key in project.keys.all_keys(table.name)):
        remedy = f"Give the second `dagster: {{key_prefix: {project.name}}}`."
        yield key, f"both have the asset {key.to_user_string()}. {remedy}"


def _target_servers(project: Project) -> list[str]:
    target = project.settings.target
    if target.type == "none":
        return []
    shards = (target.connection if target.type == "bytehouse" else target).shards
    return [str(address) for shard in shards for address in shard]


def _both(first: Project, second: Project) -> str:
    return f"{first.files[0].name} and {second.files[0].name}"
