"""Reads the vendor's INI files."""

from migration_assets.config.ini.documents import is_ini

__all__ = ["is_ini"]
