"""MySQL's half of the checksum: SQL that hashes a row's line."""


def digest_sql(line: str = "@line") -> str:
    return f"CRC32({line}) * CRC32(REVERSE(@line))"
