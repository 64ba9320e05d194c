"""Readers for the INI files of the vendor's export and import scripts."""
