"""One migration's files, and the folder that holds its state."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from migration_assets.config.files import read_settings
from migration_assets.config.settings import MigrationSettings
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.hashing import short_hash
from migration_assets.model.outcome import Outcome
from migration_assets.model.table import TableName

_OWN_INSTANCE = "telemetry:\n  enabled: false\nnux:\n  enabled: false\n"


class Listener:
    """Hears what a run in this process reports, once Dagster has recorded it."""

    def on_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        pass

    def on_stop(self, error: MigrationError) -> None:
        """The run as a whole cannot go on."""


@dataclass(frozen=True)
class Project:
    files: tuple[Path, ...]
    settings: MigrationSettings
    home: Path
    listener: Listener = field(default_factory=Listener)

    @classmethod
    def load(cls, *files: Path) -> "Project":
        settings = read_settings(files)
        files = tuple(sorted({file.resolve() for file in files}))
        state = files[0].with_name(f"{'+'.join(file.name for file in files[:3])}.state")
        home = os.environ.get("DAGSTER_HOME")
        return cls(
            files,
            settings,
            Path(home).expanduser().resolve() if home else state,
        )

    def dated(self, bizdate: str, scheduled_at: str = "") -> "Project":
        """As one run sees it: with what its scheduling parameters count from."""
        given = {"bizdate": bizdate, "scheduled_at": scheduled_at}
        schedule = self.settings.schedule.model_copy(update={k: v for k, v in given.items() if v})
        schedule.scheduled_times()  # refuses a bad date
        return replace(self, settings=self.settings.model_copy(update={"schedule": schedule}))

    @property
    def id(self) -> str:
        """Tells migrations apart that share a Dagster instance."""
        return short_hash(*map(str, self.files))

    @property
    def stamps(self) -> list[int]:
        """They change when a file does."""
        return [file.stat().st_mtime_ns for file in self.files if file.exists()]

    def syncs_rows(self, table: TableName) -> bool:
        entry = self.settings.entry_for(table)
        return entry is not None and entry.syncs_rows

    @property
    def snapshot_file(self) -> Path:
        return self.home / "migration-assets" / f"catalogue-{self.id}.json"

    def make_home(self) -> None:
        try:
            self.snapshot_file.parent.mkdir(parents=True, exist_ok=True)
            instance_file = self.home / "dagster.yaml"
            if not instance_file.exists():
                instance_file.write_text(_OWN_INSTANCE)
        except OSError as error:
            raise UsageError(
                f"Cannot keep state in {self.home}: {error.strerror}. "
                "Set DAGSTER_HOME to a folder that can be written."
            ) from None
