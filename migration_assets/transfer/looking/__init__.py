"""Answers questions about a migration, and changes no table."""
