"""A conversation in Pinfold's own types, so that it replays under later libraries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

from pinfold.records.recording import Reply
from pinfold.specs import Pointer

ANSWER_TOOL = "final_result"


class Message(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    text: str
    tool: NotRequired[str]
    call: NotRequired[str]


@dataclass(frozen=True)
class RequestSetup:
    """What stays the same throughout a conversation."""

    pointer: Pointer
    instructions: str
    tools: list[dict[str, Any]]
    output: dict[str, Any]


History = Sequence[Message | Reply]
