"""Arrow arrays from buffers. Arrow's own conversions import pandas, which takes 0.3 s and 40 MB."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray


def of_numbers(values: NDArray[Any], is_null: NDArray[np.bool_] | None = None) -> Any:
    present = (
        None if is_null is None else pyarrow.py_buffer(np.packbits(~is_null, bitorder="little"))
    )
    buffers = [present, pyarrow.py_buffer(np.ascontiguousarray(values))]
    return pyarrow.Array.from_buffers(pyarrow.from_numpy_dtype(values.dtype), len(values), buffers)


def of_bytes(values: Sequence[bytes]) -> Any:
    ends = np.cumsum([0, *map(len, values)], dtype=np.int64)
    buffers = [None, pyarrow.py_buffer(ends), pyarrow.py_buffer(b"".join(values))]
    return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(values), buffers)


def of_texts(values: Sequence[str]) -> Any:
    return of_bytes([value.encode() for value in values]).cast(pyarrow.string())


def numbers_in(column: Any) -> NDArray[Any]:
    """Of a table's column with no NULLs."""
    return np.from_dlpack(column.combine_chunks())
