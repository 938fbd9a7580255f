"""A conversation in Pinfold's own types, so that it replays under later libraries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from pinfold.models.attachments import Attachments
from pinfold.records.recording import Reply
from pinfold.specs import Pointer

ANSWER_TOOL = "final_result"


class Message(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    text: str
    tool: NotRequired[str]
    call: NotRequired[str]
    files: NotRequired[list[dict[str, Any]]]
    """On the one message that the setup's `attachments` go with, their references."""


@dataclass(frozen=True)
class RequestSetup:
    """What stays the same throughout a conversation."""

    pointer: Pointer
    instructions: str
    tools: list[dict[str, Any]]
    output: dict[str, Any]
    attachments: Attachments = field(default_factory=lambda: Attachments({}))


class Response(NamedTuple):
    """The reply to one request, with the HTTP headers that came with it, in lower case."""

    reply: Reply
    headers: Mapping[str, str] = {}


History = Sequence[Message | Reply]
