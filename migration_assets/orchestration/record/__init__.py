"""Progress as Dagster stores it: writing events, and reading them back."""
