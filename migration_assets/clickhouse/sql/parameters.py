"""Puts parameters into a user's statement as data, wherever in it they stand."""

import re
from collections.abc import Mapping
from datetime import datetime

from migration_assets.clickhouse.sql.quoting import identifier, literal
from migration_assets.clickhouse.sql.text import splice, tokens
from migration_assets.config.parameters import expand

_BARE = re.compile(r"\$(\{[^{}]*\}|\[[^\[\]]*\]|\w*)")


def filled(sql: str, scheduled: datetime, values: Mapping[str, str]) -> str:
    """Fills in the parameters: escaped between quotes, and elsewhere as strings.

    Raises ValueError for a `$` outside quotes that is no parameter.
    """
    edits, done = [], 0
    for token in tokens(sql):
        if token.start < done:
            continue
        if token.kind in ("string", "quoted"):
            escaped = {name: _escaped(value, token.text[0]) for name, value in values.items()}
            text, end = expand(token.text, scheduled, escaped), token.end
        elif bare := _BARE.match(sql, token.start):
            value = expand(bare[0], scheduled, values)
            # Such as a heredoc, in which no escape would keep a value from ending it.
            if value == bare[0] == expand(bare[0], scheduled, dict.fromkeys(values, "")):
                raise ValueError(f"{bare[0][:60]} is not a parameter. Put plain text in quotes")
            text, end = literal(value), bare.end()
        else:
            continue
        edits.append((token.start, end, text))
        done = end
    return splice(sql, edits)


def _escaped(value: str, mark: str) -> str:
    text = (literal(value) if mark == "'" else identifier(value))[1:-1]
    return text.replace('"', '\\"') if mark == '"' else text
