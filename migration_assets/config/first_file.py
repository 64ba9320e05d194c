"""The text of the file that `init` writes. Whatever came from a server stays text in it."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import yaml

from migration_assets.config.patterns import exact_part, exact_pattern, parse_pattern
from migration_assets.config.schema import SCHEMA_FILE
from migration_assets.config.urls import Section
from migration_assets.config.yaml_file import as_text
from migration_assets.model.table import TableName

_MOST_LISTED = 30
_LONGEST_COMMENT = 200

_HEADINGS = {
    "source": "The source is only read.",
    "staging": "Files pass through this folder. Keep it for this migration alone, until the end.",
    "target": "Missing databases and tables are created. Rows that others wrote are left alone.",
}
_HINTS = {
    "source": ("limits: {concurrency: 4}  # the load that it can bear",),
    "staging": ("named_collection: staging  # ClickHouse servers are then sent no keys",),
}
_TABLE_HINTS = {
    "clickhouse": ("order_by: [country, id]  # another design on the target",),
    "mysql": (
        "partition_by: {column: created_at, every: month}",
        "sync: rows  # for a hot table: move changed rows, not their partitions",
    ),
    "maxcompute": ("partitions: ds=${bizdate}  # yesterday's alone",),
}


@dataclass
class Findings:
    # A few words on each table and view.
    tables: dict[TableName, str] = field(default_factory=dict)
    # Those that cannot move as they are, with the reason.
    problems: dict[TableName, str] = field(default_factory=dict)


def first_file(sections: Mapping[str, Section], patterns: Sequence[str], found: Findings) -> str:
    """With no patterns, it covers each database in which something was found."""
    databases = dict.fromkeys(name.database for name in sorted(found.tables))
    lines = [
        f"# yaml-language-server: $schema={SCHEMA_FILE}",
        "# `migration-assets plan FILE` shows what `run` would do with this file.",
    ]
    for role, section in sections.items():
        lines += ["", f"# {_HEADINGS[role]}", f"{role}:", *(f"  {x}" for x in _keys(role, section))]
    lines += ["", "# Patterns also cover tables that are created later.", "tables:"]
    for text in patterns or [f"{exact_part(database)}.*" for database in databases] or ["*.*"]:
        lines += [f"  - {_scalar(text)}", *_listing(text, found)]
    lines += _example(sections["source"].values["type"], found)
    if found.problems:
        lines += ["", "# These cannot move yet. Mend each, or leave it behind:", "# exclude:"]
        for name, reason in found.problems.items():
            lines.append(f"#   - {_scalar(exact_pattern(name))}  # {_comment(reason)}")
    else:
        lines += ["", "# To leave tables behind:", '# exclude: ["*.tmp_*"]']
    return "\n".join(lines) + "\n"


def _keys(role: str, section: Section) -> Iterator[str]:
    yield from (f"{key}: {_scalar(value)}" for key, value in section.values.items())
    yield from (f'{key}: "{{{{ env.{name} }}}}"' for key, name in section.variables.items())
    yield from (f"# {h}" for h in _HINTS.get(role, ()) if h.split(":")[0] not in section.values)


def _listing(text: str, found: Findings) -> Iterator[str]:
    pattern = parse_pattern(text)
    names = [name for name in found.tables if pattern.matches(name)]
    labels = [_comment(str(name)) for name in names[:_MOST_LISTED]]
    width = min(40, max(map(len, labels), default=0))
    for name, label in zip(names, labels, strict=False):
        yield f"    # {label:{width}}  {_comment(found.tables[name])}".rstrip()
    if more := len(names) - len(labels):
        yield f"    # and {more:,} more"


def _example(kind: str, found: Findings) -> Iterator[str]:
    name = next(iter(found.tables), TableName("shop", "orders"))
    yield "\n  # An entry that names a table outranks the patterns:"
    yield f"  # - name: {_scalar(exact_pattern(name))}"
    for hint in ("to: archive.*", "where: id > 0", "exclude_columns: [notes]", *_TABLE_HINTS[kind]):
        yield f"  #   {hint}"


def _scalar(value: str) -> str:
    """On one line, and bare only where every YAML reader takes it as it looks."""
    is_bare = re.fullmatch(r"[A-Za-z0-9_][\w.*/-]*(:[\w./-]+)*", value, re.ASCII)
    if is_bare and value.lower() != "null":
        return value
    quoted = yaml.safe_dump(
        as_text(value), default_style='"', allow_unicode=True, width=sys.maxsize
    )
    return quoted.strip()


def _comment(text: str) -> str:
    """With nothing that ends a line, or that YAML forbids even in a comment."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_LONGEST_COMMENT])
