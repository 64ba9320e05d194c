"""Short, stable names for values."""

import hashlib


def short_hash(*values: object) -> str:
    """Hashes the `repr` of values. Some hashes are stored, so those must print as released."""
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()
