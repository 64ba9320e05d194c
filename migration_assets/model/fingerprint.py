"""A summary of a set of rows that does not depend on their order, and adds up over subsets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from migration_assets.model.partition import Slot


@dataclass(frozen=True)
class Fingerprint:
    rows: int = 0
    checksum: int = 0

    def __add__(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(self.rows + other.rows, (self.checksum + other.checksum) % 2**64)

    def __sub__(self, other: "Fingerprint") -> "Fingerprint":
        return self + Fingerprint(-other.rows, -other.checksum)

    @property
    def hex(self) -> str:
        return f"{self.checksum:016x}"


EMPTY = Fingerprint()


def total(fingerprints: Iterable[Fingerprint]) -> Fingerprint:
    return sum(fingerprints, EMPTY)


def by_partition(fingerprints: Mapping[Slot, Fingerprint]) -> dict[str, Fingerprint]:
    summed: dict[str, Fingerprint] = {}
    for slot, fingerprint in fingerprints.items():
        summed[slot.partition] = summed.get(slot.partition, EMPTY) + fingerprint
    return summed
