"""`pinfold verify` and `gc`: check, repair and prune the store."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command, confirm
from pinfold.errors import UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.history.erasure.erase import ErasureReport

_MOST_LISTED = 20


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
        if any(each.fault == "unfinished" for each in report.problems):
            terminal.next_steps(("pinfold gc --where FIELD=VALUE", "as before, to finish it"))
        elif report.problems and repair:
            terminal.line("No good copy is here; try where the run was made, or in a backup.")
        elif report.problems:
            terminal.next_steps(("pinfold verify --repair", "restore what has a good copy"))

    return Output(report, render, 0 if report.ok else 1)


@command()
def gc(
    keep_days: Annotated[float, Option(min=0, help="Keep runs younger than this.")] = 90,
    keep_last: Annotated[int, Option(min=0, help="Keep each flow's newest runs.")] = 100,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Erase only this run.")] = None,
    where: Annotated[
        list[str] | None,
        Option(metavar="FIELD=VALUE", help="Erase only these items, from every run."),
    ] = None,
    yes: options.YesOpt = False,
) -> Output:
    """Delete old runs and unused objects, or erase a person."""
    from pinfold.history.gc import GcReport, collect_garbage
    from pinfold.store import gc, runs

    if where:
        if len(where) > 1 or run or gc.Retention(keep_days, keep_last) != gc.Retention():
            raise UsageError("give --where once, and without --run, --keep-days or --keep-last")
        return _erase(where[0], yes)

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
        if report.record:
            terminal.line(f"Recorded in {report.record}")

    store = options.open_store()
    retention = gc.Retention(keep_days, keep_last, runs.resolve(store, run) if run else None)
    report = collect_garbage(store, retention, partial(confirm, yes, print_report))
    output = Output(report, lambda: print_report(report))
    return output.unconfirmed() if report.objects and not report.deleted else output


def _erase(where: str, yes: bool) -> Output:
    from pinfold.history.erasure.erase import erase_items
    from pinfold.history.erasure.field_match import FieldMatch

    condition = FieldMatch.parse(where)
    report = erase_items(options.open_store(), condition, partial(confirm, yes, _print_erasure))
    output = Output(report, lambda: _print_erasure(report))
    return output.unconfirmed() if report.has_work and not report.deleted else output


def _print_erasure(report: "ErasureReport") -> None:
    what = f"{counted(report.erased, 'item')} from {counted(len(report.runs), 'run')}"
    if not report.has_work:
        terminal.line("No stored item matches, so there is nothing to erase.")
    elif report.unfinished:
        verb = "Finished" if report.deleted else "To finish first:"
        terminal.line(f"{verb} an erasure that was stopped, of {what}.")
    else:
        terminal.line(f"{'Erased' if report.deleted else 'To erase:'} {what}, counting trials.")
    _print_some([f"run {each}" for each in report.runs])
    also = {
        "{} that had them": (report.groups, "group"),
        "{}": (report.files, "input file"),
        "the requests and receipts of {}, which then cannot be undone": (report.actions, "action"),
        "ids and reasons in {} of evals, experiments or releases": (len(report.records), "record"),
        "{} that killed processes left, and no run owns": (report.leftovers, "object"),
    }
    if lines := [text.format(counted(*count)) for text, count in also.items() if count[0]]:
        terminal.heading("With them")
        terminal.indented("\n".join(lines))
    if report.mentions:
        terminal.heading("Other items that stay, and have something of theirs")
        items = ((f"item {m.item} of " if m.item else "", m) for m in report.mentions)
        _print_some([f"{item}run {each.run_id} has {each.has}" for item, each in items])
    terminal.heading("Out of Pinfold's reach")
    terminal.indented("\n".join(report.out_of_reach))
    if report.record:
        terminal.line()
        terminal.line(f"Recorded, without the value, in {report.record}")
    elif report.runs:
        terminal.line()
        terminal.line("These runs can then no longer be resumed or reused.")


def _print_some(lines: list[str]) -> None:
    terminal.indented("\n".join(lines[:_MOST_LISTED]))
    if (more := len(lines) - _MOST_LISTED) > 0:
        terminal.indented(f"… and {more:,} more, which --json lists")
