"""The sections of a new file, from the URLs that `init` is given. Errors never quote a URL."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from migration_assets.model.errors import UsageError

EXAMPLES = {
    "source": "clickhouse://USER@HOST:PORT, mysql://USER@HOST:PORT or maxcompute://PROJECT?endpoint=URL",
    "staging": "s3://BUCKET/DIR or http://HOST:PORT/BUCKET/DIR",
    "target": "clickhouse://USER@HOST:PORT or bytehouse://HOST",
}

_TYPES = {
    "source": {
        "clickhouse": "clickhouse",
        "mysql": "mysql",
        "mariadb": "mysql",
        "maxcompute": "maxcompute",
    },
    "target": {"clickhouse": "clickhouse", "bytehouse": "bytehouse"},
}
_KEY_PAIR = ("access_key", "secret_key")
_SECRETS = {
    "clickhouse": ("password",),
    "mysql": ("password",),
    "bytehouse": ("password",),
    "maxcompute": (*_KEY_PAIR, "security_token"),
    "": (*_KEY_PAIR, "session_token", "external_id"),
}
_ANY_SECRET = re.compile("password|passwd|pwd|secret|key|token|external_id", re.IGNORECASE)


class Section(NamedTuple):
    values: dict[str, str]
    # The environment variable for each secret that it may have.
    variables: dict[str, str]


def read_url(role: str, url: str) -> Section:
    address, _, query = url.strip().partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    has_password = re.search(r":.*@", url.partition("://")[2].split("?")[0] or url)
    if has_password or any(map(_ANY_SECRET.search, options)):
        raise UsageError(
            f"--{role} takes no secret, since others can read a command line. Leave it out, and "
            f"set {_variable(role, 'secret_key' if role == 'staging' else 'password')}; "
            "`init --help` names the other variables."
        )
    if not all(key.isidentifier() for key in options) or "@" in "".join(options):
        raise UsageError(f"--{role}: what follows ? must read KEY=VALUE&KEY=VALUE.")
    values = {"url": address} if role == "staging" else _server(role, address)
    secrets = _SECRETS[values.get("type", "")]
    return Section(values | options, {key: _variable(role, key) for key in secrets})


def _server(role: str, address: str) -> dict[str, str]:
    try:
        parts = urlsplit(address)
        kind, port = _TYPES[role][parts.scheme], parts.port
    except (KeyError, ValueError):
        parts = None
    if not parts or not parts.hostname or parts.fragment:
        raise UsageError(f"--{role} must read {EXAMPLES[role]}.")
    if parts.path.strip("/"):
        raise UsageError(f"--{role} takes no database. Choose one with --table 'DATABASE.*'.")
    if kind == "maxcompute":
        return {"type": kind, "project": parts.netloc}
    given = {"host": parts.hostname, "port": port, "user": unquote(parts.username or "")}
    return {"type": kind} | {
        key: str(value) for key, value in given.items() if value not in (None, "")
    }


def _variable(role: str, key: str) -> str:
    return f"{'s3' if role == 'staging' else role}_{key}".upper()
