"""The kinds of source."""

from migration_assets.config.settings import MigrationSettings


def settings_model() -> type[MigrationSettings]:
    """Returns the model that validates a migration."""
    return MigrationSettings
