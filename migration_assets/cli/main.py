"""The commands and their options."""

import atexit
import gc
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from migration_assets.model.errors import MigrationError, UsageError

_INTERRUPTED = 130

_file = click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
_port = click.option(
    "--port", type=click.IntRange(1, 65535), help="The UI's port on 127.0.0.1. [default: 3000]"
)


_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
_bizdate = click.option(
    "--bizdate",
    default="",
    metavar="DATE[..DATE]",
    help="The business date for ${bizdate}. [default: yesterday]",
)
_partition = click.option(
    "--partition", "partitions", multiple=True, help="Only this partition. Repeatable."
)
_table = click.option(
    "--table", "tables", multiple=True, help="Only this table or pattern. Repeatable."
)
_output = click.option(
    "--output",
    "-o",
    "outputs",
    multiple=True,
    type=click.Path(path_type=Path),
    help="The report's file: .html, .csv or .json. Repeatable. [default: HTML beside FILE]",
)
_full = click.option("--full", is_flag=True, help="Rely on no earlier check: scan everything.")


def _reporting(command: Callable[..., int]) -> Callable[..., int]:
    for option in (_json, _bizdate, _partition, _table, _file):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="migration-assets")
def commands() -> None:
    """Moves tables into ClickHouse through object storage, and proves that they arrived.

    FILE is one YAML file, or the vendor's INI files: the export's, the import's, or both.

    Exit status: 0 done and equal, 1 a failure or a difference, 2 a bad file or call.
    """


def _job_command(name: str, job: str, help_text: str) -> None:
    @commands.command(name, help=help_text)
    @_reporting
    def command(**call: Any) -> int:
        from migration_assets.cli.jobs import run_and_report

        return run_and_report(job, **call)


_job_command("run", "refresh", "Bring the target up to date once, and check it.")
_job_command("verify", "verify", "Compare source and target as they are now, value by value.")
_job_command("prune", "prune", "Drop the partitions that have left the source.")
_job_command("restore", "restore", "Take back a refresh or a prune that removed most rows.")


@commands.command()
@_reporting
def plan(**call: Any) -> int:
    """Check access and show what a run would do. Changes no table."""
    from migration_assets.cli.plan import show_plan

    return show_plan(**call)


@commands.command()
@_reporting
def status(**call: Any) -> int:
    """Show each table's partitions done, stale and failed, and its lag."""
    from migration_assets.cli.status import show_status

    return show_status(**call)


@commands.command()
@_reporting
@click.option(
    "--limit", type=click.IntRange(1, 1000), default=20, show_default=True, help="Rows to show."
)
def diff(**call: Any) -> int:
    """Show the rows that differ: diff FILE TABLE."""
    from migration_assets.cli.diff import show_differences

    return show_differences(**call)


@commands.command()
@_reporting
@_output
@_full
def report(**call: Any) -> int:
    """Verify what has changed, and write a report with one verdict."""
    from migration_assets.cli.cutover import show_report

    return show_report(**call)


@commands.command()
@_file
@_table
@_bizdate
@_output
@_full
@click.option(
    "--settle",
    type=click.IntRange(0, 3600),
    default=3,
    show_default=True,
    help="The least number of seconds for which the source must stand still.",
)
@click.option("--unseal", is_flag=True, help="Lift the seal instead.")
@_json
def cutover(unseal: bool, **call: Any) -> int:
    """Catch up, verify, and seal the target against this migration."""
    from migration_assets.cli.cutover import cut_over, lift_seal

    if unseal:
        return lift_seal(files=call["files"], tables=call["tables"], as_json=call["as_json"])
    return cut_over(**call)


@commands.command()
@_file
@_table
@click.option("--dry-run", is_flag=True, help="Only count what would go.")
@_json
def clean(**call: Any) -> int:
    """After a cutover, remove our staged files and scratch tables."""
    from migration_assets.cli.clean import clean_up

    return clean_up(**call)


@commands.command()
@_file
@_port
def up(files: tuple[Path, ...], port: int | None) -> int:
    """Serve the Dagster UI, and keep fresh what has been loaded."""
    from migration_assets.cli.up import serve_ui

    return serve_ui(files, port or 3000)


@commands.command()
@_file
def convert(files: tuple[Path, ...]) -> int:
    """Print the YAML that does what the INI files, or a DTS dbList, do."""
    from migration_assets.cli.convert import print_yaml

    return print_yaml(files)


@commands.command()
@click.option("--no-ui", is_flag=True, help="Exit when the migration is done.")
@_port
def demo(no_ui: bool, port: int | None) -> int:
    """Run a whole migration on local servers."""
    from migration_assets.cli.demo import run_demo

    return run_demo(with_ui=not no_ui, port=port)


def main() -> None:
    # Importing Dagster makes a great many objects that never become garbage.
    gc.set_threshold(50_000, 20, 50)
    atexit.register(gc.freeze)  # Collecting them at exit would take half a second.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    sys.exit(invoke(sys.argv[1:]))


def invoke(arguments: list[str]) -> int:
    try:
        return int(commands.main(arguments, "migration-assets", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return _INTERRUPTED
    except MigrationError as error:
        click.echo(f"Error: {error}", err=True)
        if "--json" in arguments:
            from migration_assets.cli.output import print_json

            print_json({"ok": False, "error": str(error)})
        return 2 if isinstance(error, UsageError) else 1
