"""Short, stable names for values."""

import hashlib


def short_hash(*values: object) -> str:
    """Of strings, numbers, and tuples or lists of them."""
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()
