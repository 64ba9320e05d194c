"""Each MySQL type: its type in ClickHouse, and the text in which its values travel."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from migration_assets.config.mysql import OutOfRangeDates, ZeroDates
from migration_assets.model.table import Column
from migration_assets.sources.mysql.quoting import unescaped


class Form(Enum):
    INTEGER = auto()
    DECIMAL = auto()
    FLOAT = auto()  # as the bits of a double, which no printer can round
    DATE = auto()
    DURATION = auto()  # in microseconds
    TEXT = auto()  # in UTF-8
    BYTES = auto()
    UUID = auto()


_LABEL = re.compile(r"'((?:[^']|'')*)'")
_MOMENT = "DateTime64({fraction}, 'UTC')"
_TEXTS = ("char", "varchar", "tinytext", "text", "mediumtext", "longtext", "set", "json")
_ADDRESSES = ("inet4", "inet6")
_BLOBS = ("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob", "vector")
_SHAPES = (
    *("geometry", "point", "linestring", "polygon", "multipoint", "multilinestring"),
    *("multipolygon", "geometrycollection", "geomcollection"),
)
TYPES: dict[str, tuple[str, Form]] = {
    "tinyint": ("{u}Int8", Form.INTEGER),
    "smallint": ("{u}Int16", Form.INTEGER),
    "mediumint": ("{u}Int32", Form.INTEGER),
    "int": ("{u}Int32", Form.INTEGER),
    "bigint": ("{u}Int64", Form.INTEGER),
    "bit": ("UInt{bits}", Form.INTEGER),
    "year": ("UInt16", Form.INTEGER),
    "decimal": ("Decimal({precision}, {scale})", Form.DECIMAL),
    "float": ("Float32", Form.FLOAT),
    "double": ("Float64", Form.FLOAT),
    "date": ("Date32", Form.DATE),
    "datetime": (_MOMENT, Form.DATE),
    "timestamp": (_MOMENT, Form.DATE),
    "time": ("Int64", Form.DURATION),
    "enum": ("String", Form.TEXT),
    "uuid": ("UUID", Form.UUID),
    **dict.fromkeys((*_TEXTS, *_ADDRESSES), ("String", Form.TEXT)),
    **dict.fromkeys((*_BLOBS, *_SHAPES), ("String", Form.BYTES)),
}


@dataclass(frozen=True)
class DatePolicy:
    zero: ZeroDates = "stop"
    out_of_range: OutOfRangeDates = "keep"


@dataclass(frozen=True, kw_only=True)
class MySqlColumn:
    name: str
    position: int  # from 0, as in the binlog
    data_type: str
    declared: str
    is_nullable: bool = False
    charset: str = ""
    extra: str = ""
    comment: str = ""
    # As information_schema shows it, and in ClickHouse's SQL if it has a translation.
    default: str | None = None
    target_default: str = ""
    # Its expression, on MariaDB. MySQL takes only deterministic ones, so there it is not needed.
    generated_as: str = ""
    is_raw: bool = False
    dates: DatePolicy = DatePolicy()
    # A TIMESTAMP that is read in a session outside UTC: see timestamps.py.
    is_local: bool = False

    @property
    def is_known(self) -> bool:
        return self.data_type in TYPES

    @property
    def form(self) -> Form:
        form = TYPES[self.data_type][1]
        is_bytes = form is Form.TEXT and (self.is_raw or self.charset == "binary")
        return Form.BYTES if is_bytes else form

    @property
    def is_integer(self) -> bool:
        return self.data_type.endswith("int") and self.form is Form.INTEGER

    @property
    def is_unsigned(self) -> bool:
        return " unsigned" in self.declared

    @property
    def is_virtual(self) -> bool:
        return "virtual" in self.extra.lower()

    @property
    def is_generated(self) -> bool:
        return self.is_virtual or "stored generated" in self.extra.lower()

    @cached_property
    def labels(self) -> list[str]:
        """Of an ENUM or a SET."""
        return [unescaped(label, quote="'") for label in _LABEL.findall(self.declared)]

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """The numbers in its declaration's brackets."""
        found = re.match(r"\w+\((\d+)(?:,(\d+))?\)", self.declared)
        return (int(found[1]), int(found[2] or 0)) if found else (0, 0)

    @property
    def plain_type(self) -> str:
        first, second = self.sizes
        return TYPES[self.data_type][0].format(
            u="U" * self.is_unsigned,
            bits=max(8, 2 ** (first - 1).bit_length()),
            precision=first,
            scale=second,
            fraction=first,
        )

    @property
    def may_be_null(self) -> bool:
        return self.is_nullable or (self.form is Form.DATE and self.dates.zero == "nullify")

    def nullable(self, kind: str) -> str:
        return f"Nullable({kind})" if self.may_be_null else kind

    @property
    def described(self) -> Column:
        kind = self.nullable(self.plain_type)
        default = "" if self.target_default == "NULL" else self.target_default
        return Column(
            self.name,
            f"LowCardinality({kind})" if self.data_type == "enum" else kind,
            default_kind="DEFAULT" if default else "",
            default=default,
            comment=self.comment,
            native_type=f"{self.declared} {self.charset}".strip(),
        )
