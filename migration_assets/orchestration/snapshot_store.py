"""Where the list of tables is kept: on disk, and for a deployment in the staging area too."""

import os
import threading
from contextlib import suppress

from migration_assets.model.errors import MigrationError
from migration_assets.orchestration.project import Project
from migration_assets.staging.bucket import Bucket


def load_snapshot(project: Project) -> bytes:
    """Empty if there is none to be had. A worker's own copy may lack another's discoveries."""
    with suppress(OSError, MigrationError):
        if project.settings.deployment:
            return Bucket(project.settings.staging).get(_key(project)) or b""
        return project.snapshot_file.read_bytes()
    return b""


def save_snapshot(project: Project, body: bytes) -> None:
    if project.settings.deployment:
        Bucket(project.settings.staging).put(_key(project), body)
    # `up` watches the file.
    project.snapshot_file.parent.mkdir(parents=True, exist_ok=True)
    draft = project.snapshot_file.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
    draft.write_bytes(body)
    draft.replace(project.snapshot_file)


def _key(project: Project) -> str:
    return f"catalogues/{project.id}.json"
