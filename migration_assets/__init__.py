"""Moves tables into ClickHouse through object storage, and proves that they arrived."""
