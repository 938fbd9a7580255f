"""`pinfold verify`: check and repair the store."""

from typing import Annotated

from typer import Argument, Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command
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
