"""Keeps the names that released records use for fields that the code calls otherwise."""

from typing import Any

from pydantic import Field


def stored_as(name: str) -> Any:
    """Returns the annotation that gives a field this name in its JSON record."""
    return Field(alias=name)
