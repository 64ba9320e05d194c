"""What a target does if it can compute columns and set rows aside."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from migration_assets.model.fingerprint import Fingerprint
from migration_assets.model.manifest import Field, Manifest
from migration_assets.model.plan import TablePlan
from migration_assets.model.shaping import SetAside, ShapedExport
from migration_assets.model.table import TableName

if TYPE_CHECKING:
    from migration_assets.targets.base import Claim, Parcel, Scratch


class Shaper(ABC):
    @abstractmethod
    def result_type(self, name: str, sql: str, inputs: Sequence[Field], table: TableName) -> str:
        """Raises if the expression cannot run, or could not be checked."""

    @abstractmethod
    def check(self, plan: TablePlan, probe_key: str) -> None:
        """Raises if it cannot keep the plan's batch size, or write rows that it sets aside."""

    @abstractmethod
    def reject(
        self, plan: TablePlan, claim: "Claim", shaped: ShapedExport, key: str
    ) -> SetAside | None:
        """Writes the rows that would not load to the file `key`.

        It may stop looking once it has found more than the limit.
        """

    @abstractmethod
    def fingerprints(
        self, plan: TablePlan, shaped: ShapedExport
    ) -> tuple[Fingerprint, Fingerprint]:
        """Of the files' rows that are not rejected: as exported, and as they will be written."""

    @abstractmethod
    def landing(
        self, plan: TablePlan, export: Manifest, instant: int | None
    ) -> dict[str, Fingerprint]:
        """What each target partition should hold of these rows at the instant."""

    @abstractmethod
    def settle_conflicts(
        self,
        plan: TablePlan,
        claim: "Claim",
        scratch: "Scratch",
        ids: Collection[str],
        prefix: str,
    ) -> dict[str, SetAside]:
        """Leaves one row of each key in these partitions, and writes the rest under the prefix.

        Under `mode: append` the live rows count too. Those that are to be replaced are written,
        and stay where they are.
        """

    @abstractmethod
    def merge(self, plan: TablePlan, merged: "Scratch", parcel: "Parcel") -> None:
        """Fills a scratch table with the parcel's rows, and the live rows that have other keys."""
