"""`pinfold undo` and `settle`: reverse a run's actions, or resolve one that is in doubt."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pinfold.cli import environment, options, terminal
from pinfold.cli.command import Output, command, confirm
from pinfold.errors import UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.history.undo import UndoReport

_MOST_LISTED = 20


@command()
def undo(run: options.RunArg, yes: options.YesOpt = False, env: options.EnvOpt = None) -> Output:
    """Reverse a run's actions, newest first. It is safe to repeat."""
    from pinfold.history.undo import undo_run

    environment.enter_run(found := options.find_run(run), env)
    report = undo_run(found, partial(confirm, yes, _print_undo))
    output = Output(report, lambda: _print_undo(report), 1 if report.remaining else 0)
    return output.unconfirmed() if report.planned and not report.applied else output


def _print_undo(report: "UndoReport") -> None:
    actions = f"{counted(len(report.planned), 'action')} of run {report.run_id}"
    if report.applied:
        terminal.line(f"Undid {len(report.undone):,} of {actions}.")
        for each in report.remaining:
            terminal.indented(f'{each.action} "{each.key}": {each.result}')
            terminal.indented(each.detail, 4)
    elif listed := report.planned[:_MOST_LISTED]:
        terminal.line(f"To undo, newest first: {actions}")
        rows = ([a.action, a.key, a.item, "" if a.reversible else "irreversible"] for a in listed)
        terminal.table(["action", "key", "item", ""], rows, len(report.planned))
    else:
        terminal.line(f"Run {report.run_id} has no action in effect.")


@command()
def settle(
    action: Annotated[str, Argument(help="The action's name.")],
    key: Annotated[str, Argument(help="The action's business key.")],
    in_effect: Annotated[
        bool | None, Option("--in-effect/--not-in-effect", help="What you found when you checked.")
    ] = None,
) -> Output:
    """Record whether an action that is in doubt took effect."""
    from pinfold.actions import undo

    if in_effect is None or not action.isidentifier():
        raise UsageError("give the action's name and key, and --in-effect or --not-in-effect")
    undo.settle(options.open_store(), action, key, in_effect=in_effect)
    message = f'{action} {"will not" if in_effect else "may"} be taken again for the key "{key}".'
    value = {"action": action, "key": key, "in_effect": in_effect}
    return Output(value, lambda: terminal.line(message))
