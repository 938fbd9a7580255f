"""Taking an action once: its intent is stored before the effect, and its receipt after it."""

import asyncio
import copy
import shlex
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, Literal
from weakref import WeakValueDictionary

from pydantic import JsonValue, ValidationError
from pydantic_core import to_jsonable_python

from pinfold import hashes
from pinfold.actions.action import Action
from pinfold.actions.ledger import KeyHistory, Owner, requests_prefix
from pinfold.items import Item
from pinfold.recording.journal import Journal
from pinfold.recording.tape import CallFailed, Tape
from pinfold.recording.tools import as_json
from pinfold.records.ledger import ActionRequest
from pinfold.records.recording import Failure
from pinfold.secrets import Secrets
from pinfold.store import Store
from pinfold.store.backend import Missing
from pinfold.store.objects import in_parallel
from pinfold.threads import in_thread

_LOCK_TIMEOUT_SECONDS = 120
_GRACE_SECONDS = 10

ActionResult = Literal["done", "done before", "off"]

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
    if not lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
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
    """The actions of one attempt at a run. With `enabled` false, each is recorded as `off`."""

    def __init__(
        self, store: Store, run_id: str, attempt: int, secrets: Secrets, *, enabled: bool
    ) -> None:
        self._store, self._owner = store, Owner(run_id, attempt, None)
        self._secrets, self._enabled = secrets, enabled
        self._flush_answers: Callable[[], None] = lambda: None
        self._slots: dict[str, _Slots] = {}
        self._running: set[Future[JsonValue]] = set()
        self._stopping = threading.Event()
        self._lock = threading.Lock()

    def with_journal(self, journal: Journal, *, on_a_worker: bool) -> "ActionRunner":
        """A copy for the items whose calls go into that journal."""
        bound = copy.copy(self)
        bound._flush_answers = journal.flush_answers
        bound._running, bound._stopping = set(), threading.Event()
        bound._owner = self._owner._replace(journal=journal.name if on_a_worker else None)
        return bound

    async def take(
        self, tape: Tape, action: Action, arguments: Mapping[str, Any], cap: int
    ) -> None:
        def perform() -> JsonValue:
            key = action.key(arguments)
            if not self._enabled:
                return {"key": key, "effect": "off"}
            return {"key": key, "effect": self.once(action, key, arguments, tape.item, cap)}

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
            return self._once(action, key, arguments, item, cap)

    def _once(
        self, action: Action, key: str, arguments: Mapping[str, Any], item: str, cap: int
    ) -> ActionResult:
        history = KeyHistory.of(self._store, action.name, key, self._owner)
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while True:
            last = history.last
            if last and last.state == "done":
                return "done" if last.run_id == self._owner.run_id else "done before"
            if self._stopping.is_set():
                raise _stopped("the run is ending")
            if history.busy:
                if time.monotonic() > deadline:
                    raise _still_busy(action.name, key)
                time.sleep(0.2)
                history.refresh()
            elif history.unsettled and (action.checkable or action.idempotent):
                self._settle(history, action, arguments)
            elif history.unsettled:
                if history.number == history.refresh().number:
                    raise _stopped(in_doubt_message(action.name, key))
            else:
                self._flush_answers()
                request = self._request(action, key, arguments, item, cap)
                if history.append("intended", request):
                    self._perform(history, request, action, arguments)
                    return "done"

    def _settle(self, history: KeyHistory, action: Action, arguments: Mapping[str, Any]) -> None:
        """Finish an unsettled entry with its own arguments: a model may now give others."""
        begun = history.last
        assert begun
        # Unless `gc` has taken them, or they no longer fit the action.
        with suppress(Missing, ValidationError):
            arguments = action.arguments_of(self._store.read(begun.request, ActionRequest))
        if not history.take_over():
            return
        if action.checkable:
            history.settle(lambda: action.is_in_effect(arguments))
        elif begun.state == "intended":
            self._perform(history, begun.request, action, arguments)
        else:
            history.undo(lambda: action.undo(arguments, begun.receipt))

    def _perform(
        self, history: KeyHistory, request: str, action: Action, arguments: Mapping[str, Any]
    ) -> None:
        try:
            result = action.perform(arguments)
        except Exception:
            # An exception does not prove that nothing happened: a reply can be lost.
            if not action.checkable:
                history.give_up()
                raise
            with suppress(Exception):
                if history.settle(lambda: action.is_in_effect(arguments)):
                    return
            raise
        receipt = to_jsonable_python(result, fallback=str, inf_nan_mode="null", bytes_mode="base64")
        history.append("done", request, self._secrets.clean(receipt))

    def _request(
        self, action: Action, key: str, arguments: Mapping[str, Any], item: str, cap: int
    ) -> str:
        """Store what an undo will need, and give its place in the store."""
        request = ActionRequest(
            action=action.name,
            reference=action.reference,
            key=key,
            item=item,
            arguments=self._secrets.clean(as_json(arguments)),
            mapped=any(isinstance(each, Item) for each in arguments.values()),
            reversible=action.reversible,
        )
        with self._lock:
            if action.name not in self._slots:
                prefix = f"{requests_prefix(self._owner.run_id)}{action.name}/"
                self._slots[action.name] = _Slots(self._store, prefix)
        return self._slots[action.name].take(request, cap)


class _Slots:
    """A run's requests of one action. Each takes a numbered slot, and there are only `cap`."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix
        names = list(store.keys(prefix))
        stored = in_parallel(lambda name: _identity(store.read(name, ActionRequest)), names)
        self._known = dict(zip(stored, names, strict=True))
        self._taken, self._next, self._lock = set(names), 0, threading.Lock()

    def _name(self, number: int) -> str:
        return f"{self._prefix}{number:08d}.json"

    def take(self, request: ActionRequest, cap: int) -> str:
        """A request that an earlier attempt stored keeps its slot, so a crash costs none."""
        identity = _identity(request)
        while identity not in self._known:
            with self._lock:
                while (name := self._name(self._next)) in self._taken:
                    self._next += 1
                if self._next >= cap:
                    raise _stopped(f"it has reached its cap of {cap:,} for a run")
                self._next += 1
            # Another worker may have the slot, perhaps for this very request before it died.
            self._known[_identity(self._store.get_or_create(name, request))] = name
        return self._known[identity]


def _identity(request: ActionRequest) -> str:
    return hashes.digest(request.model_dump(include={"key", "item", "arguments"}))
