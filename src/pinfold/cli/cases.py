"""`pinfold cases`: add a run's items to its flow's eval suite."""

import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.experiments.new_cases import AddedCases

_MOST_LISTED = 20


@command()
def cases(
    run: options.RunArg,
    rejected: Annotated[bool, Option("--rejected", help="Only the rejected items.")] = False,
    item: Annotated[
        list[str] | None, Option(metavar="ID", help="Only this item. Repeatable.")
    ] = None,
) -> Output:
    """Add a run's items to the suite, for a person to fill in."""
    from pinfold.bundles.project import Project
    from pinfold.experiments.new_cases import add_cases

    project = Project.find()
    result = add_cases(project, options.find_run(run), rejected=rejected, items=item or ())
    return Output(result, lambda: _print_added(result), 1 if result.skipped else 0)


def _print_added(result: "AddedCases") -> None:
    had = f" It already had {result.present:,}." if result.present else ""
    terminal.line(f"Added {counted(result.added, 'case')} to {result.table}.{had}")
    if renamed := [pair for pair in result.ids.items() if pair[0] != pair[1]]:
        terminal.table(["item", "id in the table"], renamed[:_MOST_LISTED], len(renamed))
    if skipped := list(result.skipped.items()):
        terminal.table(["not added", "why"], skipped[:_MOST_LISTED], len(skipped))
    if result.added and result.to_fill:
        terminal.line(
            f"Fill in: {', '.join(result.to_fill)}. An eval leaves a case out until then."
        )
    elif result.added:
        terminal.line("The table has no expected column to fill in, so the next eval tries them.")
    if result.dvc_add:
        terminal.line(f"Then keep this version with: dvc add {shlex.join(result.dvc_add)}")
