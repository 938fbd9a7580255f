"""Commands about the effects that a run had on the world."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from pinfold.cli.frame import Answer, RunName, Yes, agreed, command, the_store
from pinfold.errors import UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen

_MOST_LISTED = 20


@command()
def undo(run: RunName, yes: Yes = False) -> Answer:
    """Reverse a run's own actions, newest first. Give it again to go on after an interruption."""
    from pinfold.history import undo
    from pinfold.store import runs

    found = runs.find(the_store(), run)
    taken = undo.plan(found)
    requests = [each.request for each in taken]
    planned = [
        each.model_dump(include={"action", "key", "item", "reversible"}) for each in requests
    ]
    document = {"run_id": found.id, "planned": planned, "undone": [], "remaining": []}

    def plan(screen: "Screen") -> None:
        if not taken:
            screen.line(f"Run {found.id} has no action in effect.")
            return
        screen.line(f"To undo, newest first: {counted(len(taken), 'action')} of run {found.id}")
        screen.table(
            ["action", "key", "item", ""],
            (
                [each.action, each.key, each.item, "" if each.reversible else "irreversible"]
                for each in requests[:_MOST_LISTED]
            ),
        )
        if len(taken) > _MOST_LISTED:
            screen.line(f"… and {len(taken) - _MOST_LISTED:,} more")

    if not taken or not agreed(yes, plan):
        return Answer(document, plan).unless_agreed(not taken)
    reversals = undo.carry_out(found, taken)
    left = [each for each in reversals if not each.settled]

    def show(screen: "Screen") -> None:
        done = len(reversals) - len(left)
        screen.line(f"Undid {done:,} of {counted(len(reversals), 'action')} of run {found.id}.")
        for each in left:
            screen.block(f'{each.action} "{each.key}": {each.result}')
            screen.block(each.detail, 4)

    document["undone"] = [asdict(each) for each in reversals if each.settled]
    document["remaining"] = [asdict(each) for each in left]
    return Answer(document, show, int(bool(left)))


@command()
def settle(
    action: Annotated[str, typer.Argument(help="The action's name.")],
    key: Annotated[str, typer.Argument(help="Its business key.")],
    in_effect: Annotated[
        bool | None, typer.Option("--in-effect/--not-in-effect", help="What you found.")
    ] = None,
) -> Answer:
    """Say what became of an action that is in doubt, once you have looked."""
    from pinfold.actions import undo

    if in_effect is None or not action.isidentifier():
        raise UsageError("give the action's name and key, and --in-effect or --not-in-effect")
    undo.settle(the_store(), action, key, in_effect=in_effect)
    outlook = "will not be taken again" if in_effect else "may be taken again"
    return Answer(
        {"action": action, "key": key, "in_effect": in_effect},
        lambda screen: screen.line(f'{action} {outlook} for the key "{key}".'),
    )
