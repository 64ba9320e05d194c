"""How the worker's engine reads each field of a line, and which values it must refuse."""

from collections.abc import Sequence
from dataclasses import dataclass

from migration_assets.sources.mysql.columns import Form, MySqlColumn
from migration_assets.sources.mysql.lines import UNSPELLABLE

_SIZED_TYPES = ("char", "varchar", "binary", "varbinary")
_FIELD_BYTES, _CHARACTER_BYTES = 36, 4


@dataclass(frozen=True)
class Parsed:
    """One column of a spool. The SQL is ClickHouse's."""

    name: str
    spooled_as: str
    value: str
    # An aggregate that shows a value which must stop the export, or is empty; and what to say.
    conversion_error: str = ""
    complaint: str = ""


def widest_row(columns: Sequence[MySqlColumn]) -> int:
    """The most bytes that a parsed row can take, or 0 if the types set no useful limit."""
    strings = [column for column in columns if column.form in (Form.TEXT, Form.BYTES)]
    if any(column.data_type not in _SIZED_TYPES for column in strings):
        return 0
    characters = sum(column.sizes[0] for column in strings)
    return len(columns) * _FIELD_BYTES + characters * _CHARACTER_BYTES


def parsed(column: MySqlColumn) -> Parsed:
    name, kind = f"field{column.position}", column.plain_type
    if column.form is Form.FLOAT:
        value = f"to{kind}(reinterpretAsFloat64({name}))"
        return Parsed(name, column.nullable("UInt64"), value)
    if column.form is Form.DATE and column.dates.zero == "stop":
        # The engine's parser would turn a day that does not exist into one that does.
        day = name if column.data_type == "date" else f"substring({name}, 1, 10)"
        is_unreal = "day < '0001' OR toString(toDate32OrZero(day)) != day"
        # Quicker than CAST, which may also fail on such a day before we have named it.
        moment = f"toDateTime64OrZero({name}, {column.sizes[0]}, 'UTC')"
        return Parsed(
            name,
            column.nullable("String"),
            f"toDate32OrZero({name})" if column.data_type == "date" else moment,
            f"arrayFirst(day -> {is_unreal}, groupUniqArray({day}))",
            (
                "is no date. To accept it, set `zero_dates: epoch` or `zero_dates: nullify` on "
                "the table."
            ),
        )
    if column.form is Form.TEXT and column.charset and not column.charset.startswith("utf"):
        is_unspellable = f"startsWith({name}, unhex('{UNSPELLABLE.hex()}'))"
        return Parsed(
            name,
            column.nullable(kind),
            name,
            f"anyIf(concat('0x', substring({name}, 2, 200)), {is_unspellable})",
            f"is {column.charset} that Unicode cannot spell. To copy the column's bytes as they "
            f"are, set `raw_columns: [{column.name}]` on the table.",
        )
    return Parsed(name, column.nullable(kind), name)
