"""Reads and writes ClickHouse SQL as text. Nothing here talks to a server."""
