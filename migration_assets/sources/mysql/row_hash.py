"""MySQL's half of the checksum: SQL that hashes a row's line."""

HEX_DIGITS = 16


def hex_sql(line: str) -> str:
    """The first 64 bits of the line's SHA-256, in hex."""
    return f"LEFT(SHA2({line}, 256), {HEX_DIGITS})"


def row_hash_sql(line: str) -> str:
    """The same bits as a number. Converting takes longer than hashing, so exports send the hex."""
    return f"CAST(CONV({hex_sql(line)}, 16, 10) AS UNSIGNED)"
