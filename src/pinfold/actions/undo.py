"""Reversing a run's own actions, newest first, and settling one that is in doubt."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Literal

from pinfold.actions.action import Action
from pinfold.actions.ledger import KeyHistory, requests_prefix
from pinfold.actions.runner import in_doubt_message
from pinfold.artifacts import code
from pinfold.errors import DamageError, ServiceError, UsageError
from pinfold.records.ledger import ActionRequest
from pinfold.secrets import Secrets
from pinfold.store import Store
from pinfold.store.objects import in_parallel

UndoStatus = Literal["undone", "never happened", "irreversible", "in doubt", "failed"]


@dataclass(frozen=True)
class ActionInEffect:
    """An action of the run that is, or may be, still in effect."""

    request: ActionRequest
    name: str
    history: KeyHistory

    @property
    def in_effect(self) -> bool:
        return self.history.holds(self.name)

    @property
    def began(self) -> datetime:
        assert self.history.last
        return self.history.last.began


@dataclass(frozen=True)
class UndoResult:
    action: str
    key: str
    item: str
    result: UndoStatus
    detail: str = ""

    @property
    def settled(self) -> bool:
        return self.result in ("undone", "never happened")


def in_effect(store: Store, run_id: str) -> list[ActionInEffect]:
    def look_up(name: str) -> ActionInEffect:
        request = store.read(name, ActionRequest)
        return ActionInEffect(request, name, KeyHistory.of(store, request.action, request.key))

    found = in_parallel(look_up, store.keys(requests_prefix(run_id)))
    in_effect = (each for each in found if each.in_effect)
    return sorted(in_effect, key=lambda each: each.began, reverse=True)


def undo(actions: list[ActionInEffect]) -> Iterator[UndoResult]:
    """Call it inside the run's bundle, whose code knows how each of its actions is undone."""
    for taken in actions:
        request = taken.request
        try:
            action = Action.declared_by(code.resolve(request.reference, request.action))
            assert action
            result, detail = _reverse(taken, action)
        except (ServiceError, DamageError):
            raise
        except Exception as error:
            result, detail = "failed", Secrets.from_env().clean(code.describe_error(error))
        yield UndoResult(request.action, request.key, request.item, result, detail)


def _reverse(taken: ActionInEffect, action: Action) -> tuple[UndoStatus, str]:
    request, history = taken.request, taken.history
    arguments = action.arguments_of(request)
    while taken.in_effect:
        last = history.last
        assert last
        if history.busy:
            return "failed", "another process is at work on it; try again"
        if history.unsettled and action.checkable:
            if history.take_over() and not history.settle(lambda: action.is_in_effect(arguments)):
                return "undone" if last.state == "undoing" else "never happened", ""
        elif last.state == "intended" or (last.state == "undoing" and not action.idempotent):
            return "in doubt", in_doubt_message(request.action, request.key)
        elif not action.reversible:
            return "irreversible", ""
        elif history.append("undoing", taken.name, last.receipt):
            history.undo(partial(action.undo, arguments, last.receipt))
    return "undone", ""


def settle(store: Store, action: str, key: str, *, in_effect: bool) -> None:
    """Record what a person found out about an action that is in doubt."""
    history = KeyHistory.of(store, action, key)
    if not history.unsettled:
        raise UsageError(f'{action} is not in doubt for the key "{key}"; nothing to settle')
    if history.busy or not history.take_over():
        raise UsageError(f'a run is at work on {action} for the key "{key}"; wait for it to end')
    history.settle(lambda: in_effect)
