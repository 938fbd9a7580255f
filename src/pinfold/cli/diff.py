"""`pinfold diff`, and how changes to a bundle and to results are printed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command
from pinfold.cli.terminal import format_result
from pinfold.progress import counted
from pinfold.report.formatting import percent, points

if TYPE_CHECKING:
    from pinfold.bundles.diff import FileChange
    from pinfold.history.compare import Agreement
    from pinfold.history.shares import ShareChange

_MOST_ITEMS = 20
_MOST_IDS = 10
_REFERENCE = "a run, channel, bundle id or commit, or `.` for the working tree."


@command()
def diff(
    before: Annotated[str, Argument(metavar="A", help=f"Before: {_REFERENCE}")],
    after: Annotated[str, Argument(metavar="B", help=f"After: {_REFERENCE}")],
    flow: Annotated[str | None, Option(help="The flow, where A or B is a channel.")] = None,
) -> Output:
    """Compare two runs or bundles: changes, drift and outcomes."""
    from pinfold.bundles.project import Project
    from pinfold.history import compare

    report = compare.diff(options.open_store(), Project.nearest(), before, after, flow)

    def render() -> None:
        sides = {"A": report.a, "B": report.b}.items()
        terminal.table(None, ([name, s.title, f"bundle {s.bundle_id[:12]}"] for name, s in sides))
        terminal.heading("Changed by the team" if report.changes else "The bundles are the same.")
        print_changes(report.changes)
        if (drift := report.drift) is not None:
            terminal.heading("Drifted underneath" if drift else "Nothing drifted underneath.")
            terminal.table(None, ([each.kind, each.name, each.description] for each in drift))
            terminal.heading("Outcomes" if report.same_input else "Outcomes, on inputs that differ")
            if ids := report.changed_files:
                terminal.line(f"A file has changed in: {_listed(ids)}")
            print_agreement(report.agreement, ("A", "B"))
            _print_shares(report.shares)

    return Output(report, render)


def _listed(ids: Sequence[str]) -> str:
    return ", ".join(ids[:_MOST_IDS]) + (", …" if len(ids) > _MOST_IDS else "")


def _print_shares(shares: "Sequence[ShareChange]") -> None:
    if not shares:
        return
    moved = [each for each in shares if each.change]
    terminal.heading("Shares that differ" if moved else "The shares of all values are the same.")
    rows = (
        [
            f"{each.step}.{each.field}",
            terminal.one_line(each.value, 60),
            *map(percent, (each.before, each.after)),
            points(each.change),
        ]
        for each in moved[:_MOST_IDS]
    )
    terminal.table(["field", "value", "A", "B", "points"], rows, len(moved))


def print_changes(changes: "Sequence[FileChange]") -> None:
    for change in changes:
        path = "" if change.path == change.name else f" ({change.path})"
        terminal.line(f"{change.kind} {change.name}: {change.change}{path}")
        terminal.diff(change.diff)
        for how, ids in change.documents or ():
            if ids:
                terminal.indented(f"{counted(len(ids), 'document')} {how}: {_listed(ids)}")
        if change.documents and not any(ids for _, ids in change.documents):
            terminal.indented("the same documents, indexed in another way")


def print_agreement(agreement: "Agreement | None", sides: tuple[str, str]) -> None:
    if agreement is None:
        terminal.line("Nothing can be compared, since one of the two runs has no results.")
        return
    terminal.line(
        f"{agreement.same:,} of {counted(agreement.compared, 'item')} have the same result, and "
        f"{agreement.same_status:,} the same status."
    )
    for side, number in zip(sides, (agreement.only_before, agreement.only_after), strict=True):
        if number:
            terminal.line(f"{counted(number, 'item')} only in {side}.")
    differing = agreement.compared - agreement.same
    rows = (
        [item.id, *(f"{r['status']}\n{format_result(r)}" for r in (item.before, item.after))]
        for item in agreement.changed[:_MOST_ITEMS]
    )
    terminal.table(["item", *sides], rows, max(len(agreement.changed), differing))
