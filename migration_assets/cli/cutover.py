"""The `report` and `cutover` commands."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from migration_assets.cli.call import Call
from migration_assets.cli.output import console, duration, print_json, print_table, printable
from migration_assets.cli.progress import Display
from migration_assets.model.report import Report, State
from migration_assets.model.seal import Seal
from migration_assets.orchestration.cutover import SignOff
from migration_assets.orchestration.local import open_instance
from migration_assets.report.files import check_destination, write_report
from migration_assets.transfer.cutover.sealing import unseal

_VERDICTS = {
    "ready": "Ready: everything is verified against the source as it is now.",
    "partial": "What was chosen is verified. That is not the whole migration.",
    "not ready": "Not ready.",
}


def show_report(call: Call, *, outputs: Sequence[Path], full: bool) -> int:
    # With --json, what is printed is the report.
    outputs = _checked(outputs or [_beside(call, "report")] * (not call.as_json))
    with _signing_off(call, full=full) as sign_off:
        report = sign_off.report()
    _deliver(report, outputs, _VERDICTS[report.verdict], as_json=call.as_json)
    return int(not report.ok)


def cut_over(call: Call, *, outputs: Sequence[Path], full: bool, settle: float) -> int:
    started = time.monotonic()
    outputs = _checked(outputs or [_beside(call, "cutover")])
    with _signing_off(call, full=full) as sign_off:
        result = sign_off.cut_over(settle, console(stderr=call.as_json).print)
    if isinstance(result, Seal):
        _say(f"Already {result.reason}.", {"sealed_at": result.at}, as_json=call.as_json)
        return 0
    verdict = "Not ready, so nothing is sealed. Stop all writes to the source, and mend the above."
    if result.ok:
        took = duration(time.monotonic() - started)
        verdict = f"Verified and sealed in {took}. The application can now write to the target."
    _deliver(result, outputs, verdict, as_json=call.as_json)
    return int(not result.ok)


def lift_seal(call: Call) -> int:
    names = unseal(call.migration, call.tables)
    message = (
        "Unsealed. The next run or sensor makes the target follow the "
        "source again, and undoes what was updated or deleted there."
    )
    document: dict[str, object] = {"unsealed": [str(name) for name in names]}
    _say(message if names else "Nothing of this file's is sealed.", document, as_json=call.as_json)
    return 0


@contextmanager
def _signing_off(call: Call, *, full: bool) -> Iterator[SignOff]:
    display = Display(console(stderr=call.as_json))
    project = replace(call.project, listener=display)
    try:
        with open_instance(project) as instance:
            yield SignOff(project, instance, call.selection, full)
    finally:
        display.close()


def _beside(call: Call, kind: str) -> Path:
    return call.project.files[0].with_suffix(f".{kind}.html")


def _checked(outputs: Sequence[Path]) -> Sequence[Path]:
    for path in outputs:
        check_destination(path)
    return outputs


def _say(message: str, document: dict[str, object], *, as_json: bool) -> None:
    if as_json:
        print_json({"ok": True, **document})
    else:
        console().print(message)


def _deliver(report: Report, outputs: Sequence[Path], verdict: str, *, as_json: bool) -> None:
    """The verdict comes first, since a write freeze may be waiting for it."""
    if as_json:
        print_json(asdict(report))
    else:
        _print(report)
        console().print(verdict, style="green" if report.ok else "red")
    for path in outputs:
        write_report(report, path)
        console(stderr=as_json).print(printable(f"Wrote {path}"))


def _print(report: Report) -> None:
    print_table(
        ("table", "partitions", "verified", "scanned now", "rows", "rejected"),
        [
            (
                table.table,
                len(table.partitions),
                sum(p.state is State.VERIFIED for p in table.partitions),
                sum(p.scanned for p in table.partitions),
                sum(p.target_rows or 0 for p in table.partitions),
                sum(p.rejected_rows for p in table.partitions),
            )
            for table in report.tables
        ],
    )
    for name, why in report.not_migrated.items():
        console().print(printable(f"{name}: not migrated: {why}"), style="yellow")
    for obstacle in report.obstacles:
        console().print(printable(f"{obstacle.table}: {obstacle.message}"), style="red")
