"""The building blocks of settings, forgiving about letter case and stray spaces."""

import re
from typing import Annotated, Any, ClassVar, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    model_validator,
)

from migration_assets.model import secrets
from migration_assets.model.plan import ServerFacts

_SECONDS_IN = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def normal_key(key: object) -> str:
    return str(key).strip().lower()


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        str_strip_whitespace=True,
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
    )
    # The key that a bare value, written in place of the section, stands for.
    shorthand: ClassVar[str] = ""

    @property
    def reads_staged_files(self) -> bool:
        return getattr(self, "type", "") == "staged"

    @property
    def has_estimates(self) -> bool:
        return getattr(self, "type", "") == "mysql"

    def describe_server(self, facts: ServerFacts) -> str:
        kind = getattr(self, "type", "")
        place = facts.names[-1 if kind == "mysql" else 0].removeprefix(f"{kind}/")
        what = "files" if kind in ("staged", "none") else kind
        return f"{what} {facts.release} at {place}" if facts.version else f"{what} at {place}"

    @model_validator(mode="before")
    @classmethod
    def _with_normal_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {cls.shorthand: data} if cls.shorthand and not isinstance(data, cls) else data
        normal = {normal_key(key): value for key, value in data.items()}
        if len(normal) < len(data):
            raise ValueError("two keys differ only in letter case; remove one")
        return normal


def _seconds(value: object) -> object:
    match = re.fullmatch(r"([\d.]+)\s*([a-z]*)", normal_key(value))
    if not match or match[2] not in _SECONDS_IN:
        raise ValueError("expected a duration such as 30s, 5m or 2h")
    return float(match[1]) * _SECONDS_IN[match[2]]


def _remembered(secret: SecretStr) -> SecretStr:
    secrets.remember(secret.get_secret_value())
    return secret


def _setting_name(name: str) -> str:
    if not re.fullmatch(r"\w+", name):
        raise ValueError(f"{name!r} is not the name of a setting")
    return name.lower()


AnyCase = BeforeValidator(normal_key)
OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Duration = Annotated[str, Field(pattern=rf"^[\d.]+\s*({'|'.join(_SECONDS_IN)})$")]
Seconds = Annotated[float, BeforeValidator(_seconds, json_schema_input_type=float | Duration)]
# Wrapped before validation, so that spaces at its ends are kept.
Secret = Annotated[
    SecretStr,
    BeforeValidator(lambda value: SecretStr(value) if isinstance(value, str) else value),
    AfterValidator(_remembered),
]
Settings = dict[Annotated[str, AfterValidator(_setting_name)], str]


class TableOptions(Section):
    """The keys that one kind of source adds to an entry of `tables`."""

    @classmethod
    def of(cls, entry: Section) -> Self:
        """Returns the entry with these keys visible to the type checker."""
        return cast(Self, entry)
