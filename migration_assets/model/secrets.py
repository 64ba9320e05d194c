"""Keeps the secrets that this process has read out of any text that it emits."""

import re
from urllib.parse import quote

_spellings: set[str] = set()


def remember(secret: str) -> None:
    """Notes a secret, in each spelling that SQL and URLs give it."""
    if secret:
        in_sql = secret.replace("\\", "\\\\").replace("'", "\\'")
        _spellings.update((secret, in_sql, quote(secret, safe="")))


def redact(text: str) -> str:
    """Hides every remembered secret in a text."""
    for spelling in sorted(_spellings, key=len, reverse=True):
        # A very short secret would otherwise blank parts of ordinary words.
        pattern = (
            re.escape(spelling) if len(spelling) > 7 else rf"(?<!\w){re.escape(spelling)}(?!\w)"
        )
        text = re.sub(pattern, "[hidden]", text)
    return text
