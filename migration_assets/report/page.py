"""A report as one HTML page, with no script and nothing to fetch."""

import math
from collections import Counter
from datetime import timedelta

import jinja2

from migration_assets.model.report import PartitionReport, Report, State, TableReport
from migration_assets.report.plots import plots

_SHADES = 4


def as_html(report: Report) -> str:
    """Renders the report as a page."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = lambda value: "" if value is None else f"{value:,}"
    environment.filters["time"] = lambda text: text.replace("T", " ").removesuffix("Z")
    environment.filters["age"] = _age
    partitions = [partition for table in report.tables for partition in table.partitions]
    return environment.get_template("page.html.jinja").render(
        report=report,
        # Among hundreds, the reader looks for the few that are not verified.
        tables=sorted(report.tables, key=_is_verified),
        states=list(State),
        counts=Counter(partition.state for partition in partitions),
        partitions=partitions,
        plots=plots(report.loads),
        rows=_rows,
        shade=_shade,
        substitutions=_substitutions,
    )


def _is_verified(table: TableReport) -> bool:
    return all(partition.state is State.VERIFIED for partition in table.partitions)


def _age(seconds: int) -> str:
    return str(timedelta(seconds=seconds)) if seconds else ""


def _rows(partitions: list[PartitionReport], side: str) -> list[int]:
    return [getattr(partition, f"{side}_rows") or 0 for partition in partitions]


def _shade(partition: PartitionReport, largest: int) -> int:
    return max(1, math.ceil(_SHADES * (partition.source_rows or 0) / max(largest, 1)))


def _substitutions(table: TableReport) -> Counter[str]:
    return sum((Counter(partition.substitutions) for partition in table.partitions), Counter())
