"""Announces a refresh that removes most of a partition or table, and keeps the old rows."""

import time
from dataclasses import replace

from migration_assets.load.job import TableJob, loses_most
from migration_assets.model.commit_record import Lineage
from migration_assets.model.errors import MigrationError
from migration_assets.model.outcome import Notice
from migration_assets.staging.exports import KEEP_SECONDS, KeptCopy

# Besides the largest. A table that is used as a queue would otherwise get one for each batch.
_LATEST_COPIES = 4


def refuse_undoing_restore(job: TableJob, old: Lineage | None, new: Lineage) -> None:
    """Raises if the new rows would repeat the loss that `restore` took back."""
    if old and old.restored and _is_large_loss(job, old, new):
        raise MigrationError(
            f"This partition was restored to {old.written.rows:,} rows, and the source still "
            f"has only {new.written.rows:,}. Repair the source, or accept the loss with "
            "`prune --partition`."
        )


def keep_if_shrinking(job: TableJob, old: Lineage | None, new: Lineage) -> None:
    """Called ahead of the write, after which nothing remembers the old rows."""
    source_partition = job.source_partition(new.name)
    if not (old and source_partition and _is_large_loss(job, old, new)) or old in job.kept:
        return
    key, before, after = source_partition.key, old.written.rows, new.written.rows
    if keep_rows(job, old, key):
        job.kept.add(old)
        of_table = "" if loses_most(before, after) else ", as the table loses most of its rows"
        message = (
            f"Partition {key} loses {before - after:,} of its {before:,} rows{of_table}. For a "
            "week, `restore` can bring them back."
        )
        job.report(Notice(new.table, message))


def keep_rows(job: TableJob, lineage: Lineage, key: str) -> bool:
    """Keeps the feed's export, or else a copy of its live rows. Returns whether there were any."""
    exports, publisher = job.exports(lineage.table), job.live.publisher()
    # Batches of changes leave no export that has the rows as they are.
    if not job.plan.row_key and exports.intact(lineage.partition, lineage.attempt):
        exports.keep(lineage, key, job.commits.root)
        return True
    if not job.live.shard_partitions(lineage.targets):
        return False
    table, checksum = publisher.keep_copy(lineage.targets, time.time() + KEEP_SECONDS)
    copy = KeptCopy(
        table=table,
        checksum=checksum,
        fields=job.plan.written,
        columns=tuple(column.name for column in job.plan.target.stored_columns),
        lineage=replace(lineage, attempt="", base=""),
    )
    exports.keep(lineage, key, job.commits.root, copy)
    copies = [k for k in exports.kept(lineage.partition) if k.copy and k.target == job.commits.root]
    largest = max(copies, key=lambda kept: kept.rows)
    for kept in copies[:-_LATEST_COPIES]:
        if kept.copy and kept is not largest:
            exports.release(kept, delete_files=False)
            publisher.drop_copy(kept.copy.table)
    return True


def _is_large_loss(job: TableJob, old: Lineage, new: Lineage) -> bool:
    before, after = old.written.rows, new.written.rows
    # The table is judged first, while no partition of it has shrunk yet.
    return after < before and (job.is_losing_most_rows() or loses_most(before, after))
