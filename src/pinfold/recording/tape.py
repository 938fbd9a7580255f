"""The tape of one item in one step: it serves recorded calls, and makes and records the others."""

import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import JsonValue

from pinfold import credentials, hashes
from pinfold.artifacts import code
from pinfold.documents.errors import FileNotFetched, UnreadableDocument
from pinfold.errors import ServiceError
from pinfold.log import logger
from pinfold.models.errors import ProviderUnavailable
from pinfold.recording import inline_files, scope
from pinfold.recording.deltas import DeltaEncoder
from pinfold.recording.divergence import Diverged, Divergence, difference
from pinfold.recording.json_values import to_json
from pinfold.recording.time_limit import TimeLimit
from pinfold.recording.waiting import Pending
from pinfold.recording.wording import RecordedWording
from pinfold.records.recording import (
    FILE_NOT_FETCHED,
    OVERDUE,
    TIMED_OUT,
    UNAVAILABLE,
    UNREADABLE_FILE,
    Call,
    CallKind,
    Failure,
    Outcome,
    Refusal,
    Violation,
)
from pinfold.records.waiting import Question
from pinfold.secrets import Secrets, map_strings
from pinfold.threads import in_thread

_REFUSED_CHARACTERS = 20_000
_UNANSWERED = object()


class CallFailed(Exception):
    """A recorded call failed. It is raised alike when the call is made and when it is replayed."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure

    def __reduce__(self) -> tuple[Any, ...]:
        return CallFailed, (self.failure,)


@dataclass
class LiveCall:
    """A call that the recording lacks, as hooks see it."""

    step: str
    item: str
    kind: CallKind
    name: str
    request: JsonValue
    response: Any = _UNANSWERED


Hook = Callable[[LiveCall], AbstractContextManager[None]]
"""Wraps a live call. It may set `response` first, in place of the call, or change it afterwards."""


@dataclass(frozen=True)
class Recorder:
    """What a tape needs in order to make live calls."""

    write: Callable[[Call | Question], None]
    secrets: Secrets
    hooks: Sequence[Hook] = ()
    borrowed: bool = False
    """The served calls are another run's, so they must be written to this one too."""
    overdue: bool = False
    """The run has waited for as long as it may."""


def failure_of(error: BaseException, message: str, code: str | None = None) -> Failure:
    """An exception as an item's failure. An unreadable file has one code, wherever it is read."""
    if isinstance(error, FileNotFetched):
        kind: Any = "service" if isinstance(error, ServiceError) else "exception"
        return Failure(kind=kind, message=message, code=FILE_NOT_FETCHED)
    code = UNREADABLE_FILE if isinstance(error, UnreadableDocument) else code
    return Failure(kind="exception", message=message, code=code)


class Tape:
    """With no recorder this is a replay, and any request that was not recorded diverges.

    The time limit is applied to each call, since all waiting happens there. A time-out is thereby
    just one more recorded failure, and replays with no clock.
    """

    def __init__(
        self,
        step: str,
        item: str,
        recorded: Sequence[Call],
        recorder: Recorder | None,
        outcome: Outcome | None = None,
        *,
        seconds: float | None = None,
        caller: Callable[[], str | None] = lambda: None,
        before_call: Callable[[], None] = lambda: None,
    ) -> None:
        self.step, self.item, self.recorded_outcome = step, item, outcome
        self.calls: list[Call] = []
        self.refusals: list[Refusal] = []
        self.live_model_calls = 0
        self.waiting: Failure | None = None
        """Set once a call has no answer yet. Whatever the item's code makes of that, it waits."""
        self.file_hashes: list[str] = []
        """Those of the item's files, which a stored request then holds by hash alone."""
        self._recorded = {(call.key, call.occurrence): call for call in recorded}
        self._recorder, self._caller, self._before_call = recorder, caller, before_call
        self._wording = RecordedWording(
            [each for line in filter(None, [outcome, *recorded]) for each in line.refusals],
            same_bundle=not (recorder and recorder.borrowed),
        )
        self._unrepaired: list[Refusal] = []
        self.time_limit = TimeLimit(seconds)
        self._occurrences = Counter[str]()
        self._deltas, self._lock = DeltaEncoder(), threading.Lock()
        self._error: Exception | None = None

    def call(
        self, kind: CallKind, name: str, request: JsonValue, produce: Callable[[], object]
    ) -> JsonValue:
        """The recorded response to this request, or else what `produce` gives."""
        call = self._look_up(kind, name, request)
        if not call.id:
            with self._recording(call) as live, self._hooks(live):
                if live.response is _UNANSWERED:
                    live.response = self._within_time_limit(produce)
        return self._response(call)

    async def acall(
        self,
        kind: CallKind,
        name: str,
        request: JsonValue,
        produce: Callable[[], Awaitable[object]],
    ) -> JsonValue:
        """Like `call`. An action is not cut short by the time limit: it must get its receipt."""
        call = self._look_up(kind, name, request)
        if not call.id:
            with self._recording(call) as live, self._hooks(live):
                if live.response is _UNANSWERED:
                    async with nullcontext() if kind == "action" else self.time_limit.enforced():
                        live.response = await produce()
        return self._response(call)

    @property
    def borrowed(self) -> bool:
        return bool(self._recorder and self._recorder.borrowed)

    def has(self, kind: CallKind, name: str, request: JsonValue) -> bool:
        return (self._key(kind, name, request), 0) in self._recorded

    def without_files(self, value: Any) -> Any:
        return inline_files.by_hash(value, self.file_hashes)

    def record_refusal(self, text: str, violations: list[Violation]) -> list[Violation]:
        """The gate has refused `text`. Returns the violations in their recorded wording."""
        refusal = Refusal(text=text[:_REFUSED_CHARACTERS], violations=violations)
        with self._lock:
            if (restored := self._wording.restore_refusal(refusal)) is refusal:
                # The messages reach the repair request, so they must be as a replay will read them.
                redacted = map_strings(refusal.model_dump(), credentials.redact)
                restored = self._wording.restore_refusal(Refusal.model_validate(redacted))
            self.refusals.append(refusal := restored)
            self._unrepaired.append(refusal)
        return refusal.violations

    def timed_out(self, where: str) -> CallFailed:
        """The error for project code that has outlasted the time limit between calls."""
        message = self._ran_out(f"in {where}")
        return CallFailed(Failure(kind="timeout", message=message, code=TIMED_OUT))

    def check(self) -> None:
        """Raise what the project's code may have caught, and find what a replay left unused."""
        if self._recorder is None and (unused := self.unused_calls()):
            reason = f"the recorded {_title(unused[0])} was never asked for"
            self._diverge(reason, unused[0].request, None)
        if self._error:
            raise self._error

    def finish(self, outcome: Outcome, secrets: Secrets) -> Outcome:
        """The outcome as it is stored. In a replay, it must be the recorded one."""
        self.check()
        notes = {"calls": [call.id for call in self.calls], "refusals": self.refusals}
        given = outcome.model_copy(update=notes)
        place = {"step": given.step, "item": given.item}  # Its calls are found by these.
        outcome = Outcome.model_validate(secrets.clean(given.model_dump()) | place)
        if self._recorder:
            _note_redaction(f"the output of {self.step}", given.output, outcome.output)
        if recorded := self.recorded_outcome:
            outcome = self._wording.restore_outcome(outcome, recorded)
        if self._recorder is None and not recorded:
            raise self._diverge("the run had no such step", None, outcome.result)
        if self._recorder is None and recorded and recorded.result != outcome.result:
            if not secrets.equivalent(recorded.result, outcome.result):
                raise self._diverge("the outcome differs", recorded.result, outcome.result)
            return outcome.model_copy(
                update={key: getattr(recorded, key) for key in outcome.result}
            )
        return outcome

    def _key(self, kind: CallKind, name: str, request: JsonValue) -> str:
        return hashes.digest([kind, name, request, self._caller()])

    def _look_up(self, kind: CallKind, name: str, request: JsonValue) -> Call:
        """The recorded call, or else a new one that has no id yet."""
        self._before_call()
        if self.waiting:  # What code does on catching that is not what it will do with the answer.
            raise CallFailed(self.waiting)
        key = self._key(kind, name, request)
        refusals: list[Refusal] = []
        if kind in ("model", "tool"):
            request = self.without_files(request)
        with self._lock:
            occurrence = self._occurrences[key]
            self._occurrences[key] += 1
            if kind == "model":
                request = self._deltas.encode(key, request)
                refusals, self._unrepaired = self._unrepaired, []
        if call := self._recorded.get((key, occurrence)):
            self.calls.append(call)
            if self.borrowed:
                self._write(call)
            return call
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
            refusals=refusals,
        )
        if self._recorder is None:
            expected = next((each for each in self.unused_calls() if each.kind == kind), None)
            reason = f"the {_title(call)} " + ("differs" if expected else "is not in the recording")
            raise self._diverge(reason, expected.request if expected else None, request)
        return call

    @contextmanager
    def _hooks(self, live: LiveCall) -> Iterator[None]:
        assert self._recorder
        with ExitStack() as stack:
            for hook in self._recorder.hooks:
                if live.response is _UNANSWERED:
                    stack.enter_context(hook(live))
            yield

    @contextmanager
    def _recording(self, call: Call) -> Iterator[LiveCall]:
        """Record the block's response or its failure. What it calls in turn is not recorded."""
        assert self._recorder
        clean, began = self._recorder.secrets.clean, time.monotonic()
        live = LiveCall(self.step, self.item, call.kind, call.name, call.request)
        fields: dict[str, Any] = {"response": None, "failure": None}
        question = hashes.digest([self.step, self.item, call.key, call.occurrence])
        try:
            with scope.enter(tape=None, recorded=True, question=question):
                yield live
            response = to_json(live.response)
            fields["response"] = clean(response)
            _note_redaction(f"the result of the {_title(call)}", response, fields["response"])
        except (Exception, SystemExit) as error:
            if isinstance(error, Pending) and not self._recorder.overdue:
                raise self._ask_later(call, question, error) from None
            fields["failure"] = clean(self.without_files(self._failure(call, error).model_dump()))
        fields["id"] = hashes.digest([self.step, self.item, call.key, call.occurrence, fields])
        fields["request"] = clean(call.request)
        fields["refusals"] = clean([each.model_dump() for each in call.refusals])
        fields["seconds"] = round(time.monotonic() - began, 4)
        made = Call.model_validate(dict(call) | fields)
        self._write(made)
        self._recorded[call.key, call.occurrence] = made
        self.calls.append(made)
        stopped = made.failure and made.failure.stops_the_run
        self.live_model_calls += call.kind == "model" and not stopped

    def _ask_later(self, call: Call, question: str, pending: Pending) -> CallFailed:
        assert self._recorder
        place = {"id": question, "step": self.step, "item": self.item, "name": call.name}
        request = self._recorder.secrets.clean(pending.request)
        self._write(Question(**place, waits_for=pending.waits_for, request=request))
        self.waiting = pending.failure
        return CallFailed(self.waiting)

    def _within_time_limit(self, produce: Callable[[], object]) -> object:
        if self.time_limit.seconds is None:
            return produce()
        if self.time_limit.expired:
            raise TimeoutError
        return in_thread(produce).result(self.time_limit.left)

    def _write(self, line: Call | Question) -> None:
        assert self._recorder
        try:
            self._recorder.write(line)
        except Exception as error:
            self._error = error
            raise

    def _response(self, asked: Call) -> JsonValue:
        call = self._recorded[asked.key, asked.occurrence]
        if call.failure:
            raise CallFailed(call.failure)
        return call.response

    def _failure(self, call: Call, error: BaseException) -> Failure:
        if isinstance(error, CallFailed):
            return error.failure
        if isinstance(error, Pending):
            what = "approval" if error.waits_for == "approval" else "answer from its batch"
            message = f"the {_title(call)} had no {what} by the run's deadline (max_wait)"
            return Failure(kind="stopped", message=message, code=OVERDUE)
        if isinstance(error, ServiceError):
            given_up = UNAVAILABLE if isinstance(error, ProviderUnavailable) else None
            return Failure(kind="service", message=str(error), code=given_up)
        if isinstance(error, TimeoutError) and self.time_limit.expired:
            return Failure(kind="timeout", message=self._ran_out(f"during the {_title(call)}"))
        return failure_of(error, f"{call.name} failed: {code.describe_error(error)}")

    def _ran_out(self, where: str) -> str:
        return f"the limit of {self.time_limit.seconds:g} seconds ran out {where}"

    def unused_calls(self) -> list[Call]:
        used = {call.id for call in self.calls}
        return [call for call in self._recorded.values() if call.id not in used]

    def _diverge(self, reason: str, recorded: JsonValue, replayed: JsonValue) -> Exception:
        """Only the first divergence is kept: the later ones follow from it."""
        diff = difference(recorded, replayed)
        divergence = Divergence(step=self.step, item=self.item, reason=reason, difference=diff)
        self._error = self._error or Diverged(divergence)
        return self._error


def _note_redaction(what: str, given: object, kept: object) -> None:
    """The run goes on with what is recorded, as its replay will, so a signed URL stops working."""
    mark = credentials.REDACTED
    if given != kept and str(kept).count(mark) > str(given).count(mark):
        _warn_once(what)


@cache
def _warn_once(what: str) -> None:
    logger.warning(
        f"{what} holds a credential in a URL or a connection string, and the run goes on with "
        f"{credentials.REDACTED} in its place; to use one, get it inside the tool that needs it"
    )


def _title(call: Call) -> str:
    return f"{call.kind} call" if call.name == call.kind else f'{call.kind} call "{call.name}"'
