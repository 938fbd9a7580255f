"""Waiting, as a live call sees it: its answer is not there yet, and may be in a later attempt."""

from pydantic import JsonValue

from pinfold.recording import scope
from pinfold.records.recording import Failure
from pinfold.records.waiting import WaitKind

_CODE = "waiting:"


class Pending(Exception):
    """Raised by a live call in place of its answer. The tape records `request` as a question."""

    def __init__(self, waits_for: WaitKind, request: JsonValue) -> None:
        super().__init__(f"it waits for a {waits_for}")
        self.waits_for, self.request = waits_for, request

    @property
    def failure(self) -> Failure:
        """What ends the item's step for now. It is in no recording and in no result."""
        return Failure(kind="stopped", message=str(self), code=_CODE + self.waits_for)


def waits_for(failure: Failure | None) -> WaitKind | None:
    kinds: dict[str | None, WaitKind] = {f"{_CODE}batch": "batch", f"{_CODE}approval": "approval"}
    return kinds.get(failure.code) if failure else None


def question_id() -> str:
    """Inside a live call, the id that its question has or would have."""
    found = scope.current().question
    assert found
    return found
