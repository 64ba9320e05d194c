"""The `clean` command."""

from collections.abc import Sequence
from pathlib import Path

from migration_assets.cli.output import console, count, print_json, print_table, size
from migration_assets.config.files import read_settings
from migration_assets.transfer.cleaning import clean
from migration_assets.transfer.migration import Migration


def clean_up(*, files: Sequence[Path], tables: Sequence[str], dry_run: bool, as_json: bool) -> int:
    settings = read_settings(files)
    dry_run = dry_run or settings.dry_run
    results = clean(Migration(settings), tables, dry_run=dry_run)
    if as_json:
        print_json({"ok": True, "dry_run": dry_run, "tables": results})
        return 0
    print_table(
        ("table", "files", "size", "left"),
        [(r.table, r.files, size(r.bytes), r.files_left) for r in results],
    )
    amount = (
        f"{count(sum(r.files for r in results), 'file')}, {size(sum(r.bytes for r in results))}"
    )
    verb = "Would remove" if dry_run else "Removed"
    console().print(f"{verb} {amount}, and any scratch tables. The seal stays.", style="green")
    return 0
