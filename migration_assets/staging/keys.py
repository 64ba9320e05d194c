"""Turns names into parts of object keys that no URL, glob or file system reinterprets."""

import re
import secrets
import time

from migration_assets.model.hashing import short_hash

_LONGEST = 100


def segment(name: str) -> str:
    """Escapes a name, and shortens a long one by a hash."""
    safe = re.sub(
        r"[^A-Za-z0-9_-]", lambda match: "".join(f"~{b:02X}" for b in match[0].encode()), name
    )
    return safe if len(safe) <= _LONGEST else f"{safe[: _LONGEST - 20]}~~{short_hash(name)}"


def folder(*names: str) -> str:
    """Returns the path of nested folders with these names, with a slash at its end."""
    return "".join(f"{segment(name)}/" for name in names)


def new_attempt() -> str:
    """Returns a unique id that sorts by time."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"{attempt_at(seconds)}{nanoseconds // 1000:06d}-{secrets.token_hex(3)}"


def attempt_at(seconds: float) -> str:
    """Returns how the attempts of that second begin."""
    return time.strftime("%Y%m%dT%H%M%S", time.gmtime(seconds))
