"""Ties a child's life to its parent's."""

import os
import sys
import threading


def exit_with_parent() -> None:
    """Exits when stdin ends: the kernel closes the parent's end of it however the parent dies."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
