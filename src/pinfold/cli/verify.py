"""`pinfold verify` and `gc`: check, repair and prune the store."""

from functools import partial
from typing import Annotated

from typer import Argument, Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command, confirm
from pinfold.progress import counted


@command()
def verify(
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Check only this run.")] = None,
    repair: Annotated[bool, Option("--repair", help="Restore from a cache or DVC remote.")] = False,
) -> Output:
    """Check every hash, and list the damage and the runs it affects."""
    from pinfold.bundles.project import Project
    from pinfold.history.verify import verify_store
    from pinfold.store import runs

    store = options.open_store()
    report = verify_store(store, Project.nearest(), run and runs.resolve(store, run), repair=repair)

    def render() -> None:
        for each in report.repaired:
            terminal.line(f"repaired: {each.what} ({each.key})")
        for each in report.problems:
            terminal.line(each.fault, f": {each.what} ({each.key})")
            if each.runs:
                more = f", and {len(each.runs) - 10:,} more" if len(each.runs) > 10 else ""
                terminal.indented(f"affects {', '.join(each.runs[:10])}{more}")
        found = "no problems" if report.ok else counted(len(report.problems), "problem")
        terminal.line(f"Checked {counted(report.checked, 'object')}: {found}.")
        if report.problems and repair:
            terminal.line("No good copy is here; try where the run was made, or in a backup.")
        elif report.problems:
            terminal.next_steps(("pinfold verify --repair", "restore what has a good copy"))

    return Output(report, render, 0 if report.ok else 1)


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
            terminal.line("Nothing to delete.")
            return
        terminal.line(
            f"{'Deleted' if report.deleted else 'To delete:'} {counted(len(report.runs), 'run')} "
            f"and {counted(len(report.bundles), 'bundle')}, {counted(report.objects, 'object')} "
            f"of {report.bytes / 1e6:,.1f} MB in all."
        )
        terminal.indented("\n".join(f"run {each}" for each in report.runs[:20]))
        terminal.indented("…" if len(report.runs) > 20 else "")
        terminal.line("" if report.deleted else "Their actions can then no longer be undone.")

    store = options.open_store()
    retention = gc.Retention(keep_days, keep_last, runs.resolve(store, run) if run else None)
    report = collect_garbage(store, retention, partial(confirm, yes, print_report))
    output = Output(report, lambda: print_report(report))
    return output.unconfirmed() if report.objects and not report.deleted else output
