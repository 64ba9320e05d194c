"""Starts chdb once in this process, in a private folder that goes when the process does."""

import atexit
import os
import shutil
import tempfile
import threading
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

_FOLDER_PREFIX = "migration-assets-engine-"
# Read as chdb loads. With an arena for each core, every one hoards the blocks that it has freed.
_ONE_ARENA = "narenas:1,percpu_arena:disabled"
_starting = threading.Lock()


def connect(folder: Path) -> Any:
    import chdb

    return chdb.connect(str(folder / "data"))


def private_folder() -> Path:
    with _starting:
        return _start()


@cache
def _start() -> Path:
    """chdb allows a process one folder, and shuts down whenever its last connection closes."""
    _remove_abandoned_folders()
    folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
    lock = FileLock(folder / "lock", thread_local=False)
    lock.acquire()
    (folder / "locked").touch()
    os.environ.setdefault("JE_MALLOC_CONF", _ONE_ARENA)
    import_module("chdb._chdb").set_signal_handlers_enabled(False)  # Ctrl-C is the command's.
    keeper = connect(folder)

    def stop() -> None:
        keeper.close()
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)

    atexit.register(stop)
    return folder


def _remove_abandoned_folders() -> None:
    """A killed worker leaves rows behind."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*/locked"):
        try:
            if os.access(marker, os.W_OK):
                with FileLock(marker.with_name("lock"), timeout=0):
                    shutil.rmtree(marker.parent, ignore_errors=True)
        except (Timeout, FileNotFoundError):
            continue
