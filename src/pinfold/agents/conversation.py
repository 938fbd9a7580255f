"""An exchange with a model, in Pinfold's own terms, so that it replays under later libraries."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

from pinfold import hashes
from pinfold.recording.tape import Tape
from pinfold.records.recording import Reply
from pinfold.specs import Pointer

ANSWER_TOOL = "final_result"


class Message(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    text: str
    tool: NotRequired[str]
    call: NotRequired[str]


@dataclass(frozen=True)
class Setup:
    """What stays the same throughout a conversation."""

    model: str
    pointer: Pointer
    instructions: str
    tools: list[dict[str, Any]]
    output: dict[str, Any]


History = Sequence[Message | Reply]
Send = Callable[[Setup, History], Awaitable[Reply]]


def identity(pointer: Pointer) -> dict[str, Any]:
    """As much of a pointer as can change an answer."""
    return pointer.model_dump(mode="json", exclude_defaults=True, exclude={"api_key_env", "price"})


class Conversation:
    """A request holds its new messages and a digest of all before, so each is stored once."""

    def __init__(self, setup: Setup, tape: Tape, send: Send) -> None:
        self._setup, self._tape, self._send = setup, tape, send
        self._history: list[Message | Reply] = []
        self._so_far: dict[str, Any] = {
            "model": identity(setup.pointer),
            "instructions": setup.instructions,
            "tools": {tool["name"]: hashes.digest(tool) for tool in setup.tools},
            "output": hashes.digest(setup.output),
        }

    async def say(self, messages: Sequence[Message]) -> Reply:
        self._history += messages
        request: dict[str, Any] = self._so_far | {"messages": list(messages)}
        response = await self._tape.acall(
            "model", self._setup.model, request, lambda: self._send(self._setup, self._history)
        )
        self._so_far = {"after": hashes.digest([request, response])}
        reply = Reply.model_validate(response)
        self._history.append(reply)
        return reply
