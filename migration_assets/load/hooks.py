"""Runs the user's statements before and after a partition is written."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial

from migration_assets.clickhouse.sql.parameters import filled
from migration_assets.migration import Migration
from migration_assets.model.errors import (
    CancelledError,
    MigrationError,
    SealedError,
    UsageError,
    explained,
)
from migration_assets.model.partition import Partition
from migration_assets.model.plan import TablePlan
from migration_assets.plan.seals import refuse_sealed
from migration_assets.sources.base import SupportsSchedule
from migration_assets.targets.capabilities import SqlHooks

BEFORE, AFTER = "before_sql", "after_sql"

_SAMPLE = Partition("0", "0", 0, 0, "")


class Hooks:
    """The hooks of one table in one run, all of whose dates count from one moment."""

    def __init__(self, migration: Migration) -> None:
        self._migration = migration
        self._times = migration.settings.schedule.scheduled_times()

    def check(self, plan: TablePlan) -> None:
        """Raises if the target can tell that one of the table's statements is not valid."""
        for key in (BEFORE, AFTER):
            for number, sql in enumerate(self._statements(key, plan, _SAMPLE), 1):
                lead = f"Statement {number} in {key} of {plan.name} is not valid."
                with explained(lead, UsageError):
                    SqlHooks.of(self._migration.target).parse_sql(sql)

    def run(self, key: str, plan: TablePlan, partition: Partition) -> MigrationError | None:
        """Runs the statements under `key`, and returns the error that stopped them, if any."""
        for number, sql in enumerate(self._statements(key, plan, partition), 1):
            try:
                self._migration.retrying(partial(self._run, plan, sql))
            except SealedError as error:
                return error
            except CancelledError:
                raise
            except MigrationError as error:
                outcome = "nothing was written" if key == BEFORE else "the rows are published"
                return MigrationError(
                    f"Statement {number} in {key} failed, and {outcome}. The next run repeats "
                    f"before_sql and after_sql. {error}"
                )
        return None

    def _run(self, plan: TablePlan, sql: str) -> None:
        refuse_sealed(self._migration, plan.target.name)
        SqlHooks.of(self._migration.target).run_sql(sql)

    def _statements(self, key: str, plan: TablePlan, partition: Partition) -> Sequence[str]:
        entry = self._migration.settings.entry_for(plan.name)
        if not entry or not (templates := entry.before_sql if key == BEFORE else entry.after_sql):
            return ()
        values = {
            "partition": partition.key,
            "partition_id": partition.id,
            "database": plan.target.name.database,
            "table": plan.target.name.table,
        }
        try:
            return [filled(sql, self._scheduled(plan, partition), values) for sql in templates]
        except ValueError as error:
            raise UsageError(f"{key} of {plan.name}: {error}.") from None

    def _scheduled(self, plan: TablePlan, partition: Partition) -> datetime:
        """A partition that was chosen by a date keeps that date, whichever run loads it."""
        source, last = self._migration.source, self._times[-1]
        if partition is _SAMPLE or not isinstance(source, SupportsSchedule):
            return last
        day = source.business_date(plan, partition)
        return (
            self._migration.settings.schedule.scheduled_time_of(day, last.time()) if day else last
        )
