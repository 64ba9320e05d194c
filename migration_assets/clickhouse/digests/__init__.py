"""Checksum schemes in ClickHouse's SQL. Each module here has a `SCHEME` and its `row_digest`."""

import pkgutil
from collections.abc import Callable, Sequence
from importlib import import_module

# An expression, its type on the source, and its type where it is read.
Value = tuple[str, str, str]

_MODULES = [import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]

DIGESTS: dict[str, Callable[[Sequence[Value]], str]] = {m.SCHEME: m.row_digest for m in _MODULES}
