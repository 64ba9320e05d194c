"""Reads a binary log: its bytes, its events, and as much of its rows as the caller needs."""
