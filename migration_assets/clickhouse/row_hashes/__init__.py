"""The checksum schemes, as SQL that hashes a row. A partition's checksum sums its rows' hashes.

Stored records name their scheme, so a scheme's numbers must never change. Add a new one instead.
"""
