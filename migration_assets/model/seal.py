"""The record of a cutover. While it stands, nothing of ours writes to its target tables."""

from dataclasses import dataclass, field
from typing import Literal

from migration_assets.model.table import TableName


@dataclass(frozen=True, kw_only=True)
class SealedTable:
    source: TableName
    target: TableName
    # Both empty for a view or the like.
    uuid: str = ""
    receipts: str = ""
    # Where the source stood: its place in a log, if it has one, and each partition's version.
    position: str = ""
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Seal:
    format: Literal[1] = 1
    id: str
    at: str
    # False while the last verification runs. It holds writes off all the same.
    is_confirmed: bool
    # Names of each server, any one of which identifies it.
    origins: tuple[str, ...]
    servers: tuple[str, ...]
    # Set if a whole file was cut over: then its patterns bring in no new table either.
    selection: str
    tables: tuple[SealedTable, ...]
    # The IDs of the obstacles that the user accepted.
    accepted: tuple[str, ...] = ()

    @property
    def reason(self) -> str:
        if self.is_confirmed:
            return f"sealed by the cutover of {self.at}. `cutover --unseal` lifts the seal"
        return (
            f"held by a cutover that began at {self.at}. If that was stopped, run `cutover` "
            "again, or `cutover --unseal`"
        )
