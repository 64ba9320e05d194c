"""ClickHouse's configuration files."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement

from migration_assets.sandbox.ports import LOOPBACK

_STARTUP_GRANTS = ("GRANT SYSTEM LISTEN ON *.*", "GRANT SELECT ON system.numbers")


def users_settings(password: str, grants: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    users = {name: _user(password, statements, "default") for name, statements in grants.items()}
    # chdb logs in as `default` without a password, and whatever its grants, that user can read
    # any file with file(). So it is allowed one session, which chdb itself holds for good.
    return {
        "profiles": {"default": {}, "startup": {"max_sessions_for_user": 1}},
        "quotas": {"default": {}},
        "users": {**users, "default": _user("", _STARTUP_GRANTS, "startup")},
    }


def _user(password: str, grants: Sequence[str], profile: str) -> dict[str, Any]:
    return {
        "password_sha256_hex": hashlib.sha256(password.encode()).hexdigest(),
        "networks": {"ip": LOOPBACK},
        "profile": profile,
        # Without a single grant, ClickHouse would allow the user everything.
        "grants": {"query": list(grants) or ["GRANT USAGE ON *.*"]},
    }


def write_xml(path: Path, settings: Mapping[str, Any]) -> None:
    """A mapping becomes nested elements, and a list repeats its element."""
    root = Element("clickhouse")
    _fill(root, settings)
    ElementTree(root).write(path, encoding="utf-8")


def _fill(element: Element, content: object) -> None:
    if not isinstance(content, Mapping):
        element.text = str(content)
        return
    for name, value in content.items():
        for item in value if isinstance(value, list) else [value]:
            _fill(SubElement(element, name), item)
