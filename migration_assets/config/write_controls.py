"""Keys of a `tables` entry that decide what is written to the target, whatever the source."""

import re
from fractions import Fraction
from typing import Annotated, Self

from pydantic import AfterValidator, ByteSize, Field, model_validator

from migration_assets.config.values import AnyCase, OneOrMany, Section
from migration_assets.model.shaping import Batch, OnConflict, OnFailedBatch, RejectLimit


def _valid_limit(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}|(100|[0-9]{1,2}(\.[0-9]{1,12})?) ?%", text):
        raise ValueError("expected a number of rows such as 10, or a share such as 0.1%")
    return text


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], OneOrMany]


class WriteControls(Section):
    # ClickHouse SQL for each column, over the copied columns under their names on the target.
    transform: dict[Text, Text] = {}
    add_columns: dict[Text, Text] = {}

    before_sql: Texts = ()
    after_sql: Texts = ()

    batch_rows: int | None = Field(default=None, ge=1, lt=2**63)
    batch_bytes: ByteSize | None = Field(default=None, ge=1, lt=2**63)
    on_failed_batch: Annotated[OnFailedBatch, AnyCase] = OnFailedBatch.STOP
    # Of one source partition.
    max_rejected: Annotated[str, AfterValidator(_valid_limit)] = "1000"

    unique_key: Texts = ()
    on_conflict: Annotated[OnConflict, AnyCase] = OnConflict.ERROR
    # Which of two rows is the later one. Unset: the columns of the source's sorting key.
    conflict_order: Texts = ()

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
        given = self.model_fields_set
        if not self.unique_key and given & {"on_conflict", "conflict_order"}:
            raise ValueError("on_conflict and conflict_order need a unique_key")
        if "max_rejected" in given and self.on_failed_batch is OnFailedBatch.STOP:
            raise ValueError("max_rejected needs `on_failed_batch: isolate` or `reject`")
        return self

    @property
    def shapes_rows(self) -> bool:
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
