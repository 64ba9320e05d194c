"""Reads stored rows under both the old and the new MySQL row hash, for the checksum upgrade."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from migration_assets.clickhouse.checksum import digest_sql
from migration_assets.clickhouse.digests import mysql_crc
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.shaped_rows import SET_ASIDE_FORMAT, SHAPING_SETTINGS
from migration_assets.clickhouse.transports import QuerySettings
from migration_assets.model.fingerprint import EMPTY, Fingerprint, total
from migration_assets.model.manifest import Field, Manifest
from migration_assets.model.partition import Slot
from migration_assets.model.plan import TablePlan
from migration_assets.model.row_sync import DIGEST
from migration_assets.model.shaping import SetAside
from migration_assets.model.table import Column
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.planning.row_plan import digest_column_sql

# In a file of rows that were set aside, each line's text up to its hash, and that hash.
_STORED_HASH = re.compile(rb'^(\{"reason":"(?:[^"\\]|\\.)*","digest":"?)\d+', re.MULTILINE)
_SET_ASIDE_SETTINGS: QuerySettings = {
    **SHAPING_SETTINGS,
    "max_threads": 1,  # Keeps the lines in order.
    "date_time_input_format": "best_effort",
    "input_format_json_read_numbers_as_strings": 1,
    "precise_float_parsing": 1,
}


@dataclass(frozen=True)
class Rehashed:
    """The checksums of one set of rows under the old scheme and the new."""

    old: Fingerprint = EMPTY
    new: Fingerprint = EMPTY

    def __add__(self, other: "Rehashed") -> "Rehashed":
        return Rehashed(self.old + other.old, self.new + other.new)

    def upgrade(self, recorded: Fingerprint) -> Fingerprint:
        """Returns the new checksum if these are the recorded rows, and otherwise the record."""
        return self.new if recorded == self.old else recorded


def old_plan(plan: TablePlan) -> TablePlan:
    """The plan as the old scheme made it."""
    scheme, shaping = mysql_crc.REPLACED[plan.digest], plan.shaping
    if shaping and plan.row_key:
        sql = digest_column_sql(scheme, plan.columns)
        computed = (c._replace(sql=sql) if c.name == DIGEST else c for c in shaping.computed)
        shaping = replace(shaping, computed=tuple(computed))
    return replace(plan, digest=scheme, shaping=shaping)


class Rehasher:
    """Reads on the target's server. The plan's target must be the table as it is now."""

    def __init__(self, migration: Migration, plan: TablePlan) -> None:
        self._migration, self._plan = migration, plan
        self._schemes = mysql_crc.REPLACED[plan.digest], plan.digest

    def live(self, fields: Sequence[Field], ids: Collection[str]) -> dict[Slot, Rehashed]:
        """Reads the target's partitions. Empty if the table has lost one of the columns."""
        plan, target = self._plan, self._migration.target
        if not all(plan.target.column(field.name) for field in fields):
            return {}
        # In this order, a write in between fails the old checksum and cannot enter the new one.
        new = target.open(plan).fingerprints(fields, ids)
        old = target.open(old_plan(plan)).fingerprints(fields, ids)
        return {slot: Rehashed(old[slot], new[slot]) for slot in old.keys() & new.keys()}

    def export(self, manifest: Manifest) -> Rehashed:
        """Reads the export's own files, without those of its base."""
        if not manifest.files:
            return Rehashed()
        # The files may have columns that the target has since lost.
        table = replace(self._plan.target, columns=tuple(Column(*f) for f in manifest.fields))
        reader = self._migration.target.open(replace(self._plan, target=table))
        rows = reader.staged_rows(manifest, instant=None)
        sums = ", ".join(f"sum({digest_sql(scheme, rows.values)})" for scheme in self._schemes)
        sql = f"SELECT count(), {sums} {rows.clauses(rows.ids)}"
        [(count, old, new)] = rows.node.rows(sql, rows.settings, heavy=True)
        return Rehashed(Fingerprint(count, old), Fingerprint(count, new))

    def set_aside(self, rows: SetAside, fields: Sequence[Field]) -> SetAside:
        """Gives each line of the files its new hash, and returns their new record."""
        found = sum((self._rewrite(key, fields) for key in rows.files), Rehashed())
        return replace(rows, fingerprint=found.upgrade(rows.fingerprint))

    def _rewrite(self, key: str, fields: Sequence[Field]) -> Rehashed:
        bucket, settings = self._migration.bucket, self._migration.settings
        if not (body := bucket.get(key)):
            return Rehashed()
        node, staging = self._migration.target.file_reader(settings.staging)
        # The JSON parser rounds floats, so they are read as text.
        types = {n: "Nullable(String)" if _is_float(kind) else kind for n, kind in fields}
        members = ", ".join(f"{identifier(name)} {kind}" for name, kind in types.items())
        file = staging.files([key], SET_ASIDE_FORMAT, f"digest UInt64, row Tuple({members})")
        values = {
            name: (f"CAST(tupleElement(row, {n}), {literal(kind)})", kind, kind)
            for n, (name, kind) in enumerate(fields, 1)
        }
        hashes = ", ".join(digest_sql(scheme, values) for scheme in self._schemes)
        lines = node.rows(f"SELECT digest, {hashes} FROM {file}", _SET_ASIDE_SETTINGS, heavy=True)
        is_whole = len(_STORED_HASH.findall(body)) == len(lines)
        if not is_whole or any(stored not in (old, new) for stored, old, new in lines):
            return Rehashed()
        if any(stored != new for stored, _, new in lines):
            new_hashes = (b"%d" % new for _, _, new in lines)
            bucket.put(key, _STORED_HASH.sub(lambda line: line[1] + next(new_hashes), body))
        return Rehashed(
            total(Fingerprint(1, old) for _, old, _ in lines),
            total(Fingerprint(1, new) for _, _, new in lines),
        )


def _is_float(kind: str) -> bool:
    return kind.removeprefix("Nullable(").startswith("Float")
