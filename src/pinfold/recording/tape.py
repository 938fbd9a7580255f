"""The calls of one item in one step: served where the recording has them, else made and kept."""

import asyncio
import contextvars
import difflib
import json
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from pinfold import hashes
from pinfold.artifacts import code
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.recording.deltas import DeltaEncoder
from pinfold.records.encoding import Part
from pinfold.records.recording import Call, CallKind, Failure
from pinfold.secrets import Secrets
from pinfold.threads import in_thread

T = TypeVar("T")

_current = contextvars.ContextVar["Tape | None"]("tape")
_flows_under_way: list[None] = []


class CallFailed(Exception):
    """A recorded call failed. It is raised alike when the call is made and when it is replayed."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure

    def __reduce__(self) -> tuple[Any, ...]:
        return CallFailed, (self.failure,)


class Divergence(Part):
    """The first place where a replay did not do what the run did."""

    step: str | None = None
    item: str | None = None
    reason: str
    difference: str = ""


class Diverged(PinfoldError):
    def __init__(self, divergence: Divergence) -> None:
        super().__init__(divergence.reason)
        self.divergence = divergence


@dataclass(frozen=True)
class Live:
    """What a tape needs in order to make a call that the recording lacks."""

    keep: Callable[[Call], None]
    secrets: Secrets
    borrowed: bool = False
    """The served calls are another run's, so they must be kept in this one too."""


def current() -> "Tape | None":
    """None outside a run, and inside a call that is being recorded as a whole."""
    try:
        return _current.get()
    except LookupError:
        if _flows_under_way:
            raise UsageError(
                "this thread is no part of the run, so its call could not be recorded; start it "
                "as a Prefect task, or through contextvars.copy_context().run"
            ) from None
        return None


@contextmanager
def expected() -> Iterator[None]:
    """While a flow runs, a call with no tape is a mistake: a replay would make it live."""
    _flows_under_way.append(None)
    try:
        yield
    finally:
        _flows_under_way.pop()


@contextmanager
def playing(tape: "Tape | None") -> Iterator[None]:
    token = _current.set(tape)
    try:
        yield
    finally:
        _current.reset(token)


class Tape:
    """With `live` None this is a replay, and any request that was not recorded diverges.

    The time limit is applied to each call, since all waiting happens there. A time-out is thereby
    just one more recorded failure, and replays with no clock.
    """

    def __init__(
        self,
        step: str,
        item: str,
        recorded: Sequence[Call],
        live: Live | None,
        *,
        seconds: float | None = None,
        caller: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.step, self.item = step, item
        self.calls: list[Call] = []
        self.live_model_calls = 0
        self._recorded = {(call.key, call.occurrence): call for call in recorded}
        self._live = live
        self._seconds, self._began = seconds, time.monotonic()
        self._caller = caller
        self._occurrences = Counter[str]()
        self._abridger, self._lock = DeltaEncoder(), threading.Lock()
        self._divergence: Divergence | None = None
        self._fault: Exception | None = None

    def call(
        self, kind: CallKind, name: str, request: JsonValue, produce: Callable[[], object]
    ) -> JsonValue:
        call, served = self._look_up(kind, name, request)
        if not served:
            with self._making(call) as answer:
                if (left := self._time_left()) is None:
                    answer(produce())
                else:
                    answer(in_thread(produce).result(left))
        return self._result(call)

    async def acall(
        self,
        kind: CallKind,
        name: str,
        request: JsonValue,
        produce: Callable[[], Awaitable[object]],
        *,
        patient: bool = False,
    ) -> JsonValue:
        """A `patient` call is not cut short by the time limit: an action must get its receipt."""
        call, served = self._look_up(kind, name, request)
        if not served:
            with self._making(call) as answer:
                async with asyncio.timeout(None if patient else self._time_left()):
                    answer(await produce())
        return self._result(call)

    def close(self) -> None:
        """Raise what the project's code may have caught, and find what a replay left unused."""
        if self._fault:
            raise self._fault
        if self._live is None and self._divergence is None and (unused := self._unused()):
            self._divergence = self._diverge(
                f"the recorded {_title(unused[0])} was never asked for", unused[0].request, None
            )
        if self._divergence:
            raise Diverged(self._divergence)

    def _look_up(self, kind: CallKind, name: str, request: JsonValue) -> tuple[Call, bool]:
        key = hashes.digest([kind, name, request, self._caller()])
        with self._lock:
            occurrence = self._occurrences[key]
            self._occurrences[key] += 1
            if kind == "model":
                request = self._abridger.abridge(key, request)
        if call := self._recorded.get((key, occurrence)):
            self.calls.append(call)
            if self._live and self._live.borrowed:
                self._keep(self._live, call)
            return call, True
        call = Call.model_construct(
            id="",
            step=self.step,
            item=self.item,
            kind=kind,
            name=name,
            key=key,
            occurrence=occurrence,
            request=request,
            seconds=0,
        )
        if self._live is None:
            expected = next((each for each in self._unused() if each.kind == kind), None)
            self._divergence = self._divergence or self._diverge(
                f"the {_title(call)} " + ("differs" if expected else "is not in the recording"),
                expected.request if expected else None,
                request,
            )
            raise Diverged(self._divergence)
        return call, False

    @contextmanager
    def _making(self, call: Call) -> Iterator[Callable[[object], None]]:
        """Record the block's answer or its failure. What it calls in turn is not recorded."""
        assert self._live
        clean, began = self._live.secrets.clean, time.monotonic()
        fields: dict[str, Any] = {"response": None, "failure": None}

        def answer(value: object) -> None:
            fields["response"] = clean(to_jsonable_python(value, inf_nan_mode="null"))

        try:
            with playing(None):
                yield answer
        except (Exception, SystemExit) as error:
            fields["failure"] = clean(self._failure(call, error).model_dump())
        fields["id"] = hashes.digest([self.step, self.item, call.key, call.occurrence, fields])
        fields["request"] = clean(call.request)
        fields["seconds"] = round(time.monotonic() - began, 4)
        made = Call.model_validate(dict(call) | fields)
        self._keep(self._live, made)
        self._recorded[call.key, call.occurrence] = made
        self.calls.append(made)
        self.live_model_calls += call.kind == "model" and not (
            made.failure and made.failure.kind == "stopped"
        )

    def _keep(self, live: Live, call: Call) -> None:
        try:
            live.keep(call)
        except Exception as error:
            self._fault = error
            raise

    def _result(self, asked: Call) -> JsonValue:
        call = self._recorded[asked.key, asked.occurrence]
        if call.failure:
            raise CallFailed(call.failure)
        return call.response

    def _failure(self, call: Call, error: BaseException) -> Failure:
        if isinstance(error, CallFailed):
            return error.failure
        if isinstance(error, ServiceError):
            return Failure(kind="service", message=str(error))
        if isinstance(error, TimeoutError) and self._seconds and self._elapsed() >= self._seconds:
            return Failure(
                kind="timeout",
                message=f"the limit of {self._seconds:g} seconds ran out during the {_title(call)}",
            )
        return Failure(
            kind="exception", message=f"{call.name} failed: {code.describe_error(error)}"
        )

    def _elapsed(self) -> float:
        # The event loop's timers may fire a tick early.
        return time.monotonic() - self._began + 0.002

    def _time_left(self) -> float | None:
        if self._seconds is None:
            return None
        if self._elapsed() >= self._seconds:
            raise TimeoutError
        return self._seconds - (time.monotonic() - self._began)

    def _unused(self) -> list[Call]:
        used = {call.id for call in self.calls}
        return [call for call in self._recorded.values() if call.id not in used]

    def _diverge(self, reason: str, recorded: JsonValue, replayed: JsonValue) -> Divergence:
        return Divergence(
            step=self.step, item=self.item, reason=reason, difference=difference(recorded, replayed)
        )


def difference(recorded: JsonValue, replayed: JsonValue) -> str:
    def lines(value: JsonValue) -> list[str]:
        text = "" if value is None else json.dumps(value, indent=1, ensure_ascii=False)
        return text.replace("\\n", "\n").splitlines()

    return "\n".join(
        difflib.unified_diff(lines(recorded), lines(replayed), "recorded", "replayed", lineterm="")
    )


def _title(call: Call) -> str:
    return f"{call.kind} call" if call.name == call.kind else f'{call.kind} call "{call.name}"'
