"""Taking an action once: its intent is stored before the effect, and its receipt after it."""

import asyncio
import copy
import shlex
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

from pydantic import JsonValue, ValidationError
from pydantic_core import to_jsonable_python

from pinfold.actions import ledger
from pinfold.actions.action import Action
from pinfold.actions.approvals import Approvals
from pinfold.actions.context import ActionContext
from pinfold.actions.ledger import KeyHistory, Owner
from pinfold.actions.slots import RequestSlots
from pinfold.documents.file import hashes_in
from pinfold.errors import ServiceError
from pinfold.items import Item
from pinfold.log import logger
from pinfold.recording.journal import Journal
from pinfold.recording.tape import CallFailed, Tape
from pinfold.recording.tools import as_json
from pinfold.records.ledger import ActionRequest, LedgerEntry, requests_prefix
from pinfold.records.recording import ActionResult, Failure
from pinfold.secrets import Secrets, map_strings
from pinfold.store import Store, decisions, runs
from pinfold.store.backend import Missing
from pinfold.store.fencing import Fence, Fenced
from pinfold.threads import in_thread

_GRACE_SECONDS = 10

_key_locks: WeakValueDictionary[tuple[str, str], threading.Semaphore] = WeakValueDictionary()
_key_locks_lock = threading.Lock()


def _stopped(message: str) -> CallFailed:
    return CallFailed(Failure(kind="stopped", message=message))


def _still_busy(action: str, key: str) -> CallFailed:
    return _stopped(f'another run or attempt is still taking {action} for the key "{key}"')


@contextmanager
def _key_lock(action: str, key: str) -> Iterator[None]:
    """The ledger keeps processes apart, and this the threads of one.

    The effect of an attempt that timed out may still be under way when Prefect starts the next.
    """
    with _key_locks_lock:
        lock = _key_locks.setdefault((action, key), threading.Semaphore())
    if not lock.acquire(timeout=ledger.BUSY_TIMEOUT_SECONDS):
        raise _still_busy(action, key)
    try:
        yield
    finally:
        lock.release()


def in_doubt_message(action: str, key: str) -> str:
    return (
        f'{action} is in doubt for the key "{key}": it, or its undo, began and left no receipt. '
        f"Find out, then say so: pinfold settle {action} {shlex.quote(key)} --in-effect "
        "(or --not-in-effect)"
    )


class ActionRunner:
    """The actions of one attempt at a run. With no fence, each is recorded as `off`."""

    def __init__(
        self,
        store: Store,
        context: ActionContext,
        attempt: int,
        secrets: Secrets,
        fence: Fence | None,
    ) -> None:
        self._store, self._context, self._secrets, self._fence = store, context, secrets, fence
        self._owner = Owner(context.run_id, attempt)
        self.approvals = Approvals(store, context, attempt, secrets, live=fence is not None)
        self._context_of = cache(self._read_context)
        self._corrected_in = cache(partial(decisions.corrected, store))
        self._flush_answers: Callable[[], None] = lambda: None
        self._slots: dict[str, RequestSlots] = {}
        self._running: set[Future[JsonValue]] = set()
        self._stopping = threading.Event()
        self._lock = threading.Lock()

    def with_journal(self, journal: Journal) -> "ActionRunner":
        """A copy for the items whose calls go into that journal."""
        bound = copy.copy(self)
        bound._flush_answers = journal.flush_answers
        bound._running, bound._stopping = set(), threading.Event()
        return bound

    async def take(
        self,
        tape: Tape,
        action: Action,
        arguments: Mapping[str, Any],
        cap: int,
        *,
        cleared: bool = True,
    ) -> None:
        """Unless it is `cleared`, no effect begins: only its key being done spared it approval."""

        def perform() -> JsonValue:
            with self._context.entered():
                key = action.key(arguments, self._context.channel)
                if not self._fence:
                    effect = ActionResult(key=key, effect="off")
                elif cleared:
                    effect = self.once(action, key, arguments, tape.item, cap)
                else:
                    effect = self._still_done(action, key, tape.item)
            return effect.model_dump()

        def produce() -> Awaitable[JsonValue]:
            self._running.add(future := in_thread(perform))
            future.add_done_callback(self._running.discard)
            return asyncio.wrap_future(future)

        await tape.acall("action", action.name, as_json(arguments), produce)

    def stop(self) -> None:
        """Begin no more effects, and give those under way a moment to get their receipts."""
        self._stopping.set()
        wait(self._running.copy(), timeout=_GRACE_SECONDS)

    def once(
        self, action: Action, key: str, arguments: Mapping[str, Any], item: str, cap: int
    ) -> ActionResult:
        with _key_lock(action.name, key):
            try:
                return self._once(action, key, arguments, item, cap)
            except Fenced as error:
                raise _stopped(str(error)) from None

    def _once(
        self, action: Action, key: str, arguments: Mapping[str, Any], item: str, cap: int
    ) -> ActionResult:
        history = KeyHistory.of(self._store, action.name, key, self._owner)
        deadline = time.monotonic() + ledger.BUSY_TIMEOUT_SECONDS
        while True:
            busy = history.is_busy()
            if history.last and history.last.state == "done":
                return self._found_done(action, key, history.last, item)
            if self._stopping.is_set():
                raise _stopped("the run is ending")
            if busy:
                if time.monotonic() > deadline:
                    raise _still_busy(action.name, key)
                time.sleep(ledger.POLL_SECONDS)
            elif history.unsettled and (action.checkable or action.idempotent):
                self._settle(history, action, arguments)
            elif history.unsettled:
                raise _stopped(in_doubt_message(action.name, key))
            else:
                self._flush_answers()
                request = self._request(action, key, arguments, item, cap)
                withdraw = partial(history.append, "released", request)
                if history.append("intended", request) and self._may_begin(history, withdraw):
                    self._perform(history, action, arguments)
                    return ActionResult(key=key, effect="done")

    def _may_begin(self, history: KeyHistory, withdraw: Callable[[], object]) -> bool:
        """Between the entry and the effect. An entry whose effect will not follow is withdrawn."""
        assert self._fence
        try:
            return history.confirm(self._fence.check)
        except (Fenced, ServiceError):
            with suppress(ServiceError):
                withdraw()
            raise

    def _still_done(self, action: Action, key: str, item: str) -> ActionResult:
        last = KeyHistory.of(self._store, action.name, key).last
        if not (last and last.state == "done"):
            raise _stopped(f'the key "{key}" has just been undone, so it needs approval; resume')
        return self._found_done(action, key, last, item)

    def _found_done(self, action: Action, key: str, entry: LedgerEntry, item: str) -> ActionResult:
        if entry.run_id != self._owner.run_id:
            if (action.name, item) in self._corrected_in(entry.run_id):
                logger.warning(
                    f"a person corrected {action.name} for the item {item} in run {entry.run_id}; "
                    "that stays in effect, but this run's results have the model's own output"
                )
            other = self._context_of(entry.run_id)
            elsewhere = other and other.channel != self._context.channel
            channel = (other.channel or "") if other and elsewhere else None
            return ActionResult(key=key, effect="done before", channel=channel)
        # By an earlier attempt for this item, or else for another item that has the same key.
        own = self._store.read(entry.request, ActionRequest).item == item
        return ActionResult(key=key, effect="done" if own else "done before")

    def _read_context(self, run_id: str) -> ActionContext | None:
        try:
            return ActionContext.of(runs.RunFolder(self._store, run_id).start(1).plan)
        except Missing:  # `gc` has taken it.
            return None

    def _settle(self, history: KeyHistory, action: Action, arguments: Mapping[str, Any]) -> None:
        """Finish an unsettled entry with its own arguments: a model may now give others."""
        begun = history.last
        assert begun
        # Unless `gc` has taken them, or they no longer fit the action.
        with suppress(Missing, ValidationError):
            arguments = action.arguments_of(self._store.read(begun.request, ActionRequest))
        context = self._context_of(begun.run_id) or self._context
        if not (history.take_over() and self._may_begin(history, history.give_up)):
            return
        with context.entered():
            if action.checkable:
                history.settle(lambda: action.is_in_effect(arguments))
            elif begun.state == "intended":
                self._perform(history, action, arguments)
            else:
                history.undo(lambda: action.undo(arguments, begun.receipt))
                history.complete()

    def _perform(self, history: KeyHistory, action: Action, arguments: Mapping[str, Any]) -> None:
        try:
            result = history.carry_out(lambda: action.perform(arguments))
        except Exception:
            # An exception does not prove that nothing happened: a reply can be lost.
            if not (action.checkable and history.is_own):
                history.give_up()
                raise
            with suppress(Exception):
                if history.settle(lambda: action.is_in_effect(arguments)):
                    return
            raise
        receipt = to_jsonable_python(result, fallback=str, inf_nan_mode="null", bytes_mode="base64")
        history.complete(self._secrets.clean(receipt))

    def _request(
        self, action: Action, key: str, arguments: Mapping[str, Any], item: str, cap: int
    ) -> str:
        """Store what an undo will need, and give its place in the store."""
        request = ActionRequest(
            action=action.name,
            reference=action.reference,
            key=key,
            item=item,
            # A check or an undo needs them as the action got them. A credential that is still in
            # them came with the input, which lies beside them as it was given.
            arguments=map_strings(as_json(arguments), self._secrets.hide_variables),
            mapped=any(isinstance(each, Item) for each in arguments.values()),
            reversible=action.reversible,
            files=hashes_in([each.fields for each in arguments.values() if isinstance(each, Item)]),
        )
        with self._lock:
            if action.name not in self._slots:
                prefix = f"{requests_prefix(self._owner.run_id)}{action.name}/"
                self._slots[action.name] = RequestSlots(self._store, prefix)
        if name := self._slots[action.name].take(request, cap):
            return name
        raise _stopped(f"it has reached its cap of {cap:,} for a run")
