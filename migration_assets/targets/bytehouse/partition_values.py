"""The old path, for tests that still use it."""

from migration_assets.targets.bytehouse.live import PartitionValues

__all__ = ["PartitionValues"]
