"""`pinfold gc`: delete what the store no longer needs."""

from functools import partial
from typing import Annotated

from typer import Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command, confirm
from pinfold.progress import counted


@command()
def gc(
    keep_days: Annotated[float, Option(min=0, help="Keep runs younger than this.")] = 90,
    keep_last: Annotated[int, Option(min=0, help="Keep each flow's newest runs.")] = 100,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Erase only this run.")] = None,
    yes: options.YesOpt = False,
) -> Output:
    """Delete old runs, and whatever no release or kept run needs."""
    from pinfold.history.gc import GcReport, collect_garbage
    from pinfold.store import gc, runs

    def print_report(report: GcReport) -> None:
        if not run:
            terminal.line(
                f"Retention: runs of the last {keep_days:g} days, each flow's newest "
                f"{keep_last:,}, and all that a release needs. {report.kept_runs:,} stay."
            )
        if not report.objects:
            return terminal.line("Nothing to delete.")
        terminal.line(
            f"{'Deleted' if report.deleted else 'To delete:'} {counted(len(report.runs), 'run')} "
            f"and {counted(len(report.bundles), 'bundle')}, {counted(report.objects, 'object')} "
            f"of {report.bytes / 1e6:,.1f} MB in all."
        )
        terminal.indented("\n".join(f"run {each}" for each in report.runs[:20]))
        terminal.indented("…" if len(report.runs) > 20 else "")
        return terminal.line(
            "" if report.deleted else "Their actions can then no longer be undone."
        )

    store = options.open_store()
    retention = gc.Retention(keep_days, keep_last, runs.resolve(store, run) if run else None)
    report = collect_garbage(store, retention, partial(confirm, yes, print_report))
    output = Output(report, lambda: print_report(report))
    return output.unconfirmed() if report.objects and not report.deleted else output
