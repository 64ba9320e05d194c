"""Writes the reference page and the JSON Schema from the models, into the folder that is named."""

import inspect
import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ByteSize, SecretStr
from pydantic.fields import FieldInfo

from migration_assets.config.registry import settings_model
from migration_assets.config.schema import SCHEMA_FILE, schema_text
from migration_assets.config.servers import ServerSettings
from migration_assets.config.tables import TableSettings
from migration_assets.config.values import TableOptions, classes_in

Model = type[BaseModel]

_PREFACE = """\
# Configuration reference

<!-- Generated from the descriptions in the settings classes by `make docs`. -->

Every key of a migration file. [Configuration](configuration.md) explains the syntax. Keys in bold
are required, and one value will do in place of a list.
"""
_KINDS: dict[object, str] = {
    bool: "boolean",
    int: "integer",
    str: "text",
    ByteSize: "size",
    SecretStr: "secret",
    Path: "file",
    float: "duration",
}
_CONTAINERS: dict[object, str] = {tuple: "list", dict: "mapping"}
_UNITS = (("h", 3600), ("m", 60), ("s", 1))


def generated_files() -> dict[str, str]:
    """Returns the text of each generated file, by its name."""
    return {"reference.md": _Page().text(), SCHEMA_FILE: schema_text()}


class _Page:
    """The reference page."""

    def __init__(self) -> None:
        # Each section comes once, under the first path that leads to it.
        self._titles: dict[Model, str] = {settings_model(): "Top level"}
        self._name_sections(settings_model(), "")

    def text(self) -> str:
        """Returns the page as Markdown."""
        lines = [line for model in self._titles for line in self._section(model)]
        return "\n".join([_PREFACE, *lines])

    def _name_sections(self, parent: Model, path: str) -> None:
        for key, field in parent.model_fields.items():
            for model in classes_in(field.annotation, BaseModel):
                if model not in self._titles:
                    kind = _kind_of(model)
                    self._titles[model] = f"`{path}{key}`" + (f" of type `{kind}`" if kind else "")
                    self._name_sections(model, f"{path}{key}.")

    def _section(self, model: Model) -> Iterator[str]:
        yield f"## {self._titles[model]}\n"
        left = dict(model.model_fields)
        if _kind_of(model):
            del left["type"]
        groups = {base: {key: left.pop(key) for key in keys} for base, keys in _groups(model)}
        yield from self._table(left)
        for base, fields in groups.items():
            heading, _, more = inspect.cleandoc(base.__doc__ or base.__name__).partition("\n\n")
            yield f"### {heading.rstrip('.')}\n" + (f"\n{more}\n" if more else "")
            yield from self._table(fields)

    def _table(self, fields: dict[str, FieldInfo]) -> Iterator[str]:
        yield "| Key | Value | Default | Meaning |\n|---|---|---|---|"
        for key, field in fields.items():
            name = f"**`{key}`**" if field.is_required() else f"`{key}`"
            values = " or ".join(dict.fromkeys(self._values(field.annotation)))
            meaning = (field.description or "").replace("|", "\\|")
            yield f"| {name} | {values} | {_default(field)} | {meaning} |"
        yield ""

    def _values(self, annotation: Any) -> Iterator[str]:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if annotation in self._titles:
            anchor = "".join(c for c in self._titles[annotation] if c not in "`.").replace(" ", "-")
            yield f"[{_kind_of(annotation) or 'keys'}](#{anchor})"
        elif origin is Literal or (inspect.isclass(annotation) and issubclass(annotation, Enum)):
            yield ", ".join(f"`{choice}`" for choice in arguments or annotation)
        elif origin in _CONTAINERS:
            inner = " or ".join(self._values(arguments[origin is dict]))
            yield _CONTAINERS[origin] + ("" if inner == "text" else f" of {inner}")
        elif origin:
            yield from (value for argument in arguments for value in self._values(argument))
        elif inspect.isclass(annotation) and annotation in _KINDS:
            yield _KINDS[annotation]


def _groups(model: Model) -> Iterator[tuple[Model, list[str]]]:
    """Yields the classes that add keys to an entry of `tables`, each with those keys."""
    if not issubclass(model, TableSettings):
        return
    of_sources = (base for base in model.__mro__[1:] if issubclass(base, TableOptions))
    for base in (*reversed(TableSettings.__bases__), *of_sources):
        if keys := [key for key in inspect.get_annotations(base) if key in model.model_fields]:
            yield base, keys


def _kind_of(model: Model) -> str:
    """Returns the value of `type` that chooses this model, if one does."""
    return model.type_name() if issubclass(model, ServerSettings) else ""


def _default(field: FieldInfo) -> str:
    value = None if field.is_required() else field.default
    match value:
        case bool():
            return f"`{str(value).lower()}`"
        case ByteSize():
            return f"`{value.human_readable().replace('.0', '')}`"
        case float():
            unit, length = next((u for u in _UNITS if value % u[1] == 0), _UNITS[-1])
            return f"`{value / length:g}{unit}`"
        case tuple():
            return ", ".join(f"`{item}`" for item in value)
        case int() | str() if value != "":
            return f"`{value}`"
    return ""


if __name__ == "__main__":
    for name, text in generated_files().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
