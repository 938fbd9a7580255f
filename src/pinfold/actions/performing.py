"""Taking an action once: the intent before the effect, the receipt after it, and never a guess."""

import asyncio
import shlex
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from pinfold.actions.action import Action
from pinfold.actions.ledger import Page, requests_prefix
from pinfold.items import Item
from pinfold.recording.tape import CallFailed, Tape, in_thread
from pinfold.recording.tools import as_json
from pinfold.records.encoding import now
from pinfold.records.ledger import Request
from pinfold.records.recording import Failure
from pinfold.secrets import Secrets
from pinfold.store import Store

_PATIENCE_SECONDS = 120

Effect = Literal["done", "done before", "off"]


def _stopped(message: str) -> CallFailed:
    return CallFailed(Failure(kind="stopped", message=message))


def in_doubt(action: str, key: str) -> str:
    return (
        f'{action} is in doubt for the key "{key}": it began and left no receipt. Find out, then '
        f"say so: pinfold settle {action} {shlex.quote(key)} --in-effect (or --not-in-effect)"
    )


class Performer:
    """The actions of one attempt at a run. With `enabled` false, each is recorded as `off`."""

    def __init__(
        self, store: Store, run_id: str, attempt: int, secrets: Secrets, *, enabled: bool
    ) -> None:
        self._store, self._run_id, self._attempt = store, run_id, attempt
        self._secrets, self._enabled = secrets, enabled
        self._next_slot: dict[str, int] = {}
        self._lock = threading.Lock()

    async def take(
        self, tape: Tape, action: Action, arguments: Mapping[str, Any], cap: int
    ) -> None:
        def produce() -> JsonValue:
            key = action.key(arguments)
            if not self._enabled:
                return {"key": key, "effect": "off"}
            return {"key": key, "effect": self.once(action, key, arguments, tape.item, cap)}

        await tape.acall(
            "action",
            action.name,
            as_json(arguments),
            lambda: asyncio.wrap_future(in_thread(produce)),
            patient=True,
        )

    def once(
        self, action: Action, key: str, arguments: Mapping[str, Any], item: str, cap: int
    ) -> Effect:
        page = Page.of(self._store, action.name, key, (self._run_id, self._attempt))
        request: str | None = None
        waited_until = time.monotonic() + _PATIENCE_SECONDS
        while True:
            last = page.last
            if last and last.state == "done":
                return "done" if last.run_id == self._run_id else "done before"
            if page.busy:
                if time.monotonic() > waited_until:
                    raise _stopped(f'another run is still at {action.name} for the key "{key}"')
                time.sleep(0.2)
                page.refresh()
            elif page.unsettled and action.checkable:
                if page.take_over():
                    page.settle_by(lambda: action.happened(arguments))
            elif page.unsettled and not action.idempotent:
                if page.number == page.refresh().number:
                    raise _stopped(in_doubt(action.name, key))
            else:
                if last and last.run_id == self._run_id:
                    request = last.request
                request = request or self._request(action, key, arguments, item, cap)
                if page.append("intended", request):
                    self._carry_out(page, request, action, arguments)
                    return "done"

    def _carry_out(
        self, page: Page, request: str, action: Action, arguments: Mapping[str, Any]
    ) -> None:
        try:
            returned = action.effect(arguments)
        except Exception:
            # An exception does not prove that nothing happened: a reply can be lost.
            if not action.checkable:
                page.give_up()
                raise
            with suppress(Exception):
                if page.settle_by(lambda: action.happened(arguments)):
                    return
            raise
        receipt = to_jsonable_python(returned, fallback=str, inf_nan_mode="null")
        page.append("done", request, self._secrets.clean(receipt))

    def _request(
        self, action: Action, key: str, arguments: Mapping[str, Any], item: str, cap: int
    ) -> str:
        """Store the request in a numbered slot. There are `cap` slots, whoever races for them."""
        prefix = f"{requests_prefix(self._run_id)}{action.name}/"
        request = Request(
            action=action.name,
            reference=action.reference,
            key=key,
            item=item,
            arguments=self._secrets.clean(as_json(arguments)),
            mapped=any(isinstance(each, Item) for each in arguments.values()),
            at=now(),
        )
        while True:
            with self._lock:
                if action.name not in self._next_slot:
                    self._next_slot[action.name] = sum(1 for _ in self._store.keys(prefix))
                slot = self._next_slot[action.name]
                if slot >= cap:
                    raise _stopped(f"{action.name} has reached its cap of {cap:,} for a run")
                self._next_slot[action.name] += 1
            if self._store.create(name := f"{prefix}{slot:08d}.json", request):
                return name
