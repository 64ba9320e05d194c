"""The old path, for tests that still use it."""

from migration_assets.targets.bytehouse.scratch import ByteHousePendingAppend

__all__ = ["ByteHousePendingAppend"]
