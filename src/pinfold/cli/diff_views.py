"""Differences between bundles and between runs, as a person reads them."""

from collections.abc import Sequence

from pinfold.bundles.diff import Change
from pinfold.cli.run_views import fate
from pinfold.cli.screen import Screen
from pinfold.history.compare import Agreement, Drift
from pinfold.progress import counted

_MOST_ITEMS = 20
_MOST_IDS = 10


def changes(screen: Screen, found: Sequence[Change]) -> None:
    for change in found:
        place = "" if change.path == change.name else f" ({change.path})"
        screen.line(f"{change.kind} {change.name}: {change.change}{place}")
        screen.diff(change.diff)
        for how, ids in change.documents or ():
            if ids:
                more = ", …" if len(ids) > _MOST_IDS else ""
                listed = ", ".join(ids[:_MOST_IDS]) + more
                screen.block(f"{counted(len(ids), 'document')} {how}: {listed}")
        if change.documents and not any(ids for _, ids in change.documents):
            screen.block("the same documents, indexed in another way")


def drift(screen: Screen, found: Sequence[Drift]) -> None:
    screen.table(None, ([each.kind, each.name, each.how] for each in found))


def agreement(screen: Screen, found: Agreement | None, sides: tuple[str, str]) -> None:
    if found is None:
        screen.line("Nothing can be compared, since one of the two runs has no results.")
        return
    screen.line(
        f"{found.same:,} of {counted(found.compared, 'item')} have the same result, and "
        f"{found.same_status:,} the same status."
    )
    for side, number in zip(sides, (found.only_before, found.only_after), strict=True):
        if number:
            screen.line(f"{counted(number, 'item')} only in {side}.")
    rows = [
        [each.id, *(f"{line['status']}\n{fate(line)}" for line in (each.before, each.after))]
        for each in found.changed[:_MOST_ITEMS]
    ]
    screen.table(["item", *sides], rows)
    if (unlisted := found.compared - found.same - len(rows)) > 0:
        screen.line(f"… and {unlisted:,} more")
