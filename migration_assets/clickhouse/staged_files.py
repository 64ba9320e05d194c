"""How a server reads and writes the staging area."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from migration_assets.clickhouse.digests import Value
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.transports import QuerySettings
from migration_assets.clickhouse.types import WireColumn, format_settings, same_type, wire_column
from migration_assets.config.settings import MigrationSettings
from migration_assets.config.staging import StagingSettings
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Field, Route
from migration_assets.model.plan import Conversion

DIGEST_COLUMN = "_row_digest"


@dataclass(frozen=True)
class FileFormat:
    name: str
    extension: str
    compression: str


FORMATS = {
    Route.NATIVE: FileFormat("Native", "native.zst", "zstd"),
    Route.PARQUET: FileFormat("Parquet", "parquet", "none"),
    Route.JSON: FileFormat("JSONEachRow", "json.gz", "gzip"),
}


class FileLayout:
    """The columns of a staged file, and the way from values to them and back."""

    def __init__(
        self,
        route: Route,
        fields: Sequence[Field],
        rules: Sequence[Conversion],
        *,
        has_row_digests: bool = False,
    ) -> None:
        self.format = FORMATS[route]
        self.has_row_digests = has_row_digests
        self.fields = tuple(fields)
        self._wire = [self._wire_column(field, route, rules) for field in fields]
        # Readers take dots for nesting and treat some names with an underscore as virtual.
        self.names = [
            identifier(
                field.name if re.fullmatch(r"[A-Za-z]\w*", field.name, re.ASCII) else f"_c{i}"
            )
            for i, field in enumerate(fields)
        ]

    @property
    def wire_types(self) -> list[str]:
        return [wire.wire_type for wire in self._wire]

    @property
    def structure(self) -> str:
        columns = zip(self.names, self._wire, strict=True)
        digest = [f"{DIGEST_COLUMN} UInt64"] if self.has_row_digests else []
        return ", ".join([*(f"{name} {wire.wire_type}" for name, wire in columns), *digest])

    @property
    def settings(self) -> QuerySettings:
        # Above level 1, compression costs more time than it saves on the wire.
        return {**format_settings(self.format.name), "output_format_compression_level": 1}

    def encoded(self, expressions: Sequence[str]) -> list[str]:
        pairs = zip(self._wire, expressions, strict=True)
        return [wire.encode.replace("$value", expression) for wire, expression in pairs]

    @property
    def values(self) -> dict[str, Value]:
        return {
            field.name: (wire.decode.replace("$value", name), field.type, field.type)
            for field, wire, name in zip(self.fields, self._wire, self.names, strict=True)
        }

    def rows_sql(self, staging: "StagingSql", keys: Sequence[str]) -> str:
        """What `values` selects from."""
        return staging.files(keys, self.format, self.structure)

    def _wire_column(self, field: Field, route: Route, rules: Sequence[Conversion]) -> WireColumn:
        for rule in rules:
            if same_type(rule.type, field.type) and rule.decode and route is not Route.NATIVE:
                decode = f"CAST({rule.decode}, {literal(field.type)})"
                return WireColumn(wire_type=rule.wire_type, encode=rule.encode, decode=decode)
        try:
            return wire_column(field.type, self.format.name)
        except MigrationError as error:
            raise MigrationError(f"Column {field.name}: {error}") from None


class StagingSql:
    """The staging folder as one server addresses it.

    The text may hold keys, and those may expire: never log it, and make it anew for each try.
    """

    def __init__(self, settings: StagingSettings) -> None:
        self.settings = settings
        self._location = settings.location

    @property
    def keys(self) -> list[str]:
        """What the server is sent: nothing, two keys, or two and their session token."""
        if not self.settings.sends_keys:
            return []
        from migration_assets.config.credentials import current_keys

        return [key for key in current_keys(self.settings) if key]

    @property
    def has_temporary_keys(self) -> bool:
        return len(self.keys) > 2

    @property
    def _keys(self) -> list[str]:
        return [literal(key) for key in self.keys]

    def url(self, key: str = "") -> str:
        return self._location.url(key)

    def backup(self, prefix: str) -> str:
        if collection := self.settings.named_collection:
            return f"S3({identifier(collection)}, {literal(self._location.path(prefix))})"
        return f"S3({', '.join([literal(self.url(prefix)), *self._keys])})"

    def files(self, keys: Sequence[str], file_format: FileFormat, structure: str) -> str:
        """Exactly these files, in this order: a list of alternatives is not a wildcard."""
        path = keys[0]
        if len(keys) > 1:
            folder = posixpath.commonpath(keys) + "/"
            path = folder + "{" + ",".join(key.removeprefix(folder) for key in keys) + "}"
        layout = {
            "format": literal(file_format.name),
            "structure": literal(structure),
            "compression_method": literal(file_format.compression),
        }
        if collection := self.settings.named_collection:
            # Unlike `url`, `filename` can be given to a collection that is NOT OVERRIDABLE.
            named = {"filename": literal(self._location.path(path)), **layout}
            arguments = [identifier(collection), *map(" = ".join, named.items())]
        else:
            arguments = [literal(self.url(path)), *self._keys, *layout.values()]
        return f"s3({', '.join(arguments)})"


def backup_obstacle(settings: MigrationSettings) -> str:
    """Why BACKUP or RESTORE cannot reach the staging area; empty if both can."""
    ends = (end for end in (settings.source, settings.target) if end.type == "clickhouse")
    if any(StagingSql(settings.staging.seen_from(end.staging)).has_temporary_keys for end in ends):
        return "BACKUP and RESTORE take no temporary keys; staging.named_collection allows them"
    return ""
