"""What a run waits for: the questions in its recording, and their summary in its end record."""

from datetime import datetime
from typing import Literal

from pydantic import JsonValue

from pinfold.records.encoding import Part

WaitKind = Literal["batch", "approval"]


class Question(Part):
    """A line of a recording: a call that has no answer yet. A later attempt makes it again."""

    entry: Literal["question"] = "question"
    id: str
    """The same in every attempt that makes this call."""
    step: str
    item: str
    waits_for: WaitKind
    name: str
    request: JsonValue
    """All that whoever answers it needs."""


class Waiting(Part):
    needs: dict[WaitKind, int]
    """How many items, parts or groups wait for each."""
    since: datetime
    deadline: datetime
    first_attempt: int
    """The attempts from this one on are one pass over the input, so none retries a failed call."""
