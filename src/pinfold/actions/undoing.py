"""Reversing a run's own actions, newest first, and settling one that is in doubt."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pinfold.actions.action import Action
from pinfold.actions.ledger import Page, requests_prefix
from pinfold.actions.performing import in_doubt
from pinfold.artifacts import code
from pinfold.errors import PinfoldError, UsageError
from pinfold.items import Item
from pinfold.records.ledger import Request
from pinfold.secrets import Secrets
from pinfold.store import Store
from pinfold.store.objects import in_parallel


@dataclass(frozen=True)
class Taken:
    """An action of the run that is, or may be, still in effect."""

    request: Request
    name: str
    page: Page


@dataclass(frozen=True)
class Reversal:
    action: str
    key: str
    item: str
    result: Literal["undone", "never happened", "irreversible", "in doubt", "failed"]
    detail: str = ""

    @property
    def settled(self) -> bool:
        return self.result in ("undone", "never happened")


def outstanding(store: Store, run_id: str) -> list[Taken]:
    def look_up(name: str) -> Taken:
        request = store.read(name, Request)
        return Taken(request, name, Page.of(store, request.action, request.key))

    found = in_parallel(look_up, store.keys(requests_prefix(run_id)))
    return sorted(filter(_in_effect, found), key=lambda each: each.request.at, reverse=True)


def _in_effect(taken: Taken) -> bool:
    last = taken.page.last
    return bool(last and last.request == taken.name and last.state not in ("released", "undone"))


def undo(actions: list[Taken]) -> Iterator[Reversal]:
    """Call it inside the run's bundle, whose code knows how each of its actions is undone."""
    for taken in actions:
        request = taken.request
        try:
            result, detail = _reverse(taken, code.resolve(request.reference, request.action))
        except PinfoldError:
            raise
        except Exception as error:
            result, detail = "failed", Secrets.of().clean(code.describe(error))
        yield Reversal(request.action, request.key, request.item, result, detail)


def _reverse(taken: Taken, action: Action) -> tuple[Any, str]:
    request, page = taken.request, taken.page
    arguments: dict[str, Any]
    if request.mapped:
        arguments = {name: Item(**value) for name, value in request.arguments.items()}  # type: ignore[arg-type]
    else:
        arguments = action.bind(request.arguments)
    while _in_effect(taken):
        last = page.last
        assert last
        if page.busy:
            return "failed", "another process is at work on it; try again"
        if page.unsettled and action.checkable:
            if page.take_over() and not page.settle_by(lambda: action.happened(arguments)):
                return "undone" if last.state == "undoing" else "never happened", ""
        elif last.state == "intended" or (last.state == "undoing" and not action.idempotent):
            return "in doubt", in_doubt(request.action, request.key)
        elif not action.reversible:
            return "irreversible", ""
        elif page.append("undoing", taken.name, last.receipt):
            try:
                action.undo(arguments, last.receipt)
            except Exception:
                page.give_up()
                raise
            page.append("undone", taken.name)
    return "undone", ""


def settle(store: Store, action: str, key: str, *, in_effect: bool) -> None:
    """Take a person's word for what became of an action that left no receipt."""
    page = Page.of(store, action, key)
    if not page.unsettled:
        raise UsageError(
            f'{action} is not in doubt for the key "{key}"; there is nothing to settle'
        )
    if page.busy or not page.take_over():
        raise UsageError(f'a run is at work on {action} for the key "{key}"; wait for it to end')
    page.settle_by(lambda: in_effect)
