"""Which of the source's tables the configuration asks for."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

from migration_assets.config.patterns import Pattern
from migration_assets.config.settings import MigrationSettings
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import UsageError
from migration_assets.model.table import TableName
from migration_assets.sources.base import Source
from migration_assets.transfer.planning.engine_filter import of_other_engines

MAX_TABLES = 10_000


def matching_names(settings: MigrationSettings, source: Source, *, strict: bool) -> list[TableName]:
    """`strict` refuses an entry that matches nothing, which is usually a typing mistake."""
    listed = source.list_tables([entry.pattern for entry in settings.tables])
    known = set(listed)
    for entry in settings.tables if strict else ():
        exact = entry.pattern.exact_name
        if not (exact in known if exact else any(map(entry.pattern.matches, listed))):
            raise UsageError(no_match(entry.name, entry.pattern, listed))
    names = [name for name in listed if settings.entry_for(name)]
    if len(names) > MAX_TABLES:
        raise UsageError(
            f"tables matches {len(names):,} tables; the limit is {MAX_TABLES:,}. "
            "Split them over several files."
        )
    return names


def discover(settings: MigrationSettings, source: Source, *, strict: bool = True) -> Catalogue:
    names = matching_names(settings, source, strict=strict)
    catalogue = source.describe(names)
    if others := of_other_engines(settings, catalogue):
        catalogue = source.describe([name for name in names if name not in others])
        catalogue.skipped |= others
    return replace(catalogue, is_complete=True)


def no_match(text: str, pattern: Pattern, names: Sequence[TableName]) -> str:
    spellings = {(str(n) if "." in text else n.table).lower(): str(n) for n in names}
    close = difflib.get_close_matches(text.lower(), spellings, n=1, cutoff=0.8)
    if close and (pattern.exact_name or not set(text) & set(".*?")):
        return f"No table is called {text}. Did you mean {spellings[close[0]]}?"
    return f"No table matches {text}. Check the name, its letter case, and the user's SELECT grant."
