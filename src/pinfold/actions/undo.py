"""Reversing a run's own actions, newest first, and settling one that is in doubt."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, Literal

from pinfold.actions import ledger
from pinfold.actions.action import Action
from pinfold.actions.ledger import KeyHistory
from pinfold.actions.runner import in_doubt_message
from pinfold.artifacts import code
from pinfold.errors import DamageError, ServiceError, UsageError
from pinfold.records.ledger import ActionRequest, LedgerEntry, requests_prefix
from pinfold.secrets import Secrets
from pinfold.store import Store
from pinfold.store.objects import in_parallel

UndoStatus = Literal["undone", "never happened", "irreversible", "in doubt", "failed"]

_LOOKAHEAD = 4
_SLOW_WRITE_SECONDS = 0.02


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


def in_effect(
    store: Store, run_id: str, known: Iterable[ActionInEffect] = ()
) -> list[ActionInEffect]:
    """The run's actions, newest first. Those that are `known` are not read again."""
    by_name = {each.name: each for each in known}
    new = (name for name in store.keys(requests_prefix(run_id)) if name not in by_name)
    found = (each for each in [*by_name.values(), *look_up(store, new)] if each.in_effect)
    return sorted(found, key=lambda each: each.began, reverse=True)


def look_up(store: Store, requests: Iterable[str]) -> list[ActionInEffect]:
    """The actions whose requests have these keys in the store."""

    def read(name: str) -> ActionInEffect:
        request = store.read(name, ActionRequest)
        return ActionInEffect(request, name, KeyHistory.of(store, request.action, request.key))

    return list(in_parallel(read, requests))


def undo(actions: list[ActionInEffect]) -> Generator[UndoResult, None, None]:
    """Call it inside the run's bundle, whose code knows how each of its actions is undone."""
    with ThreadPoolExecutor(2 * _LOOKAHEAD) as pool:
        yield from _Undoer(pool, actions).results()


class _Undoer:
    """Runs the undos one at a time, and hides a slow store's writes behind them.

    It then announces the next few undos ahead, which a kill would leave in doubt. So it does that
    only while a write takes longer than an undo.
    """

    def __init__(self, pool: ThreadPoolExecutor, actions: list[ActionInEffect]) -> None:
        self._pool, self._left = pool, deque(actions)
        self._announced: dict[str, Future[None]] = {}
        self._receipts = deque[Future[None]]()
        self._write_seconds = self._undo_seconds = 0.0
        self._busy_deadline = time.monotonic() + ledger.BUSY_TIMEOUT_SECONDS

    def results(self) -> Iterator[UndoResult]:
        try:
            while self._left:
                slow = self._write_seconds > max(self._undo_seconds, _SLOW_WRITE_SECONDS)
                for taken in islice(self._left, 1 + _LOOKAHEAD * slow):
                    if taken.name not in self._announced:
                        self._announced[taken.name] = self._pool.submit(self._announce, taken)
                self._announced[self._left[0].name].result()
                result = self._result(self._left.popleft())
                while len(self._receipts) > _LOOKAHEAD * (slow and bool(self._left)):
                    self._receipts.popleft().result()
                yield result
        finally:
            for taken in self._left:
                if (future := self._announced.get(taken.name)) and not future.exception():
                    with suppress(ServiceError):
                        _withdraw(taken)

    def _announce(self, taken: ActionInEffect) -> None:
        last, began = taken.history.last, time.monotonic()
        if last and last.state == "done" and taken.in_effect and taken.request.reversible:
            taken.history.append("undoing", taken.name, last.receipt)
            self._write_seconds = time.monotonic() - began

    def _result(self, taken: ActionInEffect) -> UndoResult:
        request = taken.request
        try:
            result, detail = self._reverse(taken, *_resolve(taken))
        except (ServiceError, DamageError):
            raise
        except Exception as error:
            result, detail = "failed", Secrets.from_env().clean(code.describe_error(error))
        return UndoResult(request.action, request.key, request.item, result, detail)

    def _reverse(
        self, taken: ActionInEffect, action: Action, arguments: dict[str, Any]
    ) -> tuple[UndoStatus, str]:
        request, history = taken.request, taken.history
        began_undoing = False
        while True:
            busy = not history.is_own and history.is_busy()
            if not (last := history.last) or not taken.in_effect:
                return "undone" if began_undoing or not _released(last) else "never happened", ""
            began_undoing |= last.state == "undoing"
            if history.is_own and last.state == "undoing":
                if history.confirm():
                    began = time.monotonic()
                    history.undo(partial(action.undo, arguments, last.receipt))
                    self._undo_seconds = time.monotonic() - began
                    self._receipts.append(self._pool.submit(history.complete))
                    return "undone", ""
            elif busy:
                if time.monotonic() > self._busy_deadline:
                    return "failed", "another process is at work on it; try again"
                time.sleep(ledger.POLL_SECONDS)
            elif history.unsettled and action.checkable:
                if history.take_over():
                    history.settle(lambda: action.is_in_effect(arguments))
            elif last.state == "intended" or (last.state == "undoing" and not action.idempotent):
                return "in doubt", in_doubt_message(request.action, request.key)
            elif not action.reversible:
                return "irreversible", ""
            else:
                history.append("undoing", taken.name, last.receipt)


def _released(entry: LedgerEntry | None) -> bool:
    return entry is not None and entry.state == "released"


def _resolve(taken: ActionInEffect) -> tuple[Action, dict[str, Any]]:
    try:
        action = Action.declared_by(code.resolve(taken.request.reference, taken.request.action))
        assert action
        return action, action.arguments_of(taken.request)
    except Exception:
        _withdraw(taken)
        raise


def _withdraw(taken: ActionInEffect) -> None:
    """Take back the announcement of an undo that has not begun."""
    if taken.history.is_own and (last := taken.history.last):
        taken.history.append("done", taken.name, last.receipt)


def settle(store: Store, action: str, key: str, *, in_effect: bool) -> None:
    """Record what a person found out about an action that is in doubt, or that has no undo left."""
    history = KeyHistory.of(store, action, key)
    busy, last = history.is_busy(), history.last
    done = last is not None and last.state == "done"
    if last and done and not in_effect and store.backend.size(last.request) is None:
        # Its run has been deleted, and with it all that an undo would need.
        busy = not history.append("released", last.request)
    elif not history.unsettled:
        advice = f"; to reverse it: pinfold undo {last.run_id}" if last and done else ""
        raise UsageError(f'{action} is not in doubt for the key "{key}"; nothing to settle{advice}')
    elif not (busy := busy or not history.take_over()):
        history.settle(lambda: in_effect)
    if busy:
        raise UsageError(f'a run is at work on {action} for the key "{key}"; wait for it to end')
