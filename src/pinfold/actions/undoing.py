"""Reversing a run's own actions, newest first, and settling one that is in doubt."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Literal

from pinfold.actions.action import Action
from pinfold.actions.ledger import Page, requests_prefix
from pinfold.actions.performing import in_doubt
from pinfold.artifacts import code
from pinfold.errors import DamageError, ServiceError, UsageError
from pinfold.records.ledger import Request
from pinfold.secrets import Secrets
from pinfold.store import Store
from pinfold.store.objects import in_parallel

Result = Literal["undone", "never happened", "irreversible", "in doubt", "failed"]


@dataclass(frozen=True)
class Taken:
    """An action of the run that is, or may be, still in effect."""

    request: Request
    name: str
    page: Page

    @property
    def in_effect(self) -> bool:
        return self.page.holds(self.name)

    @property
    def began(self) -> datetime:
        assert self.page.last
        return self.page.last.began


@dataclass(frozen=True)
class Reversal:
    action: str
    key: str
    item: str
    result: Result
    detail: str = ""

    @property
    def settled(self) -> bool:
        return self.result in ("undone", "never happened")


def outstanding(store: Store, run_id: str) -> list[Taken]:
    def look_up(name: str) -> Taken:
        request = store.read(name, Request)
        return Taken(request, name, Page.of(store, request.action, request.key))

    found = in_parallel(look_up, store.keys(requests_prefix(run_id)))
    in_effect = (each for each in found if each.in_effect)
    return sorted(in_effect, key=lambda each: each.began, reverse=True)


def undo(actions: list[Taken]) -> Iterator[Reversal]:
    """Call it inside the run's bundle, whose code knows how each of its actions is undone."""
    for taken in actions:
        request = taken.request
        try:
            action = Action.behind(code.resolve(request.reference, request.action))
            assert action
            result, detail = _reverse(taken, action)
        except (ServiceError, DamageError):
            raise
        except Exception as error:
            result, detail = "failed", Secrets.of().clean(code.describe(error))
        yield Reversal(request.action, request.key, request.item, result, detail)


def _reverse(taken: Taken, action: Action) -> tuple[Result, str]:
    request, page = taken.request, taken.page
    arguments = action.arguments_of(request)
    while taken.in_effect:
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
            page.reverse(partial(action.undo, arguments, last.receipt))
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
