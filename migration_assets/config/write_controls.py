"""Keys of a `tables` entry that decide what is written to the target, whatever the source."""

import re
from fractions import Fraction
from typing import Annotated, Self

from pydantic import AfterValidator, ByteSize, Field, model_validator

from migration_assets.config.values import AnyCase, OneOrMany, Section
from migration_assets.model.transforms import Batch, OnConflict, OnFailedBatch, RejectLimit


def _valid_limit(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}|(100|[0-9]{1,2}(\.[0-9]{1,12})?) ?%", text):
        raise ValueError("expected a number of rows such as 10, or a share such as 0.1%")
    return text


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], OneOrMany]


class WriteControls(Section):
    """Transforms and write controls."""

    transform: dict[Text, Text] = Field(
        default={}, description="By column: ClickHouse SQL that replaces the copied value."
    )
    add_columns: dict[Text, Text] = Field(
        default={}, description="By name: ClickHouse SQL for a further column."
    )

    before_sql: Texts = Field(
        default=(), description="Statements to run on the target before each due partition."
    )
    after_sql: Texts = Field(
        default=(), description="Statements to run on the target after each due partition."
    )

    batch_rows: int | None = Field(
        default=None,
        ge=1,
        lt=2**63,
        description="The most rows in one written block. Unset: the server's choice.",
    )
    batch_bytes: ByteSize | None = Field(
        default=None,
        ge=1,
        lt=2**63,
        description="The most bytes in one written block. Unset: the server's choice.",
    )
    on_failed_batch: Annotated[OnFailedBatch, AnyCase] = Field(
        default=OnFailedBatch.STOP,
        description="On a bad row: `stop` its partition, `isolate` the row, or `reject` its batch.",
    )
    max_rejected: Annotated[str, AfterValidator(_valid_limit)] = Field(
        default="1000",
        description="For each source partition: a number of rows, or a share such as `0.1%`.",
    )

    unique_key: Texts = Field(default=(), description="Columns whose values no two rows may share.")
    on_conflict: Annotated[OnConflict, AnyCase] = Field(
        default=OnConflict.ERROR,
        description=(
            "When two rows share the key: stop with an `error`, `replace` the earlier row, or "
            "`keep` it."
        ),
    )
    conflict_order: Texts = Field(
        default=(),
        description="Columns that say which row is the later one. Unset: the source's sorting key.",
    )

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
        given = self.model_fields_set
        if not self.unique_key and given & {"on_conflict", "conflict_order"}:
            raise ValueError("on_conflict and conflict_order need a unique_key")
        if "max_rejected" in given and self.on_failed_batch is OnFailedBatch.STOP:
            raise ValueError("max_rejected needs `on_failed_batch: isolate` or `reject`")
        return self

    @property
    def transforms_rows(self) -> bool:
        """Whether the target may hold other rows than the export."""
        rejects = self.on_failed_batch is not OnFailedBatch.STOP
        return bool(self.transform or self.add_columns or self.unique_key or rejects)

    @property
    def batch(self) -> Batch:
        return Batch(self.batch_rows or 0, int(self.batch_bytes or 0))

    @property
    def reject_limit(self) -> RejectLimit:
        text = self.max_rejected
        return RejectLimit(Fraction(text.rstrip(" %")), is_percentage=text.endswith("%"))
